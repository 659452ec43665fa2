"""Densities, neighbours, temperature, p-values and fusion, against NumPy and scikit-learn."""

import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import softmax
from sklearn.covariance import EmpiricalCovariance
from sklearn.metrics import roc_auc_score
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import normalize

from tests.helpers import noise
from turing_jax.calibration import conformal, fused
from turing_jax.calibration.temperature import fit_temperature
from turing_jax.posthoc import scores
from turing_jax.posthoc.density import Moments, channel_statistics, least_distance, pixel_statistics
from turing_jax.posthoc.neighbours import kth_distance


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def fitted(x, labels, batch=64):
    moments = Moments(labels.max() + 1, x.shape[1])
    for start in range(0, len(x), batch):
        moments.add(x[start : start + batch], labels[start : start + batch])
    return moments.fit()


def test_the_streamed_density_is_scikit_learns_mahalanobis_distance(rng):
    labels, means = np.arange(9000) % 3, 4 * rng.standard_normal((3, 5))
    mixing = np.eye(5) + 0.2 * rng.standard_normal((5, 5))
    x = (rng.standard_normal((9000, 5)) @ mixing + means[labels]).astype(np.float32)
    centres = np.stack([x[labels == label].mean(0) for label in range(3)])
    reference = EmpiricalCovariance(assume_centered=True).fit(x - centres[labels])
    queries = 3 * rng.standard_normal((20, 5), np.float32)
    expected = np.min([reference.mahalanobis(queries - centre) for centre in centres], axis=0)
    np.testing.assert_allclose(least_distance(fitted(x, labels), queries), expected, rtol=0.02)


def test_a_density_is_sound_with_more_channels_than_images(rng):
    x = rng.standard_normal((400, 2048), np.float32)
    x[:, :100] = 0
    density = fitted(x[:200], np.arange(200) % 2)
    inside, outside = least_distance(density, x[200:300]), least_distance(density, 1.2 * x[300:])
    assert 0.5 < np.mean(inside) / 2048 < 1.5
    assert roc_auc_score([0] * 100 + [1] * 100, np.r_[inside, outside]) > 0.99


def test_knn_is_scikit_learns(rng):
    bank = normalize(rng.standard_normal((50, 6), np.float32))
    x = rng.standard_normal((9, 6), np.float32)
    expected = NearestNeighbors(n_neighbors=4).fit(bank).kneighbors(normalize(x))[0][:, -1]
    np.testing.assert_allclose(kth_distance(jnp.asarray(bank), x, 4), expected, atol=1e-5)


def test_temperature_scaling_recovers_a_known_temperature(rng):
    logits = 2 * rng.standard_normal((20000, 4))
    labels = (logits + rng.gumbel(size=logits.shape)).argmax(-1)
    assert fit_temperature(3 * logits, labels) == pytest.approx(3, rel=0.03)


def test_doubt_is_the_probability_of_the_other_classes(rng):
    logits, chosen = 3 * rng.standard_normal((30, 4), np.float32), np.arange(30) % 4
    expected = 1 - softmax(np.float64(logits), axis=-1)[np.arange(30), chosen]
    np.testing.assert_allclose(scores.doubt(jnp.asarray(logits), chosen), expected, rtol=1e-5)
    sure = scores.doubt(jnp.array([[30.0, 0.0]]), np.array([0]))
    np.testing.assert_allclose(sure, np.exp(-30), rtol=1e-5)


@pytest.mark.parametrize("rate", [0.05, 0.2])
def test_verdicts_keep_their_false_alarm_rate(rate, rng):
    draws = [
        conformal.p_values(rng.standard_normal((1, 99)), rng.standard_normal(200))
        for _ in range(400)
    ]
    assert conformal.flagged(np.array(draws), 99, rate).mean() == pytest.approx(rate, rel=0.1)


def test_channel_statistics_are_means_and_log_deviations(rng):
    x = 2 * rng.standard_normal((3, 6, 5, 4), np.float32) + 1
    expected = np.concatenate([x.mean((1, 2)), np.log(x.std((1, 2)))], axis=-1)
    np.testing.assert_allclose(channel_statistics(jnp.asarray(x), 128), expected, atol=1e-4)


def test_pixel_statistics_are_the_log_powers_of_differences():
    images = noise(3, (9, 11, 1))
    x = np.float64(images[..., 0])
    orders = [(0, 1), (1, 0), (1, 1), (0, 2), (2, 0), (2, 2)]
    half = (x[:, 0:8:2, 0:10:2] + x[:, 1:8:2, 0:10:2] + x[:, 0:8:2, 1::2] + x[:, 1:8:2, 1::2]) / 4
    bands = [np.diff(np.diff(y, down, 1), across, 2) for y in (x, half) for down, across in orders]
    powers = [x.var((1, 2)), *(np.square(band).mean((1, 2)) for band in bands)]
    expected = np.column_stack([x.mean((1, 2)) / 64, *np.log1p(powers)])
    np.testing.assert_allclose(pixel_statistics(jnp.asarray(images), 2), expected, rtol=1e-5)


def test_a_quiet_density_leaves_the_heads_alone_and_a_loud_one_is_the_reason():
    evidence = jnp.array([[0.0, -1.0, 2.0], [0.0, 6.0, 2.0], [40.0, 6.0, 2.0], [41.0, 6.0, 2.0]])
    objections = fused.objections(evidence, np.array([2.5, 2.5]), 3.0)
    np.testing.assert_allclose(fused.combine(objections), [2, 12.5, 114.5, 117.5], atol=1e-3)
    assert objections.argmax(-1).tolist() == [2, 1, 0, 0]
