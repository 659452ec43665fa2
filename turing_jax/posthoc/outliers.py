"""The few samples of a set that are plainly not like the rest."""

import numpy as np

from turing_jax.data.copies import firsts

_FEWEST, MOST_SHARE, _LEAST_SPREAD = 10, 0.15, 0.02
_NEIGHBOURS, _MOST_COMPARED, _AT_ONCE = 8, 2000, 2048
# A cluster's core and its rim, in standard deviations of the heads' evidence.
_FAIRLY_FAR, _VERY_FAR = (1.4, 0.8), (3.5, 2.0)
_HEAVY_TAIL = 0.14  # where 5% is usual


def _middle_and_spread(values: np.ndarray) -> np.ndarray:
    middle = np.median(values, axis=0)
    return np.stack([middle, 1.48 * np.median(abs(values - middle), axis=0) + _LEAST_SPREAD])


def far_out(
    values: np.ndarray, labels: np.ndarray, groups: np.ndarray, deviations: float
) -> np.ndarray:
    """True for a row that in some column is far above both the whole set and its own class.

    If many are, they are no few bad samples, and none is.
    """
    chosen = firsts(groups)
    if len(chosen) < _FEWEST:
        return np.zeros(len(values), bool)
    usual, deviations = _middle_and_spread(values[chosen]), deviations * (1 + 4 / len(chosen))
    far = (values > usual[0] + deviations * usual[1]).any(1)
    for rows in (labels == label for label in np.unique(labels[far])):
        middle, spread = np.maximum(usual, _middle_and_spread(values[rows]))
        far[rows] = (values[rows] > middle + deviations * spread).any(1)
    return far & (far[chosen].mean() <= MOST_SHARE)


def nearest_of_others(
    x: np.ndarray, stored: np.ndarray, groups: np.ndarray, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """The squared distances to the nearest `stored` rows of other groups, and their places."""
    found, points, count = [], x[stored], min(count, len(stored))
    for rows in (slice(start, start + _AT_ONCE) for start in range(0, len(x), _AT_ONCE)):
        some = x[rows]
        lengths = np.square(some).sum(1)[:, None] + np.square(points).sum(1)
        distances = lengths - 2 * some @ points.T
        distances[groups[rows, None] == groups[stored]] = distances.max()
        places = np.argpartition(distances, count - 1, axis=1)[:, :count].copy()
        found.append((np.take_along_axis(distances, places, 1), places))
    distances, places = map(np.concatenate, zip(*found, strict=True))
    return distances, places


def loneliness(x: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """The log distance to a neighbour so far down that a few bad samples cannot vouch for it."""
    stored = np.random.default_rng(0).permutation(firsts(groups))[:_MOST_COMPARED]
    distances, _ = nearest_of_others(x, stored, groups, min(_NEIGHBOURS, 1 + len(stored) // 5))
    return np.log(distances.max(1).clip(1e-12))


def unknown_kind(features: np.ndarray, evidence: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """True in a neighbourhood that the heads find far less familiar than the set's familiar part.

    An ordinary set has hard corners too, and another camera makes some harder. So a cluster that
    is only fairly far counts only where the camera is the same, and the tail is too heavy.
    """
    heads, stored = evidence[:, -1], firsts(groups)
    if len(stored) < 2 * _FEWEST:
        return np.zeros(len(heads), bool)
    near = np.c_[
        np.arange(len(heads)), stored[nearest_of_others(features, stored, groups, _NEIGHBOURS)[1]]
    ]
    around = heads[near].mean(1)
    usual = max(0, np.quantile(around, 0.25) + 0.5)
    familiar = evidence[heads <= np.median(heads)]
    likely = np.median(familiar, axis=0).max() < 1 and (heads > 1.65).mean() > _HEAVY_TAIL
    core, rim = usual + np.array(_FAIRLY_FAR if likely else _VERY_FAR)
    found = around > core
    for _ in range(3):
        found |= ((around > rim) | (heads > core)) & found[near].any(1)
    return found
