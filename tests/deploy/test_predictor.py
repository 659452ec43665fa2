import json
import pickle
import resource
import subprocess
import sys

import jax
import numpy as np
import onnxruntime
import pytest
from PIL import Image

import turing_jax
from tests.helpers import TURING, arrays_in, command, digits, error_line, noise, snapshot
from turing_jax import TuringError
from turing_jax.runtime.devices import shard_rows


def test_the_command_agrees_with_the_run_and_needs_no_training_library(tiny_run, tmp_path):
    np.save(tmp_path / "test.npy", digits()[0])
    line = ["-Ximporttime", "-m", TURING, "predict", f"--model={tiny_run}", "--format=jsonl"]
    result = subprocess.run(
        [sys.executable, *line, "--explain", tmp_path / "test.npy"], capture_output=True, text=True
    )
    rows, stored = (
        list(map(json.loads, result.stdout.splitlines())),
        arrays_in(tiny_run / "scores.npz"),
    )
    assert [row["prediction"] for row in rows] == stored["test/prediction"].tolist()
    assert [row["flagged"] for row in rows] == (stored["test/p_value"] <= 0.05).tolist()
    assert all(bool(row["reason"]) == row["flagged"] for row in rows)
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "jax" in imported
    assert not imported & {
        "sklearn",
        "scipy.special._ufuncs",
        "matplotlib",
        "orbax.checkpoint",
        "turing_jax.training",
        "onnx",
    }


def test_the_rate_is_picked_at_prediction_time(tiny_run):
    predictor, pixels = turing_jax.load(tiny_run), digits()[0]
    assert 0.01 < predictor.predict(pixels).flagged.mean() < 0.12
    assert 0.2 < predictor.predict(pixels, false_alarm_rate=0.3).flagged.mean() < 0.42
    with pytest.raises(TuringError, match="rate of 0.001 needs 999 calibration images"):
        predictor.predict(pixels, false_alarm_rate=0.001)


def test_a_model_pickles_after_predicting_and_its_probabilities_are_one_set(tiny_run):
    model = turing_jax.load(tiny_run)
    found = model.predict(digits()[0])
    again = pickle.loads(pickle.dumps(model)).predict(digits()[0])
    np.testing.assert_array_equal(again.uncertainty, found.uncertainty)
    np.testing.assert_allclose(found.probabilities.sum(1), 1, atol=1e-5)
    np.testing.assert_allclose(found.probabilities.max(1), found.confidence, atol=1e-5)
    np.testing.assert_array_equal(found.probabilities.argmax(1), found.class_index)


def test_a_small_request_runs_at_its_own_size(tiny_run, monkeypatch):
    model, sizes = turing_jax.load(tiny_run), []
    monkeypatch.setattr(jax, "local_devices", lambda: jax.devices()[:1])
    monkeypatch.setattr(
        "turing_jax.runtime.devices.shard_rows",
        lambda images, rows, mesh: sizes.append(len(rows)) or shard_rows(images, rows, mesh),
    )
    for count in (1, 5, 40):
        assert len(model.predict(noise(count))) == count
    assert sizes == [1, 8, 32, 32]


def test_saving_leaves_hidden_files_alone(tiny_run, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "m/.git").mkdir(parents=True)
    for name in (".git/HEAD", ".gitattributes"):
        (tmp_path / "m" / name).write_text("mine")
    before = snapshot(tmp_path)
    for _ in range(2):
        turing_jax.load(tiny_run).save("~/m")
    assert snapshot(tmp_path).items() > before.items()
    assert turing_jax.load("~/m").class_names == [*range(7)]


@pytest.mark.parametrize("name", ["thesis.txt", "model.json"])
def test_saving_never_replaces_other_files(name, tiny_run, tmp_path):
    (tmp_path / name).write_text("mine")
    with pytest.raises(TuringError, match="holds something other than a model"):
        turing_jax.load(tiny_run).save(tmp_path)
    assert (tmp_path / name).read_text() == "mine"


def test_whoever_may_read_a_new_file_may_read_a_saved_model(tiny_run, tmp_path):
    turing_jax.load(tiny_run).save(tmp_path / "model")
    (tmp_path / "usual").touch()
    modes = {path.stat().st_mode for path in (tmp_path / "model").iterdir()}
    assert modes == {(tmp_path / "usual").stat().st_mode}


def test_a_full_disk_is_named_and_keeps_the_model_that_was_there(tiny_run, tmp_path):
    model = turing_jax.load(tiny_run)
    model.save(tmp_path)
    before, limits = snapshot(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
    try:
        with pytest.raises(OSError, match="weights.safetensors.*File too large"):
            model.save(tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert snapshot(tmp_path) == before


def test_export_command(tiny_run, tmp_path):
    output = f"--output={tmp_path}/m.onnx"
    assert "no saved model" in error_line(command(TURING, "export", f"--model={tmp_path}", output))
    assert command(TURING, "export", f"--model={tiny_run}", output).returncode == 0
    (found,) = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(
        ["p_value"], {"pixels": digits()[0]}
    )
    np.testing.assert_allclose(found, arrays_in(tiny_run / "scores.npz")["test/p_value"], atol=1e-6)


def test_a_files_bytes_are_read_as_the_file_and_embeddings_are_the_features(tiny_run, tmp_path):
    model, pixels = turing_jax.load(tiny_run), digits()[0][:3]
    first, *rest = (Image.fromarray(each[..., 0]) for each in pixels)
    first.save(path := tmp_path / "a.tif", save_all=True, append_images=rest)
    found = model.predict([path.read_bytes(), b"", bytearray(b"no picture")])
    np.testing.assert_allclose(found.uncertainty[:3], model.predict(pixels).uncertainty, atol=1e-5)
    assert [bool(each) for each in found.error] == [False] * 3 + [True] * 2
    embedded = model.embed(path.read_bytes())
    np.testing.assert_allclose(embedded, model.outputs(pixels)["features"], atol=1e-5)
    assert embedded.shape == (3, 32)
