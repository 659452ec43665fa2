"""Few good pictures, turned parts, known defects, several products, and a region."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from PIL import Image, ImageDraw

import turing_jax
from tests.helpers import documented, rows_in, save_pictures
from tests.inspection.parts import blotted, miniature, off_the_peak, recipe, texture, textures
from tests.running import asked, encoded, reviewing, serving
from turing_jax import TuringError, experiment
from turing_jax.commands import evaluate, predict
from turing_jax.data.dataset import load_dataset
from turing_jax.data.samples import Images
from turing_jax.data.turns import lie_at_any_angle
from turing_jax.report.summary import summary

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
COLOURS = {"A": (150, 130, 90), "B": (70, 120, 170), "C": (90, 160, 80)}


@pytest.fixture(autouse=True)
def untuned(monkeypatch):
    for command in (evaluate, predict):
        monkeypatch.setattr(command, "tune", lambda **_: None)


def saved(folder, pictures):
    return save_pictures(folder, {f"{n}.png": Image.fromarray(x) for n, x in enumerate(pictures)})


def stained(count, first):
    """A defect so faint that good pictures alone seldom show it."""
    pictures = np.int16(textures(count, first))
    for picture, (y, x) in zip(
        pictures, np.random.default_rng(first).integers(0, 84, (count, 2)), strict=True
    ):
        picture[y : y + 28, x : x + 28, 2] += 14
    return list(np.uint8(pictures))


def in_onnx(model, pictures, tmp_path, *names, **rates):
    model.export(tmp_path / "m.onnx", **rates)
    return onnxruntime.InferenceSession(tmp_path / "m.onnx").run(
        names, {"pixels": np.stack(pictures)}
    )


@pytest.fixture(scope="module")
def line(tmp_path_factory, small_vit):
    root = tmp_path_factory.mktemp("few")
    config = recipe(small_vit, {"data.name": saved(root / "good", textures(20))})
    said = summary(experiment.run(config, root / "alone"))
    saved(root / "known/stain", stained(10, 100))
    config.data.add = str(root / "known")
    return root, said, experiment.run(config, root / "taught")


@pytest.fixture(scope="module")
def alone(line):
    return turing_jax.load(line[0] / "alone")


@pytest.fixture(scope="module")
def taught(line):
    return turing_jax.load(line[0] / "taught")


def test_few_pictures_take_any_rate_and_say_how_sure_it_is(line, alone):
    p_values = alone.predict(textures(200, 1000), 0.001).p_value
    assert 0.01 < np.mean(p_values <= 0.05) < 0.15 and 0.3 < np.mean(p_values <= 0.5) < 0.7
    assert "comes from 20 good pictures" in line[1] and "--add" in line[1]
    assert "comes from 20 good pictures" in (line[0] / "alone/report.html").read_text()


def test_known_defects_teach_their_kind_and_hide_no_other(alone, taught):
    before, after = (each.predict(stained(40, 200)).flagged.mean() for each in (alone, taught))
    assert after > max(0.65, before + 0.2)
    assert taught.predict([blotted(each, 30, 50) for each in textures(9, 300)]).flagged.all()
    assert taught.predict(textures(200, 1000)).flagged.mean() < 0.15


def test_a_miss_rate_needs_known_defects_and_every_printed_one_is_taken(
    line, alone, taught, tmp_path
):
    for model, rate, words in (
        (alone, 0.1, "needs 9 .* has 0"),
        (taught, 0.05, "needs 19 .* has 10"),
    ):
        with pytest.raises(TuringError, match=words):
            model.predict(textures(1), miss_rate=rate)
    printed = re.findall(r"--miss-rate=[0-9.]+", summary(line[2]))
    assert len(printed) == 3 and "of 10 known ones" in summary(line[2])
    (
        saved(tmp_path / "new/stain", pictures := stained(60, 400)),
        saved(tmp_path / "new/good", textures(9, 500)),
    )
    missed = []
    for flag in printed:
        predict.main(
            [
                f"--model={line[0]}/taught",
                flag,
                f"--output={tmp_path}/o.csv",
                f"{tmp_path}/new/stain",
            ]
        )
        missed.append(sum(row["prediction"] == "ok" for row in rows_in(tmp_path / "o.csv")))
    assert missed == sorted(missed) and missed[0] < 18 and missed[0] < missed[-1] < 48
    evaluate.main(
        [f"--model={line[0]}/taught", printed[-1], f"--output={tmp_path}/e", f"{tmp_path}/new"]
    )
    assert (
        json.loads((tmp_path / "e/metrics.json").read_text())["inspection"]["caught"]
        == 60 - missed[-1]
    )
    flagged, maps = in_onnx(taught, pictures, tmp_path, "flagged", "map", miss_rate=0.5)
    assert (~flagged).sum() == missed[-1]
    assert abs(maps[0] - taught.predict(pictures[:1], maps=True).maps[0]).max() < 0.01 * np.ptp(
        maps
    )


def test_calibrating_learns_from_a_folder_of_defects_and_says_what_it_costs(alone, tmp_path):
    saved(tmp_path / "good", textures(10, 600)), saved(tmp_path / "defective", stained(10, 700))
    with pytest.warns(UserWarning, match="came from 20 .* the new one from 10"):
        site = alone.calibrate(tmp_path)
    assert site.false_alarm_rate == 0.05
    assert site.predict(stained(40, 200), miss_rate=0.1).flagged.mean() > 0.7
    assert site.predict(textures(100, 1000)).flagged.mean() < 0.2
    with pytest.raises(TuringError, match="has 0"):
        site.calibrate(textures(30, 800)).predict(textures(1), miss_rate=0.1)


def test_a_few_defects_among_the_good_do_not_blind_a_calibration(alone):
    def marked(count, first):
        return [blotted(each, 40, 40, (150, 130, 127)) for each in textures(count, first)]

    clean, spoilt = (alone.calibrate(textures(50, 600) + more) for more in ([], marked(3, 700)))
    caught = [each.predict(marked(25, 800)).flagged.sum() for each in (clean, spoilt)]
    assert caught[0] > 20 and caught[1] >= caught[0] - 1
    assert (clean.scorer.verdict.calibration_size, spoilt.scorer.verdict.calibration_size) == (
        50,
        50,
    )


def test_a_mask_says_which_patches_are_the_defect(small_vit, line, tmp_path):
    pictures = [
        blotted(blotted(each, 0, 0), 70, 70, (150, 130, 110), 28) for each in textures(3, 900)
    ]
    saved(tmp_path / "known/stain", pictures)
    settings, raised = {"data.name": line[0] / "good", "data.add": tmp_path / "known"}, []
    for masked in (False, True):
        for number in range(3 * masked):
            mask = Image.fromarray(blotted(np.zeros((112, 112), np.uint8), 70, 70, 1, 28))
            mask.save(tmp_path / f"known/stain/{number}_mask.png")
        experiment.run(recipe(small_vit, settings), tmp_path / "run")
        new = blotted(texture(950), 70, 70, (150, 130, 110), 28)
        raised.append(turing_jax.load(tmp_path / "run").predict([new]).uncertainty[0])
    assert raised[1] > raised[0] + 1


def nail(seed, angle):
    picture, rng = Image.fromarray(texture(seed)), np.random.default_rng(seed)
    half, centre = 38 * np.array([np.cos(angle), np.sin(angle)]), rng.uniform(50, 62, 2)
    ImageDraw.Draw(picture).line([*(centre - half), *(centre + half)], (30, 30, 40), 10)
    return np.asarray(picture)


def test_only_parts_that_lie_at_any_angle_are_turned():
    rng = np.random.default_rng(0)
    angles = rng.uniform(0, 7, 9), rng.normal(1, 0.03, 9), np.arange(9) * np.pi / 2
    sets = (np.stack(list(map(nail, range(9), each))) for each in angles)
    assert [lie_at_any_angle(Images(each)) for each in sets] == [True, False, False]
    assert not lie_at_any_angle(Images(np.stack(textures(9))))


@pytest.mark.slow
def test_a_turned_part_is_a_defect_only_where_parts_lie_alike(small_vit, capsys):
    turned = [nail(90 + n, 0.3 + n / 4) for n in range(4)]
    for angles, defective in (([0] * 8, True), ([0, 1.7, 2.2, 2.9, 4.9, 5.6, 1.4, 2.6], False)):
        pictures = list(map(nail, range(8), angles))
        model = turing_jax.fit(pictures, None, miniature(small_vit), config="inspect")
        assert model.predict(turned).flagged.mean() == pytest.approx(float(defective), abs=0.25)
        assert ("any angle" in capsys.readouterr().err) != defective
        assert model.scorer.verdict.calibration_size == 8


@pytest.fixture(scope="module")
def products(tmp_path_factory, small_vit):
    root = tmp_path_factory.mktemp("products")
    for name, count in (("A", 24), ("B", 12)):
        saved(root / f"data/{name}/train/good", textures(count, colour=COLOURS[name]))
        saved(root / f"data/{name}/test/good", good := textures(5, 50, colour=COLOURS[name]))
        saved(root / f"data/{name}/test/blot", [blotted(x, 40, 40, (250, 0, 0)) for x in good[:3]])
    saved(root / "known/defective", stained(9, 100))
    config = recipe(small_vit, {"data.name": root / "data", "data.add": root / "known"})
    return root, experiment.run(config, root / "run")


def test_each_product_is_named_and_keeps_its_rate_and_an_unknown_one_is_flagged(products, tmp_path):
    (root, figures), model = products, turing_jax.load(products[0] / "run")
    assert model.task == "inspection" and "B: " in summary(figures)
    for name in "AB":
        counted = figures["inspection"]["products"][name]
        assert (counted["good"], counted["defective"], counted["caught"]) == (5, 3, 3)
        found = model.predict(textures(100, 1000, colour=COLOURS[name]))
        assert set(found.product) == {name} and found.flagged.mean() < 0.15
    assert model.predict(textures(9, colour=COLOURS["C"])).flagged.all()
    assert model.predict(stained(20, 200), miss_rate=0.1).flagged.mean() > 0.7
    assert model.evaluate(root / "data")["inspection"] == figures["inspection"]
    line = [f"--model={root}/run", f"--maps={tmp_path}/m", f"--output={tmp_path}/o.csv"]
    predict.main([*line, f"{root}/data/B/test/blot"])
    assert {
        (r["product"], r["prediction"], bool(r["boxes"])) for r in rows_in(tmp_path / "o.csv")
    } == {("B", "defective", True)}
    pictures = [texture(7, colour=COLOURS[name]) for name in "BAC"]
    product, p_values = in_onnx(model, pictures, tmp_path, "product", "p_value")
    assert product[:2].tolist() == [1, 0]
    np.testing.assert_allclose(p_values, model.predict(pictures).p_value, atol=0.01)


def test_a_product_of_other_proportions_fills_the_frame(products, tmp_path):
    model = turing_jax.load(products[0] / "run")
    strip = blotted(np.repeat(texture(5), 3, axis=0), 30, 240, (250, 0, 0), 40)
    found = model.predict([strip], maps=True)
    row, column = np.unravel_index(found.maps[0].argmax(), strip.shape[:2])
    assert 230 < row < 290 and 20 < column < 80
    assert model.description.reader.box(*strip.shape[:2]) == (0, 0, 112, 112)
    (maps,) = in_onnx(model, [strip], tmp_path, "map")
    np.testing.assert_allclose(maps[0], found.maps[0], atol=0.5)


def test_the_server_names_the_product_and_takes_a_miss_rate(products):
    model, pictures = turing_jax.load(products[0] / "run"), stained(4, 300)
    pictures += textures(2, 300, colour=COLOURS["B"])
    form = [("files", ("a.png", encoded(each))) for each in pictures]
    with serving(model) as client:
        rows = client.post("/predict?miss_rate=0.5&maps=true", files=form).json()["results"]
        refused = client.post("/predict?miss_rate=0.01", files=form)
    assert [row["product"] for row in rows] == list("AAAABB")
    assert [row["flagged"] for row in rows] == list(model.predict(pictures, miss_rate=0.5).flagged)
    assert refused.is_client_error and "needs 99 known defects" in refused.json()["detail"]


def test_a_reviews_decisions_teach_the_products(products, small_vit, tmp_path):
    inbox = saved(tmp_path / "inbox", [*stained(2, 400), texture(400, colour=COLOURS["B"])])
    table, labels = tmp_path / "reviewed.csv", {"0.png": "defective", "1.png": "defective"}
    with reviewing(turing_jax.load(products[0] / "run"), [inbox], table) as client:
        for card in asked(client).json()["cards"]:
            decision = {"decision": "relabel", "label": labels.get(Path(card["name"]).name, "ok")}
            asked(client, "decisions", changes={card["key"]: decision}).raise_for_status()
    config = recipe(small_vit, {"data.name": products[0] / "data", "data.add": table})
    assert experiment.run(config, tmp_path / "run")["inspection"]["known"]["defective"] == 2
    assert len(load_dataset(config).train + load_dataset(config).holdout) == 24 + 12 + 1


def test_calibrating_one_product_leaves_the_other_as_it_was(products):
    model, shifted = turing_jax.load(products[0] / "run"), (70, 120, 190)
    site = model.calibrate(textures(30, 600, colour=shifted))
    flagged = [
        each.predict(textures(30, 700, colour=shifted)).flagged.mean() for each in (model, site)
    ]
    assert flagged[0] > 0.5 and flagged[1] < 0.2
    np.testing.assert_array_equal(
        *(each.predict(textures(5, 900)).p_value for each in (model, site))
    )


def test_folders_of_products_are_read_flat_too_and_need_enough_of_each(
    products, small_vit, tmp_path
):
    for name in "AB":
        shutil.copytree(products[0] / f"data/{name}/train/good", tmp_path / f"data/{name}/lot1")
    dataset = load_dataset(config := recipe(small_vit, {"data.name": tmp_path / "data"}))
    assert dataset.products == ("A", "B") and len(dataset.train) == 36 and not dataset.defects
    saved(tmp_path / "data/C", textures(4))
    with pytest.raises(TuringError, match="the product C needs 5"):
        load_dataset(config)


def test_a_region_costs_its_share_and_its_marks_lie_in_the_whole_picture(small_vit, tmp_path):
    settings = {"inspect.region": "112,28,224,112", "data.image_size": 0, "inspect.tile": 168}
    model = turing_jax.fit(
        textures(12, size=(224, 112)), None, miniature(small_vit, settings), config="inspect"
    )
    good = texture(99, (224, 112))
    pictures = [good, blotted(good, 30, 50), blotted(good, 170, 60)]
    found = model.predict(pictures, maps=True)
    assert np.prod(model.description.reader.shape[:2]) < 0.5 * 168**2
    assert (
        found.uncertainty[1] == pytest.approx(found.uncertainty[0], abs=1e-4) and found.flagged[2]
    )
    assert off_the_peak(found.maps[2], 170, 60) == 0 and not found.maps[2][:, :112].any()
    (maps,) = in_onnx(model, pictures, tmp_path, "map")
    assert abs(maps - np.stack(found.maps)).max() < 0.02 * np.ptp(maps)
    with pytest.raises(TuringError, match="left,top,right,bottom in pictures of 112x112"):
        turing_jax.fit(textures(6), None, miniature(small_vit, settings), config="inspect")


def test_the_manuals_loop_judges_a_cameras_frames(line, tmp_path, monkeypatch, capsys):
    import cv2

    (code,) = [each for each in documented("inspection.md") if "VideoCapture" in each]
    monkeypatch.chdir(tmp_path)
    shutil.copytree(line[0] / "taught", "runs/line")
    frames = saved(Path("frames"), [texture(5), texture(6), blotted(texture(7), 30, 50)])
    camera = cv2.VideoCapture(str(frames / "%d.png"), cv2.CAP_IMAGES)
    monkeypatch.setattr(cv2, "VideoCapture", lambda _: camera)
    exec(code, {})
    said = capsys.readouterr().out.splitlines()
    assert len(code.splitlines()) <= 15 and [each.split()[0] for each in said] == [
        "ok",
        "ok",
        "defective",
    ]


def test_a_small_product_is_no_cluster_of_copies(small_vit, tmp_path):
    def parts(count, first, radius):
        disc = np.hypot(*np.indices((112, 112)) - 56)[..., None] < radius
        return [np.where(disc, each // 8, each // 8 + 200) for each in textures(count, first)]

    saved(tmp_path / "data/A", textures(40))
    saved(tmp_path / "data/B", parts(7, 100, 30))
    dataset = load_dataset(recipe(small_vit, {"data.name": tmp_path / "data"}))
    good = dataset.train + dataset.holdout
    assert len(set(good.groups)) == len(good) > 35
