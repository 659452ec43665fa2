"""One model, from MVTec's layout to its report, its maps and its export."""

import json
import shutil

import cv2
import numpy as np
import onnxruntime
import pytest
from PIL import Image
from sklearn.metrics import average_precision_score

import turing_jax
from tests.helpers import TURING, command, error_line, rows_in, save_pictures
from tests.inspection.parts import blotted, miniature, off_the_peak, recipe, texture, textures
from turing_jax import TuringError, experiment
from turing_jax.report.pictures import overlaid

pytestmark = pytest.mark.slow

PLACES = {f"{n}.png": (10 + 12 * n, 80 - 12 * n) for n in range(6)}


def mask_at(left, top, value=255):
    return Image.fromarray(blotted(np.zeros((112, 112), np.uint8), left, top, value))


@pytest.fixture(scope="module")
def line(tmp_path_factory, small_vit):
    root = tmp_path_factory.mktemp("line")
    pictures = {f"train/good/{n}.png": texture(n) for n in range(100)}
    pictures |= {f"test/good/{n}.png": texture(n) for n in range(100, 120)}
    for seed, (name, place) in enumerate(PLACES.items()):
        pictures[f"test/blot/{name}"] = blotted(texture(seed), *place)  # on a training picture
        pictures[f"ground_truth/blot/{name[0]}_mask.png"] = np.array(mask_at(*place))
    pictures["test/unseen/0.png"], pictures["ground_truth/unseen/0.png"] = (
        texture(7000),
        pictures["ground_truth/blot/0_mask.png"],
    )
    save_pictures(root / "data", {name: Image.fromarray(x) for name, x in pictures.items()})
    flags = [f"--config.{name}={value}" for name, value in miniature(small_vit).items()]
    result = command(TURING, "train", root / "data", root / "run", *flags)
    assert result.returncode == 0, result.stderr
    return root, result


@pytest.fixture(scope="module")
def model(line):
    return turing_jax.load(line[0] / "run")


def test_mvtecs_layout_chooses_the_recipe_and_the_report_leads_with_the_defects(line, model):
    root, result = line
    assert "the recipe is inspect" in result.stderr and "warning" not in result.stderr
    assert result.stdout.startswith("How many defects are caught?\n  6 of 7")
    found = json.loads((root / "run/metrics.json").read_text())["inspection"]
    assert found["kinds"] == {
        "blot": {"images": 6, "caught": 6},
        "unseen": {"images": 1, "caught": 0},
    }
    for each in found["rates"]:
        flagged = model.predict(root / "data/test/good", each["rate"]).flagged
        assert each["rejected"] == flagged.sum()
    page = (root / "run/report.html").read_text()
    assert page.index("defects are caught") < page.index("Defects that were missed")
    assert 'alt="true mask of test/unseen/0.png"' in page

    paths = [*root.glob("data/test/good/*"), *(root / "data/test/blot" / name for name in PLACES)]
    heats = np.stack(model.predict([*paths, root / "data/test/unseen/0.png"], maps=True).maps)
    truths = [np.zeros((112, 112))] * 20 + [mask_at(*at) for at in [*PLACES.values(), (10, 80)]]
    expected = average_precision_score(np.ravel(truths) > 0, heats.ravel())
    assert found["pixels"]["average_precision"] == pytest.approx(expected, abs=2e-3)


def test_about_one_in_twenty_fresh_pictures_is_flagged(model):
    assert 0.015 < model.predict(textures(400, 1000)).flagged.mean() < 0.1


def test_a_picture_is_marked_exactly_when_flagged_and_a_stricter_rate_marks_a_subset(model):
    faint = [blotted(texture(900 + n), 40, 40, (150, 130, 90 + 4 * n)) for n in range(20)]
    loose, strict = (model.predict(faint, rate, maps=True) for rate in (0.3, 0.02))
    assert 0 < strict.flagged.sum() < loose.flagged.sum() < 20
    for found in (loose, strict):
        assert [mask.any() for mask in found.masks] == found.flagged.tolist()
        assert [len(boxes) > 0 for boxes in found.boxes] == found.flagged.tolist()
        assert found.prediction.tolist() == ["defective" if f else "ok" for f in found.flagged]
    assert all((a >= b).all() for a, b in zip(loose.masks, strict.masks, strict=True))


def test_a_map_does_not_depend_on_the_other_pictures_and_a_good_one_is_calm(model, line):
    good, bad = texture(105), blotted(texture(501), 60, 20)
    together = model.predict([*textures(5, 600), good, bad], maps=True)
    for row, picture in ((-2, good), (-1, bad)):
        alone = turing_jax.load(line[0] / "run").predict([picture], maps=True)
        np.testing.assert_allclose(alone.maps[0], together.maps[row], atol=0.01)
        assert alone.p_value[0] == together.p_value[row]
    drawn = [overlaid(Image.fromarray(good), heat, ()) for heat in together.maps[-2:]]
    calm, hot = (abs(np.int32(each) - good).max(-1) for each in drawn)
    assert (calm > 10).mean() < 0.1 and hot[20:40, 60:80].min() > 60


def test_margins_do_not_show_in_a_picture_of_other_proportions(model):
    narrow = [texture(seed)[:, :70] for seed in range(700, 710)]
    found = model.predict([*narrow, blotted(narrow[0], 50, 0)], maps=True)
    assert found.flagged[:-1].sum() <= 2 and found.maps[-1].shape == (112, 70)
    assert found.flagged[-1] and off_the_peak(found.maps[-1], 50, 0) == 0


def test_onnx_gives_the_verdict_and_the_map(model, tmp_path):
    model.export(tmp_path / "line.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "line.onnx")
    for size in [(112, 112), (224, 224), (84, 140)]:
        pictures = [*textures(6, 800, size=size), blotted(texture(1, size), 30, 50)]
        flagged, maps = session.run(["flagged", "map"], {"pixels": np.stack(pictures)})
        expected = model.predict(pictures, maps=True)
        np.testing.assert_array_equal(flagged, expected.flagged)
        assert abs(maps - np.stack(expected.maps)).max() < 0.01 * np.ptp(maps)
    network = cv2.dnn.readNetFromONNX(str(tmp_path / "line.onnx"))
    network.setInput(np.stack(pictures))
    assert abs(network.forward("map") - maps).max() < 0.01 * np.ptp(maps)


def test_masks_of_any_brightness_count_alike_and_faulty_ones_are_named(model, line, tmp_path):
    data = shutil.copytree(line[0] / "data", tmp_path / "data")
    expected = model.evaluate(data)["inspection"]["pixels"]
    mask_at(*PLACES["0.png"], 1).save(data / "ground_truth/blot/0_mask.png")
    mask_at(*PLACES["1.png"], 236).save(data / "ground_truth/blot/1_mask.png")
    deep = np.uint16(np.array(mask_at(*PLACES["2.png"], 1)))
    Image.fromarray(deep).save(data / "ground_truth/blot/2_mask.png")
    assert model.evaluate(data / "test")["inspection"]["pixels"] == expected
    (data / "ground_truth/blot/3_mask.png").unlink()
    mask_at(0, 0).resize((50, 60)).save(data / "ground_truth/blot/4_mask.png")
    with pytest.warns(UserWarning, match="3.png has no mask.*4.png is 112x112, and its mask 50x60"):
        found = model.evaluate(data)["inspection"]
    assert (found["pixels"]["masks"], found["defective"]) == (5, 7)


def test_each_input_gets_its_own_upright_map_and_nothing_else_is_replaced(line, tmp_path):
    bad, turned = Image.fromarray(blotted(texture(3000, (112, 120)), 80, 10)), Image.Exif()
    turned[0x0112] = 6
    save_pictures(tmp_path, {"a/000.png": bad, "b/000.png": Image.fromarray(texture(105))})
    bad.rotate(90, expand=True).save(tmp_path / "a/000.jpg", exif=turned, quality=100)
    (tmp_path / "a/cut.png").write_bytes(b"half")
    mine = save_pictures(tmp_path / "maps", {"b/000.png": bad}) / "b/000.png"
    before, start = mine.read_bytes(), (TURING, "predict", f"--model={line[0]}/run", "a", "b")
    assert command(*start, "--maps=maps", "--output=out.csv", cwd=tmp_path).returncode == 1
    jpeg, png, cut, good = rows_in(tmp_path / "out.csv")
    paths = [row["map"] for row in (jpeg, png, cut, good)]
    assert paths == ["maps/a/000.png", "maps/a/000.png.png", "", "maps/b/000.png.png"]
    assert mine.read_bytes() == before and (good["prediction"], good["boxes"]) == ("ok", "")
    for row in (jpeg, png):
        left, top, right, bottom = map(int, row["boxes"].split("|")[0].split())
        assert left <= 90 < right and top <= 20 < bottom
        assert Image.open(tmp_path / row["map"]).size == (112, 120)
    assert "would be taken for pictures" in error_line(command(*start, "--maps=a/m", cwd=tmp_path))


def test_calibrating_at_a_new_site_calms_the_maps_there(model):
    site = textures(60, 2000, colour=(150, 130, 96))
    assert model.predict(site[40:]).flagged.mean() > 0.5
    with pytest.warns(UserWarning, match="probably fallen|flagged"):
        moved = model.calibrate(site[:40])
    found = moved.predict([*site[40:], blotted(site[41], 30, 30)], maps=True)
    assert found.flagged[:-1].mean() <= 0.2 and found.flagged[-1]
    before, after = (
        np.stack(each.maps[:20]) for each in (model.predict(site[40:], maps=True), found)
    )
    assert (after > 2).mean() < 0.02 < (before > 2).mean()


def test_drift_explanations_and_tables_come_with_it(line, tmp_path):
    run, dim = line[0] / "run", textures(30, 3000, colour=(60, 110, 160))
    save_pictures(tmp_path, {f"{n}.png": Image.fromarray(each) for n, each in enumerate(dim)})
    for folder, drifts in ((tmp_path, True), (line[0] / "data/test/good", False)):
        result = command(TURING, "predict", f"--model={run}", "--explain", "--format=jsonl", folder)
        assert ("Drift:" in result.stderr) == drifts
        rows = list(map(json.loads, result.stdout.splitlines()))
        assert all((row["reason"] in ("picture", "patches")) == row["flagged"] for row in rows)
    auroc = json.loads((run / "metrics.json").read_text())["inspection"]["auroc"]
    assert f"{auroc:.3f}" in command(TURING, "compare", run).stdout


def test_what_inspection_cannot_do_is_refused(line, small_vit, tiny_run, tmp_path):
    with pytest.raises(TuringError, match="good pictures alone, and .* has 3 classes"):
        experiment.run(recipe(small_vit, {"data.name": line[0] / "data/test"}), tmp_path)
    with pytest.raises(TuringError, match="has no maps"):
        turing_jax.load(tiny_run).predict([texture(0)], maps=True)
