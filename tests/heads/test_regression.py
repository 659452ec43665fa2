"""The closed forms, against really fitting again without the row or its group."""

import numpy as np
import pytest
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF

from turing_jax.heads.regression import kernel, solve_exactly, solve_through

RNG, RIDGE = np.random.default_rng(0), 0.03
X, LABELS = RNG.normal(0, 0.5, (40, 5)), np.arange(40) % 3
GROUPS = RNG.permutation(np.r_[np.zeros(12, int), 1, 1, 1, np.arange(2, 27)])
STORED, NEW = np.arange(0, 40, 5), RNG.normal(0, 0.5, (8, 5))
POINTS = X[STORED]


def exact(x, labels, new):
    gp = GaussianProcessRegressor(RBF(1.0), alpha=RIDGE, optimizer=None).fit(x, np.eye(3)[labels])
    mean, std = gp.predict(new, return_std=True)
    return mean, np.reshape(std, (-1, 3))[:, 0] ** 2


def through_points(x, labels, new):
    points = POINTS[np.isin(POINTS[:, 0], x[:, 0])]  # those that are left out go too
    inner, seen, k = (
        RBF()(points) + 1e-3 * np.eye(len(points)),
        RBF()(points, x),
        RBF()(new, points),
    )
    posterior = np.linalg.inv(RIDGE * inner + seen @ seen.T)
    explained = np.diag(k @ (np.linalg.inv(inner) - RIDGE * posterior) @ k.T)
    return k @ posterior @ seen @ np.eye(3)[labels], 1 - explained


@pytest.mark.parametrize("refit", [exact, through_points])
def test_predictions_and_left_out_values(refit):
    task = X, LABELS, 3, GROUPS, RIDGE
    found = solve_exactly(*task) if refit is exact else solve_through(STORED, *task)
    k, (mean, variance) = kernel(NEW, X if refit is exact else POINTS), refit(X, LABELS, NEW)
    np.testing.assert_allclose(k @ found.weights, mean, atol=1e-4)
    np.testing.assert_allclose(1 - np.square(k @ found.root).sum(1), variance, atol=1e-8)
    for out in (group == GROUPS for group in np.unique(GROUPS)):
        mean, variance = refit(X[~out], LABELS[~out], X[out])
        np.testing.assert_allclose(found.left_out_mean[out], np.reshape(mean, (-1, 3)), atol=1e-4)
        np.testing.assert_allclose(found.left_out_variance[out], variance, atol=1e-8)
