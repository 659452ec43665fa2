"""What earlier releases stored still opens. The fixtures are never regenerated."""

import contextlib
import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from ml_collections import ConfigDict
from PIL import Image, PngImagePlugin

import turing_jax
from tests.helpers import (
    ROOT,
    TURING,
    arrays_in,
    blobs,
    command,
    digits,
    noise,
    rows_in,
    save_digits,
    save_pictures,
    scenes,
    snapshot,
    tiny,
)
from turing_jax import TuringError, experiment
from turing_jax.config import base_config, config_from, flatten, load_config, override
from turing_jax.data.dataset import load_dataset
from turing_jax.data.discovery.decision_log import DecisionLog
from turing_jax.data.discovery.manifest import Survey
from turing_jax.experiment.run_folder import read_run
from turing_jax.runtime.storage import write_json
from turing_jax.serialization import spec
from turing_jax.serialization.legacy.models import completed
from turing_jax.serialization.legacy.runs import dataset_by_format, with_its_recipe
from turing_jax.serialization.saved_model import load_state, read_record
from turing_jax.training.checkpoints import Checkpoints


@pytest.mark.parametrize(
    ("name", "damage", "words"),
    [
        ("model/model.json", lambda b: b.replace(b'version": 8', b'version": 99'), "newer than"),
        ("model/model.json", lambda b: b[:50], "model.json is damaged"),
        ("model/model.json", lambda b: b.replace(b'"seed": 0', b'"seed": 1'), "is damaged"),
        ("model/weights.safetensors", lambda b: b[:-1] + b"x", "safetensors is damaged"),
        ("config.json", lambda b: b.replace(b'version": 8', b'version": 99'), "newer than"),
        ("config.json", lambda b: b"[]", "config.json is damaged"),
    ],
)
def test_newer_and_damaged_files_are_refused(name, damage, words, run_copy):
    (run_copy / name).write_bytes(damage((run_copy / name).read_bytes()))
    with pytest.raises(TuringError, match=words):
        experiment.run(tiny(), run_copy)


# What the code of format version 2 gave as the digest of the folder in the last test.
THEN = "31e21a584b2482bd3a9793600a288b1daab630e27fe1f4216886942dcb293020"


def stored(name, tmp_path):
    return shutil.copytree(ROOT / "tests/fixtures" / name, tmp_path / name)


def assert_same_verdicts(model, expected):
    found = model.predict(digits()[0])
    np.testing.assert_array_equal(found.class_index, expected["test/prediction"])
    np.testing.assert_array_equal(found.flagged, expected["test/p_value"] <= 0.05)
    np.testing.assert_allclose(found.uncertainty, expected["test/fused"], rtol=2e-3, atol=2e-3)
    np.testing.assert_allclose(found.confidence, expected["test/confidence"], atol=1e-3)


@pytest.mark.parametrize("name", ["run_v1", "run_v2", "run_v3"])
def test_a_stored_model_keeps_its_verdicts_also_when_saved_again(name, tmp_path):
    run = stored(name, tmp_path)
    expected = arrays_in(run / "scores.npz")
    turing_jax.load(run).save(tmp_path / "again")
    again = turing_jax.load(tmp_path / "again")
    assert_same_verdicts(again, expected)
    scores = again.scores(digits()[0])
    for score in ("knn", "mahalanobis", "turing"):
        np.testing.assert_allclose(scores[score], expected[f"test/{score}"], rtol=5e-3, atol=5e-3)


def test_a_finished_run_of_version_1_is_refitted_from_its_checkpoint(tmp_path):
    run = stored("run_v1", tmp_path)
    expected, before = arrays_in(run / "scores.npz"), snapshot(run / "checkpoints")
    shutil.rmtree(run / "model")
    experiment.run(read_run(run)[0], run)
    assert snapshot(run / "checkpoints") == before
    refitted = arrays_in(run / "scores.npz")["test/energy"]
    np.testing.assert_allclose(refitted, expected["test/energy"], atol=1e-3)


@pytest.mark.slow
def test_a_half_trained_run_of_version_2_ends_where_the_whole_one_did(tmp_path):
    run = stored("run_v2_half", tmp_path)
    first_half = Checkpoints(run / "checkpoints").latest()["history"]
    experiment.run(read_run(run)[0], run)
    found, expected = (
        arrays_in(each / "history.npz")["rows"] for each in (run, stored("run_v2", tmp_path))
    )
    np.testing.assert_array_equal(found[:30], first_half)
    np.testing.assert_allclose(found[:40, 0], expected[:40, 0], atol=5e-3)
    np.testing.assert_allclose(found[:, 0], expected[:, 0], atol=0.1)
    assert not [name for name in Checkpoints(run / "checkpoints").latest() if "combination" in name]


@pytest.mark.slow
def test_a_duq_model_of_version_1_keeps_its_energy(tmp_path):
    assert completed({"method": "duq"}, 2)["duq"]["log_odds"]
    experiment.run(config_from(completed(tiny({"method": "duq"}).to_dict(), 1)), tmp_path)
    expected, trained = arrays_in(tmp_path / "scores.npz"), snapshot(tmp_path / "checkpoints")
    experiment.run(tiny({"method": "duq"}), tmp_path)
    assert snapshot(tmp_path / "checkpoints") == trained
    kernels = np.exp(np.float64(load_state(tmp_path).scorer(digits()[0])["logits"]))
    refitted = arrays_in(tmp_path / "scores.npz")
    for scores, odds in ((expected, kernels), (refitted, kernels / (1 - kernels))):
        np.testing.assert_allclose(scores["test/energy"], -np.log(odds.sum(-1)), atol=1e-3)


def test_a_run_on_a_folder_is_not_taken_for_changed_because_reading_was_mended(tmp_path):
    pictures = save_digits(tmp_path / "pictures", {0: "a", 1: "b"}, each=60)
    shutil.copy(pictures / "a/0.png", pictures / "a/copy.png")
    gamma = PngImagePlugin.PngInfo()
    gamma.add(b"gAMA", (55556).to_bytes(4))
    for path in pictures.glob("b/*.png"):
        Image.open(path).copy().save(path, pnginfo=gamma)
    config = tiny({"data.name": pictures, "data.ood": ""})
    then = dataset_by_format(config, None, 1).digest
    assert then == THEN != dataset_by_format(config, None, 2).digest
    record = {"format_version": 2, **config.to_dict(), "data_sha256": then}
    write_json(tmp_path / "run/config.json", record)
    assert experiment.run(config, tmp_path / "run") == experiment.run(config, tmp_path / "run")


def test_a_stored_model_of_embeddings_keeps_its_verdicts():
    folder = ROOT / "tests/fixtures/features_v3"
    expected = arrays_in(folder / "expected.npz")
    features = np.split(expected.pop("features"), [4], axis=1)
    found = turing_jax.load(folder).predict(features, coverage=0.8)
    for name, values in expected.items():
        np.testing.assert_allclose(getattr(found, name), values, rtol=1e-3, atol=1e-3)


def assert_same_answers(found, expected):
    for name, values in expected.items():
        if values.dtype.kind == "f":
            np.testing.assert_allclose(getattr(found, name), values, rtol=2e-3, atol=2e-3)
        else:
            np.testing.assert_array_equal(getattr(found, name), values)


def test_a_stored_model_of_photos_keeps_its_verdicts_also_when_saved_again(tmp_path):
    folder = ROOT / "tests/fixtures/photos_v3"
    expected, wide = arrays_in(folder / "expected.npz"), digits()[0][:60].repeat(2, 2)
    model = turing_jax.load(folder)
    assert model.predict(wide, explain=True).nearest.tolist() == expected.pop("nearest").tolist()
    model.save(tmp_path)
    found = turing_jax.load(tmp_path).predict(wide, coverage=0.8, error_rate=0.1)
    assert_same_answers(found, expected)


def test_a_stored_model_of_version_4_keeps_its_id_its_verdicts_and_what_it_has_seen():
    folder = ROOT / "tests/fixtures/photos_v4"
    model, expected = turing_jax.load(folder), arrays_in(folder / "expected.npz")
    assert model.id == json.loads((folder / "model/model.json").read_text())["id"]
    images = [*digits()[0][:50], *digits()[0][:10].repeat(2, 2)]
    assert_same_answers(model.predict(images, coverage=0.8, error_rate=0.1), expected)
    pixels, labels = digits("train")
    with pytest.raises(TuringError, match="all 30 images have already fitted"):
        model.calibrate(pixels[labels == 0][:30])


def test_stored_models_of_version_5_keep_their_ids_their_verdicts_and_their_maps():
    folder = ROOT / "tests/fixtures/release_v5"
    model = turing_jax.load(folder)
    assert model.id == json.loads((folder / "model/model.json").read_text())["id"]
    expected = arrays_in(folder / "expected.npz")
    np.testing.assert_allclose(
        model.scores(digits()[0][:40])["turing"], expected.pop("turing"), atol=1e-4
    )
    assert_same_answers(model.predict(digits()[0][:40]), expected)

    folder = ROOT / "tests/fixtures/inspect_v5"
    expected = arrays_in(folder / "expected.npz")
    found = turing_jax.load(folder).predict(expected.pop("pixels"), maps=True)
    np.testing.assert_allclose(np.stack(found.maps), expected.pop("maps"), atol=0.02)
    assert_same_answers(found, expected)


def test_a_stored_model_knows_its_training_images_and_its_run_is_brought_up_to_date(tmp_path):
    run, (pixels, labels) = stored("run_v3", tmp_path), digits("train")
    config, expected = read_run(run)[0], arrays_in(run / "scores.npz")
    with pytest.warns(UserWarning, match="stores no fingerprints"):
        figures = turing_jax.load(run).evaluate(pixels, labels)
    assert figures["set_aside"] == {"test": {"seen": config.posthoc.bank_size}}
    experiment.run(config, run)
    assert_same_verdicts(turing_jax.load(run), expected)
    with pytest.raises(TuringError, match=f"all {len(pixels)} images have already fitted"):
        turing_jax.load(run).calibrate(pixels)


# What the code of format version 3 gave as the digest of the folder in the next test.
SPLIT_BY_3 = "c14742a85f831d9c7061318c2f74b297e1a55f8924937e8cf829dc22eb31353c"


def test_a_run_of_version_3_goes_on_with_its_splits_its_shape_and_its_flips(tmp_path):
    pictures = {
        f"{n % 2}/p{n // 2}/{n}.png": each for n, each in enumerate(scenes(60, size=(96, 48)))
    }
    pictures |= {
        f"{name[:-4]}b.png": p.point(lambda v: v + 3) for name, p in list(pictures.items())[:20]
    }
    settings = {"data.name": save_pictures(tmp_path / "data", pictures), "data.layout": "classes"}
    config = tiny(settings | {"data.ood": "", "data.image_size": 16})
    record = override(config, {"data.flip": True}).to_dict()
    write_json(
        tmp_path / "run/config.json", {"format_version": 3, **record, "data_sha256": SPLIT_BY_3}
    )
    experiment.run(config, tmp_path / "run")
    description = turing_jax.load(tmp_path / "run").description
    assert description.reader.shape == (16, 16, 3) and read_run(tmp_path / "run")[0].data.flip
    assert load_dataset(override(config, {"data.groups": ".*"})).reader.shape == (11, 22, 3)


def test_a_stored_model_of_version_6_still_proves_no_rate_for_its_added_class():
    folder = ROOT / "tests/fixtures/added_v6"
    model = turing_jax.load(folder)
    assert model.id == json.loads((folder / "model/model.json").read_text())["id"]
    with pytest.warns(UserWarning, match="no fair sample"):
        found = model.predict(digits()[0][:40], coverage=0.8, error_rate=0.1)
    assert_same_answers(found, arrays_in(folder / "expected.npz"))


def test_a_stored_published_classifier_of_version_7_keeps_its_crop_and_its_verdicts():
    folder = ROOT / "tests/fixtures/published_v7"
    model = turing_jax.load(folder)
    assert model.id == json.loads((folder / "model/model.json").read_text())["id"]
    found = model.predict(digits()[0][:40].repeat(2, 2))
    assert_same_answers(found, arrays_in(folder / "expected.npz"))


FIXTURES = ROOT / "tests/fixtures"
DIGITS_AND_NOISE = [*digits()[0][:40], *noise(5), *noise(5) // 8]
SCENES_AND_DIGITS = [*map(np.asarray, scenes(20, 3)), *digits()[0][:5]]
INPUTS = {
    "sngp_v7": DIGITS_AND_NOISE,
    "duq_v7": DIGITS_AND_NOISE,
    "ensemble_v7": DIGITS_AND_NOISE,
    "rare_class_v7": 1.3 * blobs(60, 5, (0, 1, 2, 3), dims=8, apart=2)[0],
    "photos_v7": SCENES_AND_DIGITS,
    "siglip_v7": SCENES_AND_DIGITS,
    "turing_v8": DIGITS_AND_NOISE,
}


def under(prefix, arrays):
    return {
        key.removeprefix(prefix): arrays.pop(key) for key in [*arrays] if key.startswith(prefix)
    }


@pytest.mark.parametrize("name", INPUTS)
def test_a_stored_model_keeps_its_id_and_all_its_scores_when_saved_again(name, tmp_path):
    turing_jax.load(FIXTURES / name).save(tmp_path)
    model, expected = turing_jax.load(tmp_path), arrays_in(FIXTURES / name / "expected.npz")
    assert model.id == json.loads((FIXTURES / name / "model/model.json").read_text())["id"]
    scores, expected_scores = model.scores(INPUTS[name]), under("score/", expected)
    assert scores.keys() == expected_scores.keys()
    assert_same_answers(SimpleNamespace(**scores), expected_scores)
    assert_same_answers(model.predict(INPUTS[name]), expected)


@pytest.mark.parametrize(
    "name", "run_v1 run_v3 photos_v3 photos_v4 inspect_v5 published_v7 photos_v7 siglip_v7".split()
)
def test_a_stored_model_decodes_picture_files_as_it_did_also_when_saved_again(name, tmp_path):
    """The files are turned, large, oblong, transparent, deep, in other colours, or of two pages."""
    turing_jax.load(FIXTURES / name).save(tmp_path)
    found = turing_jax.load(tmp_path).predict(FIXTURES / "pictures")
    assert_same_answers(found, under(f"{name}/", arrays_in(FIXTURES / "pictures.npz")))


def test_the_command_judges_one_picture_as_the_stored_model_did_in_a_batch(tmp_path):
    Image.fromarray(SCENES_AND_DIGITS[0]).save(tmp_path / "one.png")
    line = f"--model={FIXTURES}/photos_v7", "--format=jsonl", "--explain", tmp_path / "one.png"
    row = json.loads(command(TURING, "predict", *line).stdout)
    expected = arrays_in(FIXTURES / "photos_v7/expected.npz")
    assert row["uncertainty"] == pytest.approx(expected["uncertainty"][0], abs=2e-3)
    assert len(row["nearest"]) == 3


def patients_folder(folder):
    """Two classes in 24 subfolders, with near-copies and one picture under two labels."""
    pictures = {f"{'ab'[n % 2]}/p{n // 4}/{n}.png": each for n, each in enumerate(scenes(96))}
    pictures |= {f"{n[:-4]}b.png": p.point(lambda v: v + 3) for n, p in list(pictures.items())[:9]}
    return save_pictures(folder, pictures | {"b/p30/twin.png": pictures["a/p20/80.png"]})


@pytest.mark.parametrize("name", ["folder_v7", "folder_v8"])
def test_a_half_trained_run_on_a_folder_ends_where_the_whole_one_did(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    patients_folder(tmp_path / "pictures")
    run, whole = stored(f"{name}_half", tmp_path), arrays_in(FIXTURES / f"{name}_whole.npz")
    experiment.run(read_run(run)[0], run)
    split = json.loads((run / "split.json").read_text())
    assert split == {role: whole[role].tolist() for role in ("train", "holdout", "test")}
    assert (run / "set_aside.csv").read_text() == whole["set_aside"]
    np.testing.assert_allclose(arrays_in(run / "history.npz")["rows"], whole["history"], atol=1e-3)
    scores = arrays_in(run / "scores.npz")
    np.testing.assert_allclose(scores["test/fused"], whole["fused"], rtol=2e-3, atol=2e-3)
    np.testing.assert_allclose(scores["test/p_value"], whole["p_value"], atol=1e-6)


def test_a_stored_model_of_version_8_keeps_the_rate_that_its_sample_proved(tmp_path):
    turing_jax.load(FIXTURES / "traffic_v8").save(tmp_path)
    found = turing_jax.load(tmp_path).predict(digits()[0][:15], error_rate=0.2, coverage=0.8)
    assert_same_answers(found, arrays_in(FIXTURES / "traffic_v8/expected.npz"))
    with pytest.raises(TuringError, match="images of the traffic's sample"):
        turing_jax.load(tmp_path).predict(digits()[0][:1], error_rate=0.01)


def test_a_stored_model_of_version_8_keeps_its_products_its_region_and_its_defects(tmp_path):
    turing_jax.load(FIXTURES / "products_v8").save(tmp_path)
    expected = arrays_in(FIXTURES / "products_v8/expected.npz")
    found = turing_jax.load(tmp_path).predict(expected.pop("pixels"), maps=True, miss_rate=0.25)
    np.testing.assert_allclose(np.stack(found.maps), expected.pop("maps"), atol=0.02)
    assert_same_answers(found, expected)


def test_a_stored_review_of_version_8_keeps_its_decisions_its_sample_and_its_past(tmp_path):
    table = stored("review_v8", tmp_path) / "reviewed.csv"
    with contextlib.closing(DecisionLog(table)) as log, log.current():
        assert [row["label"] for row in log.rows.values()] == ["dog", "", "007", ""]
        log.undo("page")
    assert [(row["label"], row["decision"], row["sampled"]) for row in rows_in(table)] == [
        ("cat", "confirm", "true"),
        ("", "other", "true"),
        ("007", "relabel", "true"),
        ("", "discard", "false"),
    ]


def other_value(value):
    return not value if isinstance(value, bool) else value + ("x" if isinstance(value, str) else 1)


@pytest.mark.parametrize("change", ["removed", "other defaults"])
@pytest.mark.parametrize("name", INPUTS)
def test_a_stored_model_outlives_its_settings(name, change, tmp_path, monkeypatch):
    """Either all settings but its specification's are gone, or every default is another."""
    (model := turing_jax.load(FIXTURES / name)).save(tmp_path)
    inference = json.loads((tmp_path / "model.json").read_text())["inference"]
    specified = inference["settings"] | inference["preferences"]
    later = ConfigDict()
    for setting, value in flatten(base_config()).items():
        section, _, key = setting.rpartition(".")
        # The second names runs to assemble, and so is no setting of a stored model.
        kept = setting == "ensemble.members"
        if change != "removed" or setting in specified or kept:
            home = later.get(section, ConfigDict()) if section else later
            home[key] = value if kept or change == "removed" else other_value(value)
            later.update({section: home} if section else {})
    monkeypatch.setattr("turing_jax.config._DEFAULTS", later.to_dict())
    assert flatten(base_config()).get("train.epochs") in (None, 401)
    expected = arrays_in(FIXTURES / name / "expected.npz")
    scores, opened = under("score/", expected), turing_jax.load(tmp_path)
    assert_same_answers(opened.predict(INPUTS[name]), expected)
    assert_same_answers(SimpleNamespace(**opened.scores(INPUTS[name])), scores)
    assert opened.id == model.id and opened.provenance == model.provenance


def test_a_model_of_the_first_format_ignores_the_defaults_of_later_settings(monkeypatch):
    later = {"exits.grid": 1, "exits.layer_norm": False, "model.before_relu": True}
    defaults = override(base_config(), later | {"data.resize": "bicubic"}).to_dict()
    del defaults["train"]["warmup"]
    monkeypatch.setattr("turing_jax.config._DEFAULTS", defaults)
    assert_same_verdicts(
        turing_jax.load(FIXTURES / "run_v1"), arrays_in(FIXTURES / "run_v1/scores.npz")
    )
    assert "warmup" not in read_run(FIXTURES / "run_v1")[0].train


def test_a_run_resumes_from_its_stored_split_and_reader_whatever_the_code_would_choose(
    tmp_path, monkeypatch
):
    folder, run = patients_folder(tmp_path / "pictures"), tmp_path / "run"
    settings = {"data.name": folder, "data.ood": "", "data.image_size": 16, "train.batch_size": 8}
    config = tiny(settings | {"log.keep_epochs": "1", "data.groups": "subfolders"})
    expected = experiment.run(config, run)
    kept = {name: (run / name).read_bytes() for name in ("split.json", "set_aside.csv")}
    for path in [run / "model", *sorted(run.glob("checkpoints/*/"), key=lambda p: int(p.name))[1:]]:
        shutil.rmtree(path)
    (run / "metrics.json").unlink()
    monkeypatch.setattr("turing_jax.data.splits._TEST_SHARE", 0.5)
    monkeypatch.setattr(Survey, "model_shape", lambda *_: (20, 20, 3))
    assert len(load_dataset(config).test) > 2 * expected["images"]["test"]
    assert experiment.run(config, run)["model"] == expected["model"]
    assert {name: (run / name).read_bytes() for name in kept} == kept
    next(folder.glob("a/p0/*")).unlink()
    with pytest.raises(TuringError, match="training images or labels .* have changed"):
        experiment.run(config, run)


@pytest.mark.parametrize("name", ["run_v1", "sngp_v7"])
def test_a_renamed_setting_gets_the_value_that_was_stored(name, tmp_path, monkeypatch):
    turing_jax.load(FIXTURES / name).save(tmp_path)
    defaults = base_config().to_dict()
    defaults["gp"]["count"] = defaults["gp"].pop("features")
    monkeypatch.setattr("turing_jax.config._DEFAULTS", defaults)
    monkeypatch.delitem(spec._SETTINGS["network"], "gp.features")
    monkeypatch.setitem(spec._SETTINGS["network"], "gp.count", "gp.features")
    then = json.loads((FIXTURES / name / "model/model.json").read_text())["settings"]["gp"]
    for folder in (FIXTURES / name / "model", tmp_path):
        config = spec.description_from(read_record(folder)["inference"]).config
        assert config.gp.count == then["features"] != defaults["gp"]["count"]


def test_a_run_of_the_earlier_recipe_folder_goes_on_with_its_values(tmp_path):
    record = read_run(stored("folder_v7_half", tmp_path))[1]
    then = {"exits.positions": "4,6,8", "exits.grid": 4, "exits.vote": False}
    then |= {"data.image_size": 128, "train.epochs": 10, "train.batch_size": 32}
    begun = override(
        load_config("folder"),
        then | {"train.backbone_rate": 1.0, "train.optimizer": "sgd", "train.learning_rate": 0.1},
    )
    record |= begun.to_dict()
    assert with_its_recipe(load_config("folder"), record, tmp_path) == begun
    longer = override(load_config("folder"), {"train.epochs": 7})
    assert with_its_recipe(longer, record, tmp_path).train.epochs == 7
    record["started_with_format"] = 8
    assert with_its_recipe(load_config("folder"), record, tmp_path) == load_config("folder")
