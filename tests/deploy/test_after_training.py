"""Evaluating, calibrating and deciding, from a copied model folder alone."""

import json
import shutil

import numpy as np
import pytest
from scipy.ndimage import gaussian_filter
from sklearn import metrics

import turing_jax
from tests.helpers import digits, noise, save_digits
from turing_jax import TuringError
from turing_jax.deploy.recalibration import seems_to_guess


@pytest.fixture(scope="module")
def model(tiny_run, tmp_path_factory):
    return turing_jax.load(shutil.copytree(tiny_run / "model", tmp_path_factory.mktemp("m") / "m"))


def test_evaluating_gives_the_runs_figures_and_scikit_learns(model, tiny_run):
    (pixels, labels), own = digits(), json.loads((tiny_run / "metrics.json").read_text())
    figures, found = model.evaluate(pixels, labels), model.predict(pixels)
    for name in ("accuracy", "nll", "brier", "ece"):
        assert figures[name] == pytest.approx(own[name], abs=1e-5)
    assert figures["classes"] == own["classes"]
    assert figures["confusion"] == metrics.confusion_matrix(labels, found.prediction).tolist()
    assert figures["nll"] == pytest.approx(metrics.log_loss(labels, found.probabilities), abs=1e-4)
    each = metrics.precision_recall_fscore_support(labels, found.prediction)
    for digit, (precision, recall, _, images) in enumerate(zip(*each, strict=True)):
        expected = {"precision": precision, "recall": recall, "images": images, "groups": images}
        flagged = {"flagged": found.flagged[labels == digit].mean()}
        assert figures["classes"][str(digit)] == pytest.approx(expected | flagged)


def test_a_class_that_the_model_lacks_is_named_and_counted_as_unseen(model, run_copy, tmp_path):
    folder = save_digits(tmp_path / "march", {1: "1", 2: "2", 3: "<b>owl"}, "test", each=10)
    with pytest.warns(UserWarning, match=r"lacks these classes.*<b>owl \(10\)"):
        figures = model.evaluate(folder, ood={"noise": noise(4)}, output=tmp_path / "out")
    assert figures["images"] == {"test": 20, "unseen_classes": 10, "noise": 4}
    assert figures["classes"]["0"]["recall"] is None
    assert json.loads((tmp_path / "out/metrics.json").read_text()) == figures
    page = (tmp_path / "out/report.html").read_text()
    assert "&lt;b&gt;owl" in page and "owl/0.png" in page
    with pytest.raises(TuringError, match="holds other results"):
        model.evaluate(folder, output=run_copy)


def said_of(model, pixels):
    summary = model.batch_summary(0.05)
    summary.add(summary.tally(model.predict(pixels)))
    return summary.text()


def test_another_camera_is_reported_and_then_calibrated_for(model):
    pixels = np.random.default_rng(0).permutation(digits()[0])
    soft = gaussian_filter(pixels, (0, 0.6, 0.6, 0))
    assert "Drift" not in said_of(model, pixels) and "Drift" in said_of(model, soft)
    with pytest.warns(UserWarning, match="accuracy has probably fallen"):
        site = model.calibrate(soft[:200])
    assert site.predict(soft[200:]).flagged.mean() < 0.12 and site.predict(noise(9)).flagged.all()
    assert "Drift" not in said_of(site, soft[200:])
    assert model.predict(soft[200:]).flagged.mean() > 0.5
    with pytest.raises(TuringError, match="needs at least 45 labelled.*has 0"):
        site.predict(soft, error_rate=0.05)


@pytest.mark.parametrize(
    ("sureness", "now", "before", "lost"),
    [
        (0.7, 25, 25, True),
        (1.0, 95, 25, True),
        (0.78, 78, 25, True),  # as a DUQ network is on noise
        (0.78, 25, 25, False),
        (1.0, 85, 25, False),
        (0.9, 60, 25, False),
        (0.9, 100, 80, False),
    ],
)
def test_two_near_signs_of_guessing_count_as_one(sureness, now, before, lost):
    def classes(in_the_first):
        return np.r_[np.zeros(in_the_first, int), 1 + np.arange(100 - in_the_first) % 3]

    assert seems_to_guess(sureness, classes(now), classes(before)) == lost


def test_with_labels_calibrating_gives_decisions_and_candidates(model, tmp_path):
    pixels, labels = digits()
    model.calibrate(pixels[::2], labels[::2]).save(tmp_path / "site")
    site, fresh = turing_jax.load(tmp_path / "site"), np.concatenate([pixels[1::2], noise(3)])
    found = site.predict(fresh, error_rate=0.1, coverage=0.8)
    accepted = found.decision == "accept"
    assert accepted.mean() > 0.7 and not (accepted & found.flagged).any()
    assert (found.prediction[:-3] != labels[1::2])[accepted[:-3]].mean() < 0.1
    truth = site.predict(pixels[::2]).probabilities[np.arange(155), labels[::2]]
    large = [digit for digit in range(7) if (labels[::2] == digit).sum() >= 19]
    for digit in large:
        own = np.sort(truth[labels[::2] == digit])[::-1]
        least = own[int(np.ceil((len(own) + 1) * 0.8 - 1e-9)) - 1]
        assert (found.candidates[:, digit] == (found.probabilities[:, digit] >= least)).all()
    assert len(large) > 3
    assert site.predict(fresh).decision is None
    with pytest.warns(UserWarning, match="accuracy has fallen"):
        model.calibrate(pixels, np.r_[labels[:250], labels[:249:-1]])
    with pytest.raises(TuringError, match="no longer tell its classes apart.*train on"):
        model.calibrate(pixels, labels[::-1])
