"""The fused score, from the pixels, several depths and the heads. docs/fused.md has the method.

Evidence has one column for each density, from shallow to deep, and a last one for the heads.
A class that would be flagged far too often, as a rare one is, has its score lowered by an offset.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from turing_jax.calibration import conformal
from turing_jax.calibration.conformal import FEWEST_FOR_A_CLASS
from turing_jax.grouping import group_sizes

Evidence = Float[Array, "batch sources"]

# Evidence is a logarithm. What moves it by less is rounding, such as that of float16.
_LEAST_SPREAD = 1e-3
UNWATCHED = 1e15  # as a source's spread, this silences it
_FAR_FENCE = 3  # Tukey's, in interquartile ranges
# In standard deviations: a gate's room above harmless changes, and below ruinous ones.
_HARMLESS_MARGIN, _LEAST_MARGIN, _RUINED_MARGIN = 1.25, 0.4, 1.3

CLASS_ALLOWANCE = 3  # a class is flagged at no more than this many times the rate
_OFFSET_FROM = 2.4  # times the rate; short of the allowance, since new images vary around it
_ROUNDS = 3
# Four in five of a class's own images get its whole offset, unless the class is hardly ever chosen.
_TYPICAL_QUANTILE, _LEAST_TYPICAL = 0.2, 0.02


def gather(distances: list[Array], head_energy: Array) -> Evidence:
    """The logarithm makes squared distances nearly Gaussian, so one gate suits every depth."""
    return jnp.stack([*(jnp.log(distance + 1e-6) for distance in distances), head_energy], axis=1)


def winsorize(values: np.ndarray) -> np.ndarray:
    """Hold each column to near its quartiles, so that a few rows cannot move its moments."""
    low, high = np.quantile(values, [0.25, 0.75], axis=0)
    margin = _FAR_FENCE * (high - low)
    return values.astype(np.float64).clip(low - margin, high + margin)


def fit_scales(evidence: np.ndarray, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each source's mean and deviation, and the evidence standardised by the other groups.

    Each group weighs 1. An early source that never varied is not watched.
    """
    group, sizes = group_sizes(groups)
    values, count = winsorize(evidence), len(sizes)
    moments = np.zeros((count, 2, evidence.shape[1]))
    np.add.at(moments, group, np.stack([values, values**2], axis=1) / sizes[group, None, None])

    def scales(moments: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        mean, square = np.moveaxis(moments, -2, 0)
        return mean, np.sqrt(np.maximum(square - mean**2, 0)) + 1e-6

    mean, spread = scales(moments.mean(0))
    spread[:-1][spread[:-1] < _LEAST_SPREAD] = UNWATCHED
    others_mean, others_spread = scales((moments.sum(0) - moments[group]) / max(1, count - 1))
    left_out = (evidence - others_mean) / np.maximum(others_spread, spread / 2)
    return np.stack([mean, spread]), left_out.astype(np.float32)


def fit_gates(ordinary: np.ndarray, harmless: list[np.ndarray], ruined: list[np.ndarray]) -> Any:
    """From the early sources' standardised evidence on ordinary images, and on changed copies.

    A gate lies well above all that is harmless. The source that best shows some kind of ruin
    comes nearer, if it must to catch it.
    """
    usual = np.quantile(winsorize(ordinary), 0.99, axis=0)
    calm = np.max([usual, *(np.quantile(each, 0.9, axis=0) for each in harmless)], axis=0)
    gates = calm + _HARMLESS_MARGIN
    for least in (np.quantile(each, 0.1, axis=0) for each in ruined):
        best = (least - calm).argmax()
        gates[best] = np.clip(least[best] - _RUINED_MARGIN, calm[best] + _LEAST_MARGIN, gates[best])
    return gates


def standardise(standardisation: Any, evidence: Any) -> Any:
    return (evidence - standardisation[0][None]) / standardisation[1][None]


def objections(standardised: Evidence, gates: Any, slope: float) -> Evidence:
    """What each source would add to the score. The largest is the verdict's reason."""
    if standardised.shape[1] == 1:
        return standardised
    gated = jax.nn.softplus(slope * (standardised[:, :-1] - gates[None]))
    return jnp.concatenate([gated, standardised[:, -1:]], axis=1)


def combine(objections: Evidence) -> Float[Array, " batch"]:
    """The heads' objection and the loudest density's."""
    if objections.shape[1] == 1:
        return objections[:, 0]
    return objections[:, -1] + objections[:, :-1].max(-1)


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
    means = (np.bincount(label, winsorize(scores)) / sizes)[label]
    usual = _bound(scores - means, groups, rate)
    members = [labels == each for each in classes]
    by_tail = [_bound(winsorize(scores[rows]), groups[rows], rate) for rows in members]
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
