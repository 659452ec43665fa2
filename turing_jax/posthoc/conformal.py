"""Split-conformal p-values, and the verdict at a false-alarm rate."""

import math

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from turing_jax.errors import TuringError
from turing_jax.grouping import group_sizes


def p_values(calibration: Float[Array, " held"], scores: Float[Array, " batch"]) -> Array:
    """(1 + calibration scores at least as high) / (1 + their number)."""
    higher = jnp.where(calibration[None] >= scores[:, None], 1.0, 0.0).sum(-1)
    return (1 + higher) / (1 + len(calibration))


def group_quantiles(scores: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """One score for each of G groups, rising: the quantiles at k / (G + 1), each group weighing 1.

    For groups of like scores these are the groups' own. For unlike ones they vary less than one
    member of each would.
    """
    group, sizes = group_sizes(groups)
    order, levels = np.argsort(scores), np.arange(1, len(sizes) + 1) / (len(sizes) + 1)
    return scores[order][np.searchsorted(np.cumsum(1 / sizes[group[order]]), levels * len(sizes))]


def default_rate(held: int, usual: float) -> float:
    """The usual rate, or the lowest that this many calibration images can keep."""
    return max(usual, 1 / (held + 1) if held else 0)


def raised_rate(held: int, usual: float) -> str | None:
    """Say so, if the default rate is not the usual one."""
    if not shortfall(held, usual):
        return None
    few = f"{held} calibration images or groups are too few for {usual:.0%} false alarms"
    return f"{few}; " + (
        f"the rate is {default_rate(held, usual):.1%}" if held else "none is flagged"
    )


def shortfall(held: int, false_alarm_rate: float) -> str | None:
    """Say why `held` calibration images cannot flag anything at this rate, if they cannot."""
    if not 0 < false_alarm_rate < 1:
        raise TuringError(
            f"the false-alarm rate must be above 0 and below 1, not {false_alarm_rate}"
        )
    needed = math.ceil(1 / false_alarm_rate - 1e-9) - 1
    if held >= needed:
        return None
    return (
        f"the hold-out is too small for a false-alarm rate of {false_alarm_rate:g}: that needs "
        f"{needed} calibration images and the model has {held}. Pick a rate of at least "
        f"1/{held + 1}, or train with more images or a larger data.holdout"
    )


def threshold(held: int, false_alarm_rate: float) -> float:
    """A bound midway between two possible p-values, so that rounding cannot change a verdict."""
    return (math.floor(false_alarm_rate * (held + 1) + 1e-9) + 0.5) / (held + 1)


def score_threshold(calibration: np.ndarray, false_alarm_rate: float) -> float:
    """The score above which an image is flagged."""
    allowed = math.floor(false_alarm_rate * (len(calibration) + 1) + 1e-9)
    return float(np.sort(calibration)[-allowed]) if allowed else math.inf


def flagged(
    p: Float[np.ndarray, " batch"], held: int, false_alarm_rate: float
) -> Bool[np.ndarray, " batch"]:
    """True where p <= the rate."""
    return p < threshold(held, false_alarm_rate)
