import json
import os
import shutil

import jax
import numpy as np
import pytest
from filelock import FileLock

from tests.helpers import ROOT, arrays_in, digits, noise, snapshot, tiny
from turing_jax import TuringError, experiment
from turing_jax.experiment import training


def test_a_finished_run_is_left_alone(run_copy):
    before = snapshot(run_copy)
    assert experiment.run(tiny(), run_copy) == json.loads((run_copy / "metrics.json").read_text())
    assert snapshot(run_copy) == before
    assert list((run_copy / "tensorboard").glob("events.out.tfevents.*"))


def test_a_new_ood_set_only_evaluates_and_a_copy_of_the_test_set_ties(run_copy, tmp_path):
    np.savez(tmp_path / "twin.npz", test_images=digits()[0])
    before = snapshot(run_copy / "model") | snapshot(run_copy / "checkpoints")
    settings = {"data.ood": str(tmp_path / "twin.npz"), "data.shifts": "gaussian_noise"}
    figures = experiment.run(tiny(settings), run_copy)
    assert snapshot(run_copy / "model") | snapshot(run_copy / "checkpoints") == before
    stored = arrays_in(run_copy / "scores.npz")
    for name, detection in figures["ood"]["twin"].items():
        np.testing.assert_array_equal(stored[f"twin/{name}"], stored[f"test/{name}"])
        assert detection["auroc"] == pytest.approx(0.5)
    parts = [part["knn"]["auroc"] for part in figures["ood_parts"]["generated_shifts"].values()]
    assert len(parts) == 5
    assert figures["ood"]["generated_shifts"]["knn"]["auroc"] == pytest.approx(np.mean(parts))

    np.savez(tmp_path / "twin.npz", test_images=noise(9))
    assert experiment.run(tiny(settings), run_copy)["images"]["twin"] == 9


def test_a_posthoc_setting_refits_without_training(run_copy):
    before = snapshot(run_copy / "checkpoints")
    figures = experiment.run(
        tiny({"posthoc.temperature": True, "exits.combine_last": True}), run_copy
    )
    assert snapshot(run_copy / "checkpoints") == before
    assert figures["temperature_scaled"]["nll"] < figures["last_head"]["nll"]
    assert len(figures["heads"]["weight"]) == 3
    stored = arrays_in(run_copy / "scores.npz")
    confidence, right = stored["test/confidence"], stored["test/prediction"] == stored["test/label"]
    bins = np.ceil(confidence * 15).astype(int)
    gaps = np.bincount(bins, right - np.float64(confidence))
    assert figures["ece"] == pytest.approx(abs(gaps).sum() / len(right), abs=1e-4)
    assert figures["ece"] < 0.05


@pytest.mark.slow
def test_neither_the_test_set_nor_the_holdout_labels_reach_the_weights(tmp_path):
    (pixels, labels), weights = digits("train"), []
    for seed in (0, 1):
        held = np.random.default_rng(seed).permutation(labels[:100])
        np.savez(
            tmp_path / f"{seed}.npz",
            **{"train_images": pixels[100:], "train_labels": labels[100:]},
            **{"val_images": pixels[:100], "val_labels": held},
            **{"test_images": noise(20, seed=seed), "test_labels": held[:20]},
        )
        path = str(tmp_path / f"{seed}.npz")
        experiment.run(tiny({"data.name": path, "data.ood": path}), tmp_path / str(seed))
        weights.append((tmp_path / str(seed) / "model/weights.safetensors").read_bytes())
    assert weights[0] == weights[1]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"train.epochs": 4}, r"train.epochs=3 \(now 4\)"),
        ({"data.name": "spiral", "data.ood": ""}, "data.name='digits'"),
    ],
)
def test_other_training_settings_are_refused(settings, words, run_copy):
    before = snapshot(run_copy)
    with pytest.raises(TuringError, match=words):
        experiment.run(tiny(settings), run_copy)
    assert snapshot(run_copy) == before


def test_a_folder_in_use_or_holding_other_files_is_refused(run_copy):
    with (
        FileLock(run_copy / ".lock"),
        pytest.raises(TuringError, match="in use by another.*delete .*lock"),
    ):
        experiment.run(tiny(), run_copy)
    (run_copy / "config.json").unlink()
    with pytest.raises(TuringError, match="exists without a config.json"):
        experiment.run(tiny(), run_copy)


def test_an_impossible_setting_does_not_claim_the_folder(tmp_path):
    for name, value in {
        "exits.positions": "9",
        "exits.loss_weights": "1",
        "data.cutout": 16,
    }.items():
        with pytest.raises(TuringError, match=name):
            experiment.run(tiny({name: value}), tmp_path)
    assert not snapshot(tmp_path)


@pytest.mark.parametrize("devices", [1, 2])
def test_a_checkpoint_of_eight_devices_scores_the_same_on_fewer(devices, run_copy, monkeypatch):
    expected, fewer = arrays_in(run_copy / "scores.npz"), jax.devices()[:devices]
    shutil.rmtree(run_copy / "model")
    monkeypatch.setattr(jax, "devices", lambda: fewer)
    experiment.run(tiny(), run_copy)
    for name, values in arrays_in(run_copy / "scores.npz").items():
        if name != "test/nearest":
            np.testing.assert_allclose(values, expected[name], rtol=2e-3, atol=1e-3)


def test_evaluating_again_keeps_the_trainings_devices_and_versions(run_copy):
    path = run_copy / "config.json"
    trained = {"devices": "4 x H100", "versions": {"jax": "0.0"}}
    path.write_text(json.dumps(json.loads(path.read_text()) | trained))
    experiment.run(tiny({"data.ood": ""}), run_copy)
    record = json.loads(path.read_text())
    assert record["data"]["ood"] == "" and record.items() >= trained.items()


def test_a_partly_copied_run_is_mended(run_copy):
    whole = arrays_in(run_copy / "scores.npz")
    (run_copy / "tensorboard/notes.txt").write_text("mine")
    for name, size in (("report.html", 0), ("scores.npz", 100)):
        os.truncate(run_copy / name, size)
        experiment.run(tiny(), run_copy)
        assert (run_copy / name).stat().st_size > 1000
    np.testing.assert_array_equal(
        arrays_in(run_copy / "scores.npz")["test/fused"], whole["test/fused"]
    )
    shutil.rmtree(run_copy / "model")
    shutil.copytree(ROOT / "tests/fixtures/run_v2/model", run_copy / "model")
    with pytest.warns(UserWarning, match="another run's"):
        experiment.run(tiny(), run_copy)
    np.testing.assert_array_equal(
        arrays_in(run_copy / "scores.npz")["test/fused"], whole["test/fused"]
    )
    assert (run_copy / "tensorboard/notes.txt").exists()


def test_without_checkpoints_a_posthoc_change_trains_nothing_and_loses_nothing(run_copy, capsys):
    shutil.rmtree(run_copy / "checkpoints")
    before = json.loads((run_copy / "metrics.json").read_text())
    figures = experiment.run(tiny({"posthoc.detectors": "gen,energy"}), run_copy)
    assert "nothing is trained" in capsys.readouterr().err
    assert not (run_copy / "checkpoints").exists()
    found = figures["ood"]["digits_unseen"]
    assert "gen" in found and "knn" not in found
    assert found["fused"] == pytest.approx(before["ood"]["digits_unseen"]["fused"])

    shutil.rmtree(run_copy / "model")
    kept = snapshot(run_copy)
    with pytest.raises(TuringError, match="to train again, move metrics.json"):
        experiment.run(tiny(), run_copy)
    assert snapshot(run_copy) == kept


def test_large_heads_are_kept_on_one_cpu_device_and_learn_the_same(tiny_run, tmp_path, monkeypatch):
    devices, train = [], training.train

    def watched(method, feed, *rest):
        devices.append(feed.mesh.size)
        return train(method, feed, *rest)

    monkeypatch.setattr(training, "train", watched)
    monkeypatch.setattr("turing_jax.heads.network._MOST_HEAD_BYTES_TO_COPY", 0)
    experiment.run(tiny(), tmp_path)
    assert devices == [1]
    alone, spread = (arrays_in(run / "scores.npz") for run in (tmp_path, tiny_run))
    np.testing.assert_allclose(alone["test/confidence"], spread["test/confidence"], atol=0.01)
