"""The fused score, from the pixels, several depths and the heads. docs/fused.md has the method.

Evidence has one column for each density, from shallow to deep, and a last one for the heads.
A class that would be flagged far too often, as a rare one is, gets a threshold of its own.
"""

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

CLASS_ALLOWANCE = 3  # a class is flagged at no more than this many times the rate
_MARGIN_FROM = 2  # times the rate; short of the allowance, since new images vary around it
_EASING = 3  # past that, a margin grows this much faster than it must, until the rate itself holds


def gather(distances: list[Array], head_energy: Array) -> Evidence:
    """The logarithm makes squared distances nearly Gaussian, so one gate suits every depth."""
    return jnp.stack([*(jnp.log(distance + 1e-6) for distance in distances), head_energy], axis=1)


def fit_scales(evidence: np.ndarray, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each source's mean and deviation, and the evidence standardised by the other groups.

    Each group weighs 1. An early source that never varied is not watched.
    """
    group, sizes = group_sizes(groups)
    values, count = evidence.astype(np.float64), len(sizes)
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
    """What some models of formats 4 to 7 take from the score of an image that may be of a class."""
    return (offsets[None] * jnp.minimum(probabilities / typical[None], 1) ** 2).max(-1)


def class_margins(
    scores: np.ndarray, prediction: np.ndarray, groups: np.ndarray, classes: int, rate: float
) -> np.ndarray:
    """How far each predicted class's threshold lies above the common one. For most it is 0.

    It is estimated from the class's mean and spread, which a few images show better than a tail.
    A class of too few images to be sure of gets a part of its margin.
    """
    group, sizes = group_sizes(groups)
    counts = np.bincount(prediction, 1 / sizes[group], classes)

    def class_means(values: np.ndarray) -> np.ndarray:
        return np.bincount(prediction, values / sizes[group], classes) / counts.clip(1e-9)

    def bound(values: np.ndarray, rate: float) -> float:
        return np.quantile(conformal.group_quantiles(values, groups), 1 - min(rate, 1))

    means = class_means(scores)
    squares = np.square(within := scores - means[prediction])
    widths = np.sqrt(class_means(squares) / (squares.mean() + 1e-12)).clip(1)
    above = means - bound(scores, rate)
    least, whole = (above + widths * bound(within, each) for each in (_MARGIN_FROM * rate, rate))
    margins = np.minimum(_EASING * least, whole).clip(0) * (counts / FEWEST_FOR_A_CLASS).clip(0, 1)
    return margins * (classes > 1)
