"""Models of pictures as they come: oblong, large, deep, few, or not all good."""

import numpy as np
import pytest
from PIL import Image

import turing_jax
from tests.helpers import rows_in, save_pictures
from tests.inspection.parts import blotted, miniature, off_the_peak, recipe, texture, textures
from turing_jax import experiment
from turing_jax.config import load_config
from turing_jax.data.discovery.manifest import Survey
from turing_jax.data.images.rules import NEW_RULES
from turing_jax.kinds import kind_of
from turing_jax.models.state import get_arrays


def fit(pictures, small_vit, settings=None):
    return turing_jax.fit(pictures, None, miniature(small_vit, settings), config="inspect")


@pytest.mark.parametrize(
    ("own", "seen"),
    [((300, 300), (448, 448)), ((256, 4096), (112, 1792)), ((3000, 4000), (994, 1330))],
)
def test_proportions_are_kept_and_a_picture_shrinks_threefold_at_most(own, seen):
    config = load_config("inspect")
    shape = kind_of(config).reader(config, Survey(np.array([own]), 1), NEW_RULES, True).shape
    assert shape == (*seen, 3)


def test_a_blot_on_a_strip_is_found_where_it_is_even_in_a_corner(small_vit):
    model = fit(textures(24, size=(300, 900)), small_vit, {"data.image_size": 294})
    places = [(40, 800), (0, 0), (280, 0), (0, 880), (280, 880)]
    found = model.predict([blotted(texture(99, (300, 900)), *at) for at in places], maps=True)
    patch = 14 * 300 / model.description.reader.shape[1]
    for (x, y), heat, (box, *_) in zip(places, found.maps, found.boxes, strict=True):
        assert heat.shape == (900, 300) and off_the_peak(heat, x, y) <= patch
        assert box[0] <= x + 10 < box[2] and box[1] <= y + 10 < box[3] and box[3] - box[1] < 150


@pytest.mark.slow
def test_tiles_show_no_seams_and_stay_within_the_rate(small_vit):
    model = fit(textures(100, size=(400, 280)), small_vit, {"data.image_size": "406x280"})
    tiling = model.scorer.encoder.tiling
    assert len(tiling.down.starts) * len(tiling.across.starts) >= 12
    # With this many patches for each point the threshold is cautious: 1% are flagged.
    assert model.predict(textures(400, 1000, size=(400, 280))).flagged.mean() <= 0.05
    x, y = (14 * axis.kept()[0].stop - 10 for axis in (tiling.across, tiling.down))
    places, good = [(46, 46), (x, 46), (x, y), (380, 130)], texture(500, (400, 280))
    found = model.predict([good, *(blotted(good, *at) for at in places)], maps=True)
    assert [len(boxes) for boxes in found.boxes] == [0, 1, 1, 1, 1]
    assert found.uncertainty[1:].min() > 0.7 * found.uncertainty[1:].max()
    assert found.maps[0][:, x + 10].max() < 2 and found.maps[0][y + 10].max() < 2


@pytest.mark.slow
@pytest.mark.parametrize("pictures", [textures(1), textures(4), [texture(0)] * 20])
def test_too_few_pictures_give_maps_and_no_verdict(pictures, small_vit):
    with pytest.warns(UserWarning, match="none is flagged"):
        found = fit(pictures, small_vit).predict([blotted(texture(50), 70, 30)], maps=True)
    assert np.isfinite(found.maps[0]).all() and off_the_peak(found.maps[0], 70, 30) == 0
    assert (found.prediction[0], found.flagged[0], len(found.boxes[0])) == ("", False, 0)


@pytest.mark.slow
def test_sixteen_deep_grey_pictures_take_any_rate(small_vit):
    deep = [np.uint16(each[..., 0]) * 16 for each in textures(17)]
    model = fit(deep[:16], small_vit)
    found = model.predict([blotted(deep[16], 20, 60, 100)], 0.01, maps=True)
    assert model.false_alarm_rate == 0.05
    assert found.flagged[0] and off_the_peak(found.maps[0], 20, 60) == 0


@pytest.mark.slow
def test_defects_among_the_good_are_set_aside_and_a_rare_variant_is_not(small_vit, tmp_path):
    colours = [(255 * (n >> 2), 255 * (n >> 1 & 1), 255 * (n & 1)) for n in range(1, 7)]
    pictures = {f"{n}.png": texture(n) for n in range(80)}
    pictures |= {
        f"x{n}.png": blotted(texture(90 + n), 14 * n, 42, c) for n, c in enumerate(colours)
    }
    variant = [blotted(each, 84, 84, (60, 60, 60)) for each in textures(16, 200)]
    pictures |= {f"v{n}.png": variant[n] for n in range(6)}
    folder = save_pictures(tmp_path / "good", {n: Image.fromarray(x) for n, x in pictures.items()})
    with pytest.warns(UserWarning, match="6 training images lie far from all the others"):
        figures = experiment.run(recipe(small_vit, {"data.name": folder}), tmp_path / "run")
    listed = {row["path"] for row in rows_in(tmp_path / "run/doubtful_labels.csv")}
    assert listed == {f"x{n}.png" for n in range(6)} and figures["left_out"]
    model = turing_jax.load(tmp_path / "run")
    assert model.predict(variant[6:]).flagged.mean() <= 0.2
    assert model.predict([blotted(texture(400), 14, 42, colours[1])]).flagged.all()


@pytest.mark.slow
def test_what_is_ignored_changes_nothing_and_names_and_numbers_do_not_either(small_vit, tmp_path):
    Image.fromarray(blotted(np.zeros((224, 224), np.uint8), 0, 0, 1, 84)).save(tmp_path / "m.png")
    settings, good = {"inspect.ignore": tmp_path / "m.png"}, texture(300)
    model = fit(textures(20), small_vit, settings)
    found = model.predict([good, blotted(good, 10, 10), blotted(good, 70, 70)], maps=True)
    np.testing.assert_allclose(found.maps[0], found.maps[1], atol=1e-3)
    assert found.flagged[2] and str(tmp_path) not in str(model.provenance)
    reordered, more = fit(textures(20)[::-1], small_vit, settings), fit(textures(70), small_vit)
    np.testing.assert_allclose(
        reordered.predict([good], maps=True).maps[0], found.maps[0], atol=1e-3
    )
    sizes = [get_arrays(each.scorer.head.patches)["root"].size for each in (model, more)]
    assert sizes == [256**2] * 2
