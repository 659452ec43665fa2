import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
import scipy.stats
from sklearn.metrics import brier_score_loss, log_loss

from turing_jax import TuringError, metrics
from turing_jax.posthoc import scores


def test_the_two_fpr95s_differ():
    figures = metrics.detection(np.arange(1, 101), np.repeat([50.5, 200], [10, 90]))
    assert figures["ood_accepted_at_95_id_kept"] == pytest.approx(0.10)
    assert figures["id_flagged_at_95_ood_caught"] == pytest.approx(0.50)


def test_all_tied():
    figures = metrics.detection(np.ones(90), np.ones(10))
    assert figures["auroc"] == 0.5
    assert figures["average_precision_ood"] == pytest.approx(0.1)
    assert figures["average_precision_id"] == pytest.approx(0.9)


@pytest.mark.parametrize("scale", [1, 1e6])
def test_large_scores_do_not_saturate(scale):
    assert metrics.detection(scale * np.array([98, 99]), scale * np.array([100, 101]))["auroc"] == 1


@pytest.mark.parametrize("seed", range(5))
def test_auroc_is_the_share_of_pairs_in_order(seed):
    inside, outside = np.random.default_rng(seed).integers(0, 8, (2, 40))
    pairs = (outside[:, None] > inside) + 0.5 * (outside[:, None] == inside)
    assert metrics.detection(inside, outside)["auroc"] == pytest.approx(pairs.mean())


@pytest.mark.parametrize(
    ("inside", "outside", "words"),
    [
        ([], [1], "energy in-distribution scores are empty"),
        ([1], [], "energy OOD scores are empty"),
        ([1], [np.nan], "energy OOD scores hold NaN"),
    ],
)
def test_bad_scores_are_named(inside, outside, words):
    with pytest.raises(TuringError, match=words):
        metrics.detection(inside, outside, "energy")


def test_nll_and_brier_match_scikit_learn():
    rng = np.random.default_rng(0)
    logits, labels = rng.normal(size=(200, 4)), rng.integers(0, 4, 200)
    figures, probabilities = (
        metrics.summed_up(metrics.losses(logits, labels)),
        scipy.special.softmax(logits, 1),
    )
    assert figures["nll"] == pytest.approx(log_loss(labels, probabilities))
    assert figures["brier"] == pytest.approx(brier_score_loss(labels, probabilities))


def test_ece_by_hand():
    logits = np.log([[0.9, 0.1]] * 4 + [[0.55, 0.45]])
    figures = metrics.summed_up(metrics.losses(logits, np.array([0, 0, 0, 1, 0])))
    assert figures["ece"] == pytest.approx(0.8 * (0.9 - 0.75) + 0.2 * (1 - 0.55))
    assert figures["accuracy"] == 0.8


def test_risk_against_coverage_by_hand():
    wrong = np.array([False, True, False, True])
    coverage, risk = metrics.risk_coverage(np.array([1, 2, 2, 3]), wrong)
    np.testing.assert_allclose(coverage, [0.25, 0.5, 0.75, 1])
    np.testing.assert_allclose(risk, [0, 0.25, 1 / 3, 0.5])
    assert metrics.error_detection(np.arange(4), np.zeros(4, bool)) == {"aurc": 0}


@pytest.mark.parametrize(
    "score", [scores.msp, scores.entropy, scores.dempster_shafer, scores.energy]
)
def test_confident_logits_stay_finite_and_ranked(score):
    values = np.asarray(score(jnp.array([[top, 0.0, 0.0] for top in (20, 30, 200, 300)])))
    assert np.isfinite(values).all()
    assert values[0] > values[1] > values[2] >= values[3]


def test_scores_match_float64():
    logits = np.random.default_rng(0).normal(0, 3, (3, 50, 5))
    logits[0, 0] = 1
    p, narrow = scipy.special.softmax(logits, -1), jnp.float32(logits)
    entropy = scipy.stats.entropy(p, axis=-1)
    for score, expected in {
        scores.msp: 1 - p.max(-1),
        scores.entropy: entropy,
        scores.energy: -scipy.special.logsumexp(logits, -1),
        scores.dempster_shafer: 5 / (5 + np.exp(logits).sum(-1)),
        scores.disagreement: scipy.stats.entropy(p.mean(0), axis=-1) - entropy.mean(0),
    }.items():
        np.testing.assert_allclose(score(narrow), expected, rtol=1e-4, atol=1e-6)
