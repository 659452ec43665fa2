"""Split-conformal p-values, and the thresholds that keep a false-alarm rate, an error rate or a
coverage. docs/after-training.md explains them.
"""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import scipy
from jaxtyping import Array, Bool, Float

from turing_jax.errors import TuringError
from turing_jax.grouping import group_sizes

RISK = 0.1  # the chance, over calibration sets, that an error rate is not held
FEWEST_FOR_A_CLASS = 19  # calibration images, for promises of its own
UNFAIR = (
    "a class is known only from added pictures, which are no fair sample of it; "
    "a reviewed sample of the traffic mends that, and so does `turing calibrate`"
)
STRAY_WEIGHT = 0.01  # in `risk`, where a sample of the traffic proves the rate
_FIRST_SHARE = 0.2  # of the images, in `acceptance`'s first test
_ADVICE = "`turing calibrate` takes more"


def p_values(calibration: Float[Array, "#batch held"], scores: Float[Array, " batch"]) -> Array:
    """(1 + calibration scores at least as high) / (1 + their number)."""
    higher = jnp.where(calibration >= scores[:, None], 1.0, 0.0).sum(-1)
    return (1 + higher) / (1 + calibration.shape[1])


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


def rate_text(rate: float) -> str:
    """In per cent, rounded up, so that a model that keeps the rate takes the text for it too."""
    step = 10.0 ** (math.floor(math.log10(100 * rate)) - 2) if rate else 1
    return f"{math.ceil(100 * rate / step - 1e-6) * step:.3g}%"


def raised_rate(held: int, usual: float) -> str | None:
    """Say so, if the default rate is not the usual one."""
    if not shortfall(held, usual):
        return None
    then = f"the rate is {rate_text(default_rate(held, usual))}" if held else "none is flagged"
    return f"{held} calibration images or groups are too few for {usual:.0%} false alarms; {then}"


def fewest_for(name: str, rate: float) -> int:
    """The fewest calibration images whose ranks can keep a rate."""
    _check(name, rate)
    return math.ceil(1 / rate - 1e-9) - 1


def shortfall(held: int, false_alarm_rate: float) -> str | None:
    """Say why `held` calibration images cannot flag anything at this rate, if they cannot."""
    if held >= (needed := fewest_for("false-alarm rate", false_alarm_rate)):
        return None
    return (
        f"a false-alarm rate of {false_alarm_rate:g} needs "
        f"{needed} calibration images and the model has {held}. Pick a rate of at least "
        f"1/{held + 1}, or train or calibrate on more images"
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


class Labelled(NamedTuple):
    """One entry for each labelled calibration image, or for one of each group."""

    doubt: np.ndarray
    wrong: np.ndarray
    truth: np.ndarray  # the probability given to the true class
    p_value: np.ndarray
    label: np.ndarray


def _check(name: str, value: float) -> None:
    if not 0 < value < 1:
        raise TuringError(f"the {name} must be above 0 and below 1, not {value}")


def images_needed(errors: int, error_rate: float) -> int:
    """The fewest images among which this many errors still prove the rate."""
    low, high = errors, math.ceil(4 * (errors + 3) / error_rate)
    while high - low > 1:
        middle = (low + high) // 2
        safe = scipy.special.bdtr(errors, middle, error_rate) <= RISK
        low, high = (low, middle) if safe else (middle, high)
    return high


def risk(doubt: Any, p_value: Any, stray_weight: float) -> Any:
    """The chance of another class, and a term that grows as the picture gets less familiar."""
    return doubt + stray_weight / p_value if stray_weight else doubt


class Acceptance(NamedTuple):
    risk_below: float  # -inf if nothing can be accepted
    shortfall: str = ""  # then, why not
    too_few: bool = False  # whether even faultless images would have been too few
    needed: int = 0  # about how many such images would do; 0 if no number would


def acceptance(
    risks: np.ndarray, wrong: np.ndarray, error_rate: float, of_traffic: bool = False
) -> Acceptance:
    """Test ever more of the least risky images, each by an exact binomial test, until one fails.

    The first count is a fifth of the images, so that one early error does not end the sequence.
    A sample of traffic is small, so it starts where two errors are allowed, or at its half.
    What a rate accepts, every looser one does.
    """
    _check("error rate", error_rate)
    count, fewest = len(risks), images_needed(0, error_rate)
    what = "images of the traffic's sample" if of_traffic else "calibration images"
    advice = "`turing review` labels more" if of_traffic else _ADVICE
    rate = f"an error rate of {error_rate:g}"
    if count < fewest:
        told = f"needs at least {fewest} labelled, unflagged {what}, and the model has {count}"
        return Acceptance(-math.inf, f"{rate} {told}; {advice}", True, fewest)
    order = np.argsort(risks, kind="stable")
    errors, bounds = np.cumsum(wrong[order] > 0), np.append(risks[order], math.inf)
    later = min(count // 2, images_needed(2, error_rate)) if of_traffic else 0
    sizes = np.arange(max(fewest, int(_FIRST_SHARE * count), later), count + 1)
    proven = scipy.special.bdtr(errors[sizes - 1], sizes, error_rate) <= RISK
    if passed := np.cumprod(proven).sum():
        return Acceptance(float(bounds[sizes[passed - 1]]))
    seen, size, total = int(errors[sizes[0] - 1]), int(sizes[0]), 0
    told = f"cannot be held: {seen} of the {size} most confident {what} were wrong"
    for excused in range(seen, 1000):
        if (needed := images_needed(excused, error_rate)) * seen <= excused * size:
            total = math.ceil(count * needed / size)
            about = float(f"{total:.2g}")
            told += f"; about {about:,.0f} images like these {count} would do, and {advice}"
            break
    return Acceptance(-math.inf, f"{rate} {told}", needed=total)


def least_probability(truth: np.ndarray, coverage: float) -> float:
    """Classes at least this probable include the true one with probability `coverage` or more."""
    _check("coverage", coverage)
    rank = math.ceil((len(truth) + 1) * coverage - 1e-9)
    if rank > len(truth):
        needed = math.ceil(coverage / (1 - coverage) - 1e-9)
        raise TuringError(
            f"a coverage of {coverage:g} needs at least {needed} labelled calibration images, "
            f"and the model has {len(truth)}; {_ADVICE}"
        )
    return float(np.sort(truth)[len(truth) - rank])


def least_probabilities(held: Labelled, classes: int, coverage: float) -> np.ndarray:
    """The same for each class by itself. Those of too few images share one bound."""
    least = np.full(classes, least_probability(held.truth, coverage), np.float32)
    labels = held.label.astype(int)
    enough = np.bincount(labels, minlength=classes) >= FEWEST_FOR_A_CLASS
    cells = np.where(enough, range(classes), -1)
    for cell in np.unique(cells[labels]):
        truth = held.truth[cells[labels] == cell]
        if (len(truth) + 1) * coverage <= len(truth) + 1e-9:
            least[cells == cell] = least_probability(truth, coverage)
        elif cell >= 0:
            least[cell] = min(least[cell], truth.min())
    return least
