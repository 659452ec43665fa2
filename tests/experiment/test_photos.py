"""`photos`, on digits and a narrow ViT with random weights."""

import csv
import json
import shutil

import numpy as np
import onnxruntime
import pytest
from PIL import Image

import turing_jax
from tests.helpers import arrays_in, digits, noise, save_digits
from turing_jax import TuringError, experiment
from turing_jax.config import load_config, override
from turing_jax.heads.forward import BatchedForward

NAMES = {0: "zero", 1: "one", 4: "four"}


def train(folder, workdir, settings):
    return experiment.run(
        override(load_config("photos"), settings | {"data.name": folder}), workdir
    )


@pytest.fixture(scope="module")
def root(tmp_path_factory, small_vit):
    root = tmp_path_factory.mktemp("photos")
    save_digits(root / "data/train", NAMES, each=100)
    save_digits(root / "data/test", NAMES, "test")
    (root / "data/train/zero/7.png").rename(root / "data/train/one/wrong.png")
    train(root / "data", root / "run", small_vit | {"data.ood": "digits_unseen"})
    return root


def test_it_learns_and_flags_and_every_image_calibrates(root):
    figures = json.loads((root / "run/metrics.json").read_text())
    assert figures["accuracy"] > 0.95 and figures["ece"] < 0.1 and not figures["left_out"]
    assert figures["ood"]["digits_unseen"]["fused"]["auroc"] > 0.85
    assert figures["verdict"]["sets"]["test"]["flagged"] < 0.15
    assert figures["verdict"]["calibration_images"] > 290


def test_a_wrong_label_tops_the_doubtful_list(root):
    first = next(csv.DictReader((root / "run/doubtful_labels.csv").read_text().splitlines()))
    assert list(first.values())[:3] == ["train/one/wrong.png", "one", "zero"]
    assert "train/one/wrong.png" in (root / "run/report.html").read_text()


@pytest.mark.slow
def test_predict_and_onnxruntime_agree_with_the_run(root, tmp_path):
    model = turing_jax.load(root / "run")
    found, stored = (
        model.predict(root / "data/test", explain=True),
        arrays_in(root / "run/scores.npz"),
    )
    np.testing.assert_allclose(found.uncertainty, stored["test/fused"], atol=2e-3)
    assert (
        np.mean([f"/{a}/" in b for a, b in zip(found.prediction, found.nearest[:, 0], strict=True)])
        > 0.9
    )
    model.export(tmp_path / "m.onnx", probabilities=True, uint16=True)
    images = np.concatenate([digits()[0][:20], noise(2)])
    ours, session = model.predict(images), onnxruntime.InferenceSession(tmp_path / "m.onnx")
    index, flagged, p = session.run(["prediction", "flagged", "probabilities"], {"pixels": images})
    assert (index.tolist(), flagged.tolist()) == (ours.class_index.tolist(), ours.flagged.tolist())
    np.testing.assert_allclose(p, ours.probabilities, atol=0.02)
    assert flagged[-2:].all()


def test_new_pictures_cost_only_their_own_embedding(root, small_vit, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    folder = shutil.copytree(root / "data/train", tmp_path / "data")
    alone = train(folder, tmp_path / "run", small_vit)
    assert alone["left_out"] and alone["images"]["test"] == 300 and alone["accuracy"] > 0.95
    assert "left-out figures" in (tmp_path / "run/report.html").read_text()

    embedded, batches = {}, BatchedForward.batches
    monkeypatch.setattr(
        BatchedForward,
        "batches",
        lambda self, x, label="": embedded.update({label: len(x)}) or batches(self, x, label),
    )
    for path in list(folder.glob("*/*.png")):
        Image.open(path).save(path.with_suffix(".bmp"))
    save_digits(folder, {6: "six"}, each=10)
    more = train(folder, tmp_path / "run", small_vit)
    assert embedded["embedding training"] == 10 and "six" in more["class_names"]
    assert more["verdict"]["calibration_images"] == alone["verdict"]["calibration_images"] + 10


@pytest.mark.parametrize("layout", ["flat", "mvtec"])
def test_one_class(layout, root, small_vit, tmp_path):
    if layout == "mvtec":
        shutil.copytree(root / "data/train/zero", tmp_path / "data/train/good")
        shutil.copytree(root / "data/test/zero", tmp_path / "data/test/good")
        shutil.copytree(root / "data/test/one", tmp_path / "data/test/bent")
    folder = tmp_path / "data" if layout == "mvtec" else root / "data/train/zero"
    figures = train(folder, tmp_path / "run", small_vit)
    assert figures["class_names"] == ["good" if layout == "mvtec" else "zero"]
    if layout == "mvtec":
        assert figures["verdict"]["sets"]["unseen_classes"]["flagged"] > 0.9
    else:
        assert (
            turing_jax.load(tmp_path / "run").predict(root / "data/test/one").flagged.mean() > 0.9
        )


def test_without_weights_one_line_says_what_to_fetch_before_any_work(root, tmp_path, capsys):
    with pytest.raises(TuringError, match="https://huggingface.co/facebook/dinov2-small, put it"):
        train(root / "data", tmp_path / "run", {})
    assert not (tmp_path / "run").exists() and "Found in" not in capsys.readouterr().err
