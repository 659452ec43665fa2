"""Lowering the score of a class that would be flagged far too often, as a rare one is."""

import math
from typing import Any

import numpy as np

from turing_jax.posthoc import conformal, fused
from turing_jax.posthoc.guarantees import FEWEST_FOR_A_CLASS

CLASS_ALLOWANCE = 3  # a class is flagged at no more than this many times the rate
_RELIEVED_FROM, _ROUNDS = 2.4, 3


def lowering(probabilities: Any, relief: Any, typical: Any) -> Any:
    """An image gets all of a class's relief if that class is as probable as on its own images."""
    xp = probabilities.__array_namespace__()
    return (relief[None] * xp.minimum(probabilities / typical[None], 1) ** 2).max(-1)


def _bound(scores: np.ndarray, groups: np.ndarray, rate: float) -> float:
    """What is above this is flagged."""
    ranked = conformal.stand_ins(scores, groups)
    return ranked[-np.clip(math.floor(rate * (len(ranked) + 1) + 1e-9), 1, len(ranked))]


def _class_bounds(
    scores: np.ndarray, labels: np.ndarray, groups: np.ndarray, classes: np.ndarray, rate: float
) -> np.ndarray:
    """Where each class would be flagged at this rate: by its own tail, or by its mean and the
    spread of all classes, which a few images show better. The higher counts."""
    _, label, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    means = (np.bincount(label, fused.tamed(scores)) / sizes)[label]
    usual = _bound(scores - means, groups, rate)
    members = [labels == each for each in classes]
    by_tail = [_bound(fused.tamed(scores[rows]), groups[rows], rate) for rows in members]
    return np.maximum(by_tail, [means[rows][0] + usual for rows in members])


def overflagged(
    scores: np.ndarray, labels: np.ndarray, groups: np.ndarray, rate: float
) -> np.ndarray:
    """The classes, of those large enough to tell, that come near their allowance."""
    present, counts = np.unique(np.unique(np.c_[labels, groups], axis=0)[:, 0], return_counts=True)
    classes = present[(counts >= FEWEST_FOR_A_CLASS) & (present >= 0)]
    bounds = _class_bounds(scores, labels, groups, classes, _RELIEVED_FROM * rate)
    return classes[bounds > _bound(scores, groups, rate)]


def fit_relief(
    scores: np.ndarray,
    probabilities: np.ndarray,
    labels: np.ndarray,
    groups: np.ndarray,
    classes: np.ndarray,
    rate: float,
) -> tuple[np.ndarray, np.ndarray]:
    """`probabilities` has a column for each of the `classes`."""
    own = np.where(labels[:, None] == classes, probabilities, np.nan)
    relief, typical = np.zeros(len(classes)), np.nanquantile(own, 0.2, axis=0).clip(0.02)
    # Relief moves the bound of all, and with it the relief that is needed.
    for _ in range(_ROUNDS):
        lowered = scores - lowering(probabilities, relief, typical)
        bounds = _class_bounds(lowered, labels, groups, classes, rate)
        relief = np.maximum(0, relief + bounds - _bound(lowered, groups, rate))
    return relief, typical
