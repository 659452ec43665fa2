"""The few samples of a set that are plainly not like the rest."""

import numpy as np

from turing_jax.grouping import firsts
from turing_jax.posthoc.neighbours import nearest_of_others

MOST_SHARE = 0.15  # more are no few bad samples, but a part of the set
_FEWEST = 10  # groups, for a median and a spread that mean anything
_NORMAL_SPREAD = 1.48  # from the median absolute deviation to a normal's standard deviation
_LEAST_SPREAD = 0.02  # so that among nearly equal rows, a slightly different one is no outlier
_SMALL_SET_MARGIN = 4  # over the count, it widens the bound: a small set's spread is unsure
_NEIGHBOURS, _MOST_COMPARED = 8, 2000

# Of `unknown_kind`, in standard deviations of the heads' evidence above the usual level.
# A cluster starts where neighbourhoods pass the first, and grows where they pass the second.
_FAIRLY_FAR, _VERY_FAR = (1.4, 0.8), (3.5, 2.0)
_GROWTH_STEPS = 3
_QUARTILE_TO_MIDDLE = 0.5  # the lower quartile is read, since a new kind leaves it alone
_SAME_CAMERA = 1.0  # under which the median evidence of every source then stays
_NORMAL_TAIL, _HEAVY_TAIL = 1.65, 0.14  # 5% of ordinary images lie past the first


def _median_and_spread(values: np.ndarray) -> np.ndarray:
    median = np.median(values, axis=0)
    spread = _NORMAL_SPREAD * np.median(abs(values - median), axis=0) + _LEAST_SPREAD
    return np.stack([median, spread])


def far_out(
    values: np.ndarray, labels: np.ndarray, groups: np.ndarray, deviations: float
) -> np.ndarray:
    """True for a row that in some column is far above both the whole set and its own class."""
    distinct = firsts(groups)
    if len(distinct) < _FEWEST:
        return np.zeros(len(values), bool)
    deviations *= 1 + _SMALL_SET_MARGIN / len(distinct)
    median, spread = of_all = _median_and_spread(values[distinct])
    far = (values > median + deviations * spread).any(1)
    for rows in (labels == label for label in np.unique(labels[far])):
        median, spread = np.maximum(of_all, _median_and_spread(values[rows]))
        far[rows] = (values[rows] > median + deviations * spread).any(1)
    return far & (far[distinct].mean() <= MOST_SHARE)


def log_knn_distance(x: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """To a neighbour so far down the list that a few bad samples cannot be near each other's."""
    stored = np.random.default_rng(0).permutation(firsts(groups))[:_MOST_COMPARED]
    distances, _ = nearest_of_others(x, stored, groups, min(_NEIGHBOURS, 1 + len(stored) // 5))
    return np.log(distances.max(1).clip(1e-12))


def _has_a_heavy_tail_from_the_same_camera(evidence: np.ndarray) -> bool:
    heads = evidence[:, -1]
    familiar_half = evidence[heads <= np.median(heads)]
    same_camera = np.median(familiar_half, axis=0).max() < _SAME_CAMERA
    return same_camera and (heads > _NORMAL_TAIL).mean() > _HEAVY_TAIL


def unknown_kind(features: np.ndarray, evidence: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """True in a cluster of neighbours that the heads find far less familiar than the rest.

    An ordinary set has hard corners too, and another camera makes some harder. So a cluster must be
    very far, unless the camera is the same and too many images are unfamiliar.
    """
    heads, distinct = evidence[:, -1], firsts(groups)
    if len(distinct) < 2 * _FEWEST:
        return np.zeros(len(heads), bool)
    _, places = nearest_of_others(features, distinct, groups, _NEIGHBOURS)
    neighbourhoods = np.c_[np.arange(len(heads)), distinct[places]]
    local_mean = heads[neighbourhoods].mean(1)
    usual = max(0, np.quantile(local_mean, 0.25) + _QUARTILE_TO_MIDDLE)
    far = _FAIRLY_FAR if _has_a_heavy_tail_from_the_same_camera(evidence) else _VERY_FAR
    core, rim = usual + np.array(far)
    found, may_join = local_mean > core, (local_mean > rim) | (heads > core)
    for _ in range(_GROWTH_STEPS):
        found |= may_join & found[neighbourhoods].any(1)
    return found
