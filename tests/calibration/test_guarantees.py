import numpy as np
import pytest
from scipy.stats import binom

from turing_jax import TuringError
from turing_jax.calibration import conformal
from turing_jax.calibration.conformal import group_quantiles
from turing_jax.calibration.drift import Usual
from turing_jax.calibration.verdict import CalibrationSet, Constants, HeadOutputs, Verdict


def test_the_images_needed_are_the_binomial_bounds():
    assert conformal.images_needed(0, 0.02) == np.ceil(np.log(0.1) / np.log(0.98)) == 114
    needed = conformal.images_needed(7, 0.05)
    assert binom.cdf(7, needed, 0.05) <= 0.1 < binom.cdf(7, needed - 1, 0.05)


def test_the_accepted_error_exceeds_its_rate_in_at_most_a_tenth_of_calibrations():
    """An image of doubt d is wrong with probability d / 5, so below t the error is t / 10."""
    rng, bounds = np.random.default_rng(0), []
    for _ in range(400):
        doubt = rng.random(1000)
        bounds.append(conformal.acceptance(doubt, rng.random(1000) < doubt / 5, 0.05).risk_below)
    assert 0.01 < np.mean(np.array(bounds) > 0.5) <= 0.1
    assert np.median(bounds) > 0.3


def test_a_rate_that_cannot_be_held_says_how_many_images_would():
    doubt = np.arange(100.0)
    assert "needs at least 114" in conformal.acceptance(doubt, doubt < 0, 0.02).shortfall
    unlucky = conformal.acceptance(doubt, doubt == 3, 0.05)
    assert unlucky.risk_below == -np.inf and "images like these 100 would do" in unlucky.shortfall
    assert conformal.acceptance(doubt, doubt < 0, 0.05).risk_below == np.inf


def test_candidates_cover_as_often_as_asked():
    draws = np.random.default_rng(0).random((4000, 19))
    covered = [1 - conformal.least_probability(truth, 0.9) for truth in draws]
    assert np.mean(covered) == pytest.approx(0.9, abs=0.003)
    with pytest.raises(TuringError, match="needs at least 99 labelled"):
        conformal.least_probability(draws[0], 0.99)


def test_one_small_set_gives_both_the_scales_and_an_honest_rate():
    evidence = np.random.default_rng(0).uniform(size=(30, 2)).astype(np.float32)
    verdict, rows = Verdict(("early", "heads"), (2.5,), Constants()), np.arange(30)
    outputs = HeadOutputs(evidence, np.zeros((30, 2)), 0 * rows)
    verdict.fit(CalibrationSet(outputs, np.full(30, -1), rows, rows))
    others = [np.delete(np.float64(evidence), row, 0) for row in range(30)]
    z = np.array([(own - o.mean(0)) / o.std(0) for own, o in zip(evidence, others, strict=True)])
    expected = np.sort(z[:, 1] + np.logaddexp(0, 3 * (z[:, 0] - 2.5)))
    np.testing.assert_allclose(verdict.state["calibration"], expected, atol=1e-4)


@pytest.mark.parametrize(("shift", "least", "most"), [(0.0, 0, 0.02), (1.5, 0.98, 1)])
def test_drift_is_reported_of_shifted_batches_and_not_of_ordinary_ones(shift, least, most):
    rng = np.random.default_rng(0)
    batches = rng.normal([shift, 0, 0], size=(300, 40, 3))
    usual = Usual(("a", "b", "c"), 300, 0.05, 0.05, 0)
    found = [usual.drifted(b.mean(0), rng.binomial(40, 0.05) / 40, 40) for b in batches]
    assert least <= np.mean([source is not None for source in found]) <= most


def test_a_stricter_error_rate_accepts_a_subset():
    rng, rates = np.random.default_rng(0), np.linspace(0.005, 0.15, 30)
    for count in rng.integers(100, 2000, 60):
        doubt = rng.random(count)
        wrong = rng.random(count) < rng.uniform(0, 0.02) + rng.uniform(0, 0.2) * doubt**2
        bounds = [conformal.acceptance(doubt, wrong, rate).risk_below for rate in rates]
        assert bounds == sorted(bounds)


def test_a_group_stands_in_once_however_large():
    own, sizes = np.array([3.0, 1.0, 2.0]), [50, 1, 7]
    assert group_quantiles(own.repeat(sizes), np.arange(3).repeat(sizes)).tolist() == [1, 2, 3]
    unlike = np.random.default_rng(0).permutation(np.linspace(0, 1, 4000))
    np.testing.assert_allclose(
        group_quantiles(unlike, np.arange(4000) % 4), [0.2, 0.4, 0.6, 0.8], atol=1e-3
    )
