"""Lowering the score of a class that would be flagged far too often, as a rare one is."""

import math
from typing import Any

import numpy as np

from turing_jax.grouping import group_sizes
from turing_jax.posthoc import conformal, fused
from turing_jax.posthoc.guarantees import FEWEST_FOR_A_CLASS

CLASS_ALLOWANCE = 3  # a class is flagged at no more than this many times the rate
_OFFSET_FROM = 2.4  # times the rate; short of the allowance, since new images vary around it
_ROUNDS = 3
# Four in five of a class's own images get its whole offset, unless the class is hardly ever chosen.
_TYPICAL_QUANTILE, _LEAST_TYPICAL = 0.2, 0.02


def lowering(probabilities: Any, offsets: Any, typical: Any) -> Any:
    """An image gets a class's whole offset if that class is as probable as on its own images."""
    xp = probabilities.__array_namespace__()
    return (offsets[None] * xp.minimum(probabilities / typical[None], 1) ** 2).max(-1)


def _bound(scores: np.ndarray, groups: np.ndarray, rate: float) -> float:
    """What is above this is flagged."""
    ranked = conformal.group_quantiles(scores, groups)
    return ranked[-np.clip(math.floor(rate * (len(ranked) + 1) + 1e-9), 1, len(ranked))]


def _class_bounds(
    scores: np.ndarray, labels: np.ndarray, groups: np.ndarray, classes: np.ndarray, rate: float
) -> np.ndarray:
    """The threshold at which each class would be flagged at this rate.

    It is the higher of two estimates: from the class's own tail, and from its mean plus the spread
    of all classes, which a few images show better.
    """
    label, sizes = group_sizes(labels)
    means = (np.bincount(label, fused.winsorize(scores)) / sizes)[label]
    usual = _bound(scores - means, groups, rate)
    members = [labels == each for each in classes]
    by_tail = [_bound(fused.winsorize(scores[rows]), groups[rows], rate) for rows in members]
    return np.maximum(by_tail, [means[rows][0] + usual for rows in members])


def overflagged(
    scores: np.ndarray, labels: np.ndarray, groups: np.ndarray, rate: float
) -> np.ndarray:
    """The classes, of those large enough to tell, that come near their allowance."""
    present, counts = np.unique(np.unique(np.c_[labels, groups], axis=0)[:, 0], return_counts=True)
    classes = present[(counts >= FEWEST_FOR_A_CLASS) & (present >= 0)]
    bounds = _class_bounds(scores, labels, groups, classes, _OFFSET_FROM * rate)
    return classes[bounds > _bound(scores, groups, rate)]


def fit_class_offsets(
    scores: np.ndarray,
    probabilities: np.ndarray,
    labels: np.ndarray,
    groups: np.ndarray,
    classes: np.ndarray,
    rate: float,
) -> tuple[np.ndarray, np.ndarray]:
    """`probabilities` has a column for each of the `classes`."""
    own = np.where(labels[:, None] == classes, probabilities, np.nan)
    offsets, typical = (
        np.zeros(len(classes)),
        np.nanquantile(own, _TYPICAL_QUANTILE, axis=0).clip(_LEAST_TYPICAL),
    )
    # The offsets move the threshold of all classes, and with it the offsets that are needed.
    for _ in range(_ROUNDS):
        lowered = scores - lowering(probabilities, offsets, typical)
        bounds = _class_bounds(lowered, labels, groups, classes, rate)
        offsets = np.maximum(0, offsets + bounds - _bound(lowered, groups, rate))
    return offsets, typical
