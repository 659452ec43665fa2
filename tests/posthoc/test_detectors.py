"""Each detector against its paper's formula, in float64."""

import pickle

import jax
import numpy as np
import pytest
from scipy.special import logsumexp, softmax
from scipy.stats import entropy
from sklearn.preprocessing import normalize

from tests.helpers import digits, documented, tiny
from turing_jax import TuringError, experiment, fit_detector, load
from turing_jax.data.dataset import load_dataset
from turing_jax.posthoc.detectors import DETECTORS
from turing_jax.posthoc.detectors.base import Setup

RNG, CLASSES, DIMS = np.random.default_rng(0), 4, 20
LABELS = np.arange(600) % CLASSES
CENTRES = RNG.normal(size=(CLASSES, DIMS))
TRAIN = np.logaddexp(0, CENTRES[LABELS] + 2 * RNG.normal(size=(600, DIMS)))
X = np.logaddexp(0, 2 * RNG.normal(size=(30, DIMS)))
W, B = CENTRES.T / 2, RNG.normal(size=CLASSES)


def head(x):
    return x @ W + B


def energy(x):
    return -logsumexp(head(x), axis=1)


def mahalanobis(train, labels, x):
    means = np.stack([train[labels == c].mean(0) for c in np.unique(labels)])
    precision = np.linalg.inv(np.cov((train - means[labels]).T, bias=True))
    return np.min([np.einsum("ij,jk,ik->i", x - m, precision, x - m) for m in means], axis=0)


def kl_matching():
    p = softmax(head(TRAIN), axis=1)
    templates = [p[p.argmax(1) == c].mean(0) for c in range(CLASSES)]
    return [min(entropy(row, t) for t in templates) for row in softmax(head(X), axis=1)]


def vim():
    origin = -np.linalg.pinv(W.T) @ B
    rest = np.linalg.svd(TRAIN - origin)[2][DIMS // 2 :].T
    alpha = head(TRAIN).max(1).sum() / np.linalg.norm((TRAIN - origin) @ rest, axis=1).sum()
    return alpha * np.linalg.norm((X - origin) @ rest, axis=1) + energy(X)


def shaped(kept, prune):
    largest = np.sort(X, axis=1)[:, -kept:]
    x = X * (largest[:, :1] <= X) if prune else X
    return energy(x * np.exp(X.sum(1) / largest.sum(1))[:, None])


def she():
    right = head(TRAIN).argmax(1) == LABELS
    patterns = np.stack([TRAIN[right & (c == LABELS)].mean(0) for c in range(CLASSES)])
    return -(X * patterns[head(X).argmax(1)]).sum(1)


def fdbd():
    def one(x):
        g = head(x)
        c = g.argmax()
        gaps = [(g[c] - g[k]) / np.linalg.norm(W[:, c] - W[:, k]) for k in range(CLASSES) if k != c]
        return -np.mean(gaps) / np.linalg.norm(x - TRAIN.mean(0))

    return [one(x) for x in X]


def nnguide():
    guided = normalize(X) @ normalize(TRAIN).T * -energy(TRAIN)
    return np.sort(guided, axis=1)[:, -10:].mean(1) * energy(X)


P = softmax(head(X), axis=1)
FORMULAS = {
    "max_logit": lambda: -head(X).max(1),
    "gen": lambda: ((P * (1 - P)) ** 0.1).sum(1),
    "kl_matching": kl_matching,
    "mahalanobis": lambda: mahalanobis(TRAIN, LABELS, X),
    "relative_mahalanobis": lambda: (
        mahalanobis(TRAIN, LABELS, X) - mahalanobis(TRAIN, 0 * LABELS, X)
    ),
    "unit_mahalanobis": lambda: mahalanobis(normalize(TRAIN), LABELS, normalize(X)),
    "knn": lambda: np.sqrt(np.sort(2 - 2 * normalize(X) @ normalize(TRAIN).T, axis=1)[:, 9]),
    "vim": vim,
    "react": lambda: energy(X.clip(max=np.percentile(TRAIN, 90))),
    "ash": lambda: shaped(2, prune=True),
    "scale": lambda: shaped(3, prune=False),
    "she": she,
    "nnguide": nnguide,
    "fdbd": fdbd,
}


def batch_of(x):
    layer = {"inputs": x, "weights": W, "bias": B}
    return jax.tree.map(np.float32, {"features": x, "logits": head(x), "last_layer": layer})


@pytest.mark.parametrize("name", FORMULAS)
def test_a_detector_fitted_in_batches_gives_its_formula(name):
    detector = DETECTORS[name](Setup(CLASSES, neighbours=10))
    for rows in np.array_split(np.arange(600), 7):
        detector.add(batch_of(TRAIN[rows]) | {"labels": LABELS[rows], "sampled": rows >= 0})
    state = jax.tree.map(np.float32, detector.fitted())
    score = jax.jit(
        lambda state, batch: detector.score(state, batch | {"head": lambda x: x @ W + B[None]})
    )
    np.testing.assert_allclose(score(state, batch_of(X)), FORMULAS[name](), rtol=2e-3, atol=1e-3)


ARRAYS = {"features": TRAIN, "logits": head(TRAIN), "labels": LABELS}
PLAIN = {"energy": lambda: energy(X), "msp": lambda: 1 - P.max(1), "entropy": lambda: entropy(P.T)}


@pytest.mark.parametrize("name", FORMULAS | PLAIN)
def test_a_detector_on_a_users_arrays_gives_its_formula_also_once_pickled(name):
    detector = fit_detector(name, **ARRAYS, weights=W, bias=B)
    found = detector.score(features=X, logits=head(X))
    np.testing.assert_allclose(found, (FORMULAS | PLAIN)[name](), rtol=2e-3, atol=1e-3)
    assert "_compiled" not in vars(pickle.loads(pickle.dumps(detector)))


def test_batches_that_are_read_once_draw_the_same_bank(capsys):
    batches = ({k: v[at : at + 70] for k, v in ARRAYS.items()} for at in range(0, 600, 70))
    whole, cut = (
        fit_detector("knn", **ARRAYS, bank_size=50),
        fit_detector("knn", batches, bank_size=50),
    )
    np.testing.assert_array_equal(cut.state["bank"], whole.state["bank"])
    assert "keeps 50 of the 600 rows" in capsys.readouterr().err
    assert cut.score(features=X[:0]).shape == (0,)


@pytest.mark.parametrize(
    ("name", "given", "words"),
    [
        ("mahalanobis", {"features": TRAIN}, "mahalanobis needs labels"),
        ("she", {"features": TRAIN, "labels": LABELS}, "she needs logits"),
        ("vim", ARRAYS | {"weights": W}, "vim needs bias"),
        ("ash", ARRAYS, "ash needs weights and bias"),
        ("knn", {"logits": head(TRAIN)}, "knn needs features"),
        ("knn", {}, "needs the features or logits of some training images"),
        ("vim", ARRAYS | {"weights": W.T, "bias": B}, "with D = 20; PyTorch's need a .T"),
        ("she", ARRAYS | {"logits": head(X)}, "with N = 600"),
        ("she", ARRAYS | {"labels": LABELS + 1}, "from 0 to 3"),
        ("knn", {"features": np.r_[X, X[:1] * np.nan]}, "NaN or infinity, first in row 30"),
        ("knn", {"feature": X}, "takes no feature"),
        ("vin", ARRAYS, "did you mean vim"),
    ],
)
def test_what_is_missing_or_wrong_is_named(name, given, words):
    with pytest.raises(TuringError, match=words):
        fit_detector(name, **given)


def test_what_scoring_lacks_is_named():
    with pytest.raises(TuringError, match="gen needs logits"):
        fit_detector("gen").score(features=X)
    with pytest.raises(TuringError, match="with D = 20"):
        fit_detector("knn", features=TRAIN).score(features=X[:, :5])


def test_the_manuals_example_runs():
    code = documented("your-classifier.md")[0]
    assert len(code.splitlines()) <= 15
    exec(code, names := {})
    assert names["auroc"] > 0.8


@pytest.mark.slow
def test_arrays_give_the_scores_that_a_run_gives(tmp_path):
    config = tiny({"method": "dnn", "posthoc.detectors": "all", "posthoc.bank_size": 300})
    experiment.run(config, tmp_path)
    model, train = load(tmp_path), load_dataset(config).train
    fitted, new = (
        {key: model.outputs(images)[key] for key in ("features", "logits")}
        for images in (train.images[:], digits()[0])
    )
    layer, expected = model.scorer.head.last_layer(), model.scores(digits()[0])
    for name in DETECTORS.keys() - {"exit_distance"}:  # a classifier's arrays have no exits
        detector = fit_detector(name, **fitted, **layer, labels=train.labels, bank_size=300)
        np.testing.assert_allclose(detector.score(**new), expected[name], rtol=2e-3, atol=2e-3)


def test_exit_distance_gives_its_formula():
    rng, sizes = np.random.default_rng(0), (5, 9)
    train, new = (
        {
            "exit_features": [rng.random((count, size), np.float32) for size in sizes],
            "exit_logits": rng.standard_normal((count, 3, 4), np.float32),
        }
        for count in (60, 20)
    )
    detector = DETECTORS["exit_distance"](Setup(4, 10))
    detector.add(train | {"sampled": np.ones(60, bool)})
    found = detector.score(jax.tree.map(np.float32, detector.fitted()), new)

    def log_variance(x, known):
        x, known = (each / np.linalg.norm(each, axis=-1, keepdims=True) for each in (x, known))
        return np.log(x @ np.linalg.solve(known.T @ known + 1e-3 * np.eye(len(x)), x))

    def standardised(own, others):
        return (own - own.mean(0)) / own.std(0), (others - own.mean(0)) / own.std(0)

    pairs = list(zip(train["exit_features"], new["exit_features"], strict=True))
    own = [[log_variance(x[at], np.delete(x, at, 0)) for at in range(60)] for x, _ in pairs]
    others = [[log_variance(row, x) for row in y] for x, y in pairs]
    variances = (each.mean(1) for each in standardised(np.transpose(own), np.transpose(others)))
    energies = (-np.log(np.exp(each["exit_logits"][:, 1]).sum(1)) for each in (train, new))
    np.testing.assert_allclose(
        found, standardised(*variances)[1] + standardised(*energies)[1], atol=1e-3
    )
