"""A model's raw outputs, and stopping at a confident exit."""

import json

import jax
import numpy as np
import pytest
from scipy.special import logsumexp, softmax

import turing_jax
from tests.helpers import (
    TURING,
    arrays_in,
    blobs,
    command,
    digits,
    noise,
    rows_in,
    save_digits,
    tiny,
)
from turing_jax import TuringError
from turing_jax.data.dataset import load_dataset
from turing_jax.data.readers import Pictures
from turing_jax.data.samples import Images
from turing_jax.heads.forward import BatchedForward
from turing_jax.heads.network import EARLY_OUTPUTS, Network
from turing_jax.heads.scorer import Description
from turing_jax.runtime.devices import local_mesh


@pytest.fixture(scope="module")
def model(tiny_run):
    return turing_jax.load(tiny_run)


def by_hand(exit_logits, threshold):
    """For each image: the head at which it stops, the one that answers, and its class."""
    for heads in softmax(np.float64(exit_logits), -1):
        confident = [n for n, head in enumerate(heads) if head.max() >= threshold]
        answering = confident[0] if confident else heads.max(1).argmax()
        yield (confident or [len(heads) - 1])[0], answering, heads[answering].argmax()


def test_the_scores_follow_from_the_raw_outputs(model):
    raw, scores = model.outputs(digits()[0]), model.scores(digits()[0])
    assert {name: each.shape[1:] for name, each in raw.items()} == {
        "logits": (7,),
        "features": (32,),
        "exit_logits": (3, 7),
        "exit_variances": (3,),
    }
    np.testing.assert_array_equal(raw["logits"], raw["exit_logits"][:, -1])
    uncertainties = 7 / (7 + np.exp(logsumexp(np.float64(raw["exit_logits"]), -1)))
    weights = model.scorer.head.facts()["heads"]["weight"]
    np.testing.assert_allclose(uncertainties[:, :2] @ weights, scores["turing"], atol=1e-5)


def test_the_variances_are_the_posteriors(model):
    def phi(pixels):
        return np.float64(jax.jit(lambda x: model.scorer(x)["phi"][0])(pixels))

    seen, new = phi(load_dataset(tiny()).train.images[:]), phi(digits()[0])
    expected = (new @ np.linalg.inv(np.eye(64) + seen.T @ seen) * new).sum(1)
    np.testing.assert_allclose(model.outputs(digits()[0])["exit_variances"][:, 0], expected, 1e-3)


def test_solved_exits_have_raw_outputs_and_cannot_stop_early():
    (x, labels), (new, _) = blobs(120, 0), blobs(20, 1, classes=(0, 5))
    solved = turing_jax.fit_features([x[:, :40], x], labels)
    raw, scores = solved.outputs([new[:, :40], new]), solved.scores([new[:, :40], new])
    np.testing.assert_allclose(
        np.log(-np.log1p(-raw["exit_variances"][:, 0])), scores["exit1"], 1e-3
    )
    np.testing.assert_allclose(-logsumexp(raw["logits"], -1), scores["energy"], 1e-4)
    with pytest.raises(TuringError, match="cannot stop early"):
        solved.predict_early([new[:, :40], new], 0.9)


def test_evaluate_saves_each_images_scores_under_its_name(model, tmp_path):
    folder = save_digits(tmp_path / "new", {0: "0", 1: "1"}, "test", each=5)
    save_digits(tmp_path / "new/0", {0: "seen"}, each=2)
    model.evaluate(folder, ood={"noise": noise(3)}, output=tmp_path / "out")
    saved = arrays_in(tmp_path / "out/scores.npz")
    assert len(saved["test/name"]) == 10 and saved["noise/name"].shape == saved["noise/knn"].shape
    expected = model.scores([folder / name for name in saved["test/name"]])
    for name, values in expected.items():
        np.testing.assert_allclose(saved[f"test/{name}"], values, rtol=1e-3, atol=1e-4)


def test_early_exit_and_its_curve_stop_at_the_first_confident_head(model, tiny_run):
    (pixels, labels), curve = digits(), json.loads((tiny_run / "metrics.json").read_text())
    stop, head, prediction = np.array([*by_hand(model.outputs(pixels)["exit_logits"], 0.8)]).T
    assert set(stop) == {0, 1, 2} and (stop != head).any()
    found = model.predict_early(pixels, 0.8)
    assert found.exit.tolist() == np.array(["exit1", "exit2", "last"])[head].tolist()
    np.testing.assert_array_equal(found.class_index, prediction)
    # Multiply-adds: a GP has its projection, frequencies, covariance and output layer.
    stages, gp = np.cumsum([64 * 32, 32 * 32, 32 * 32]), 16 * 64 + 64 * 64 + 64 * 7
    heads = np.cumsum([32 * 16 + 16 * 16 + gp] * 2 + [32 * 16 + gp])
    expected = {
        "accuracy": (prediction == labels).mean(),
        "work": (stages + heads)[stop].mean() / 4096,
    }
    assert pytest.approx({"threshold": 0.8, **expected}) in curve["early_exit"]
    with pytest.raises(TuringError, match="threshold above 0 and up to 1, not 90"):
        model.predict_early(pixels, 90)


def test_a_resnet_in_steps_is_the_whole_one():
    settings = {"model.backbone": "resnet14", "model.width": 4, "model.before_relu": True}
    config = tiny(settings | {"exits.positions": "0,3,6", "exits.grid": 1})
    description = Description(config, [*range(5)], Pictures((8, 8, 3)), (0.5,), (0.1,))
    network, images = Network(description.build_method(), description), Images(noise(12, (8, 8, 3)))
    logits = BatchedForward(network, ["exit_logits"], 12, local_mesh(1))(images)["exit_logits"]
    found = BatchedForward(network.leaving_early(1.0), EARLY_OUTPUTS, 1, local_mesh(1))(images)
    np.testing.assert_allclose(found["confidence"], softmax(logits, -1).max((1, 2)), atol=1e-5)
    stem, first, later = 9 * 3 * 4 * 64, 2 * 9 * 4 * 4 * 64, (9 * 4 * 8 + 9 * 8 * 8 + 4 * 8) * 16
    assert network.method.backbone.work()[:4] == [stem, first, first, later]


@pytest.mark.slow
def test_the_command_gives_no_verdict_with_early_exit(tiny_run, tmp_path):
    folder = save_digits(tmp_path / "new", {1: "1"}, "test", each=4)
    (folder / "1/cut.png").write_bytes(b"half")
    line = TURING, "predict", f"--model={tiny_run}", "--early-exit=0.5", folder
    result = command(*line, f"--output={tmp_path}/out.csv")
    assert result.returncode == 1 and "no image was checked" in result.stderr
    *rows, cut = rows_in(tmp_path / "out.csv")
    assert list(cut)[6:] == ["error", "exit", "exit_confidence"] and cut["error"]
    assert {(row["flagged"], row["p_value"], row["confidence"]) for row in rows} == {("", "", "")}
    assert all(row["exit"] and row["prediction"] for row in rows) and not cut["prediction"]
    assert "gives no verdict" in command(*line, "--error-rate=0.1").stderr
