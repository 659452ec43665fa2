"""The contract that every kind of model, and every method, keeps."""

import json
import shutil
from dataclasses import replace
from types import SimpleNamespace

import cv2
import jax
import numpy as np
import onnxruntime
import pytest
from sklearn.metrics import roc_auc_score

import turing_jax
from tests.helpers import arrays_in, digits, noise, tiny
from turing_jax import TuringError, experiment
from turing_jax.config import load_config, override
from turing_jax.data.datasets.builtin import SOURCES
from turing_jax.methods import METHODS
from turing_jax.models.state import get_arrays
from turing_jax.posthoc.detectors import DETECTORS

# These assume wide ReLU features under a linear head, and get such a network in `wide`.
RESHAPING = {"react", "ash", "scale"}
RESNET = {
    "model.backbone": "resnet14",
    "model.width": 8,
    "exits.positions": "2,4",
    "sngp.projection": 32,
    "sngp.features": 128,
    "duq.centroid_size": 16,
    "duq.momentum": 0.9,
    "duq.penalty": 0.05,
    "ensemble.size": 2,
    "train.epochs": 4,
    "posthoc.detectors": sorted(DETECTORS.keys() - RESHAPING),
}
WIDE = {"method": "dnn", "model.width": 256, "train.learning_rate": 0.01}
WIDE |= {"posthoc.detectors": "all", "data.split_seed": 0}
# As shares of a score's spread. Another batch size or number of devices moved a score by at most
# 2.1e-5 in a network, and 1.4e-3 in solved exits, whose large weights cancel. One grey level in one
# pixel moved some score by at least 6.9e-3 and 1.7e-2.
TOLERANCES = {"photos": 4e-3, "features": 4e-3}
OF_NETWORKS = 1e-4


def as_features(pixels):
    return np.float32(pixels.reshape(len(pixels), -1))


def config_of(kind, folder, small_vit):
    if kind in METHODS:
        return tiny(RESNET | {"method": kind})
    if kind == "members":
        for seed in (0, 1):
            experiment.run(tiny(WIDE | {"seed": seed, "posthoc.detectors": ""}), folder / str(seed))
        return tiny(WIDE | {"method": "ensemble", "ensemble.members": [folder / "0", folder / "1"]})
    if kind == "wide":
        return tiny(WIDE)
    solved = override(load_config("photos"), {"posthoc.detectors": "all"})
    if kind == "photos":
        return override(solved, small_vit | {"data.name": "digits", "data.ood": "digits_unseen"})
    np.savez(
        folder / "own.npz", features=as_features(digits("train")[0]), labels=digits("train")[1]
    )
    return override(solved, {"data.name": folder / "own.npz"})


@pytest.fixture(scope="module", params=[*METHODS, "wide", "members", "photos", "features"])
def run(request, tmp_path_factory, small_vit):
    kind, folder = request.param, tmp_path_factory.mktemp("private")
    with pytest.MonkeyPatch.context() as patch:
        two = jax.devices()[:2]
        patch.setattr(jax, "devices", lambda: two)
        config = config_of(kind, folder, small_vit)
        figures = experiment.run(config, folder / "run")
    moved = shutil.copytree(folder / "run/model", tmp_path_factory.mktemp("moved") / "model")
    model, given = (
        turing_jax.load(moved, batch_size=8),
        as_features if kind == "features" else np.asarray,
    )
    strays = given(SOURCES["digits_unseen"].read("test").images[:])
    return SimpleNamespace(
        kind=kind,
        folder=folder,
        moved=moved,
        metrics=figures,
        model=model,
        given=given,
        x=given(digits()[0]),
        strays=strays,
        scores=model.scores(given(digits()[0])),
        evaluated=model.evaluate(given(digits()[0]), digits()[1], ood={"digits_unseen": strays}),
    )


def assert_same_scores(run, found, expected):
    for name, values in found.items():
        limit = TOLERANCES.get(run.kind, OF_NETWORKS) * run.scores[name].std()
        np.testing.assert_allclose(values, expected[name][: len(values)], 0, limit, err_msg=name)


def test_it_learns(run):
    assert run.metrics["accuracy"] > 0.9
    assert (
        (run.model.predict(run.x).prediction == digits()[1]).mean()
        == run.evaluated["accuracy"]
        > 0.9
    )


def test_every_score_is_higher_on_unseen_digits(run):
    reported, of_strays = run.evaluated["ood"]["digits_unseen"], run.model.scores(run.strays)
    own = {run.kind} & METHODS.keys() - {"dnn"}
    assert reported.keys() >= {"msp", "entropy", "energy", "mahalanobis", "knn", "fused", *own}
    for name, figures in reported.items():
        inside, outside = run.scores[name], of_strays[name]
        auroc = roc_auc_score([0] * len(inside) + [1] * len(outside), np.r_[inside, outside])
        assert figures["auroc"] == pytest.approx(auroc, abs=1e-4)
        assert auroc > 0.6, name
    linear = {"vim", "fdbd"} if run.kind in ("duq", "photos", "features") else set()
    reshaping = set() if run.kind in ("wide", "members") else RESHAPING
    of_exits = set() if "turing" in reported else {"exit_distance"}
    assert DETECTORS.keys() - reported.keys() == linear | reshaping | of_exits


def test_scores_and_id_survive_saving_and_loading(run, tmp_path):
    run.model.save(tmp_path)
    again = turing_jax.load(tmp_path, batch_size=8)
    assert again.id == run.model.id == run.metrics["model"] == replace(again, saved_id="").id
    jax.tree.map(
        np.testing.assert_array_equal, get_arrays(again.scorer), get_arrays(run.model.scorer)
    )
    stored = arrays_in(run.folder / "run/scores.npz")
    if not run.metrics["left_out"]:
        assert_same_scores(run, run.scores, {name: stored[f"test/{name}"] for name in run.scores})


def test_a_score_ignores_the_rest_of_the_batch(run, monkeypatch):
    before = jax.tree.map(np.array, get_arrays(run.model.scorer))
    among_noise = run.model.scores(np.concatenate([run.given(noise(5)), run.x[:1]]))
    assert {name: values[-1] for name, values in among_noise.items()} == {
        name: values[0] for name, values in run.scores.items()
    }
    monkeypatch.setattr(jax, "local_devices", lambda: jax.devices()[:1])  # as a server runs one
    assert_same_scores(run, turing_jax.load(run.moved).scores(run.x[:1]), run.scores)
    jax.tree.map(np.testing.assert_array_equal, get_arrays(run.model.scorer), before)


def test_one_grey_level_in_one_pixel_is_past_the_tolerance(run):
    nudged = digits()[0][:8].copy()
    nudged[:, 4, 4] ^= 1
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        assert_same_scores(run, run.model.scores(run.given(nudged)), run.scores)


def test_onnxruntime_and_opencv_give_the_same_verdicts(run, tmp_path):
    run.model.export(tmp_path / "model.onnx", false_alarm_rate=0.1)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    reader, names = run.model.description.reader, [each.name for each in session.get_outputs()]
    assert json.loads(session.get_modelmeta().custom_metadata_map["class_names"]) == [*range(7)]
    for images in (run.x[:1], np.concatenate([run.x[:5], run.given(noise(2))])):
        ours, fed = run.model.predict(images, false_alarm_rate=0.1), reader.read(images).images[:]
        theirs = dict(zip(names, session.run(None, {reader.input_name: fed}), strict=True))
        for name in ("prediction", "flagged", "p_value"):
            np.testing.assert_array_almost_equal_nulp(
                np.float32(theirs[name]), np.float32(getattr(ours, name))
            )
        found = {"fused": theirs["uncertainty"][:5], "msp": theirs["confidence"][:5]}
        assert_same_scores(run, found, {"fused": ours.uncertainty, "msp": ours.confidence})
    assert ours.flagged[-2:].all()
    network = cv2.dnn.readNetFromONNX(str(tmp_path / "model.onnx"))
    network.setInput(fed)
    opencv = dict(zip(names, (each.ravel() for each in network.forward(names)), strict=True))
    assert (opencv["prediction"] == ours.prediction).all()
    assert (opencv["flagged"] == ours.flagged).all()
    assert_same_scores(run, {"fused": opencv["uncertainty"][:5]}, {"fused": ours.uncertainty})


def test_what_it_has_seen_is_in_no_figure(run):
    pixels, labels = digits("train")
    for call in (run.model.evaluate, run.model.calibrate):
        with pytest.raises(TuringError, match=f"all {len(pixels)} images have already fitted"):
            call(run.given(pixels), labels)
    with pytest.warns(UserWarning, match="have fitted or calibrated the model"):
        mixed = run.model.evaluate(
            np.concatenate([run.given(pixels[:90]), run.x]),
            np.r_[labels[:90], digits()[1]],
            ood={"digits_unseen": np.concatenate([run.strays, run.given(pixels[:7])])},
        )
    assert mixed.pop("set_aside") == {"test": {"seen": 90}, "digits_unseen": {"seen": 7}}
    assert mixed.items() <= run.evaluated.items()


def test_calibrating_counts_a_group_once_and_makes_its_images_seen(run):
    x, labels = run.x[:120], digits()[1][:120]
    site = run.model.calibrate(x.repeat(2, 0), labels.repeat(2), groups=np.arange(240) // 6)
    assert site.scorer.verdict.calibration_size == 40 and site.id != run.model.id
    with pytest.raises(TuringError, match="have already fitted or calibrated"):
        site.evaluate(x, labels)
    with pytest.raises(TuringError, match="no longer tell its classes apart.*train on"):
        run.model.calibrate(run.given(noise(40)))


def test_an_ordinary_site_without_labels_loses_no_image(run):
    assert len(run.model.calibrate(run.x).set_aside) <= 3


def test_its_folder_names_no_path(run):
    for path in run.moved.iterdir():
        assert str(run.folder.parent).encode() not in path.read_bytes()
