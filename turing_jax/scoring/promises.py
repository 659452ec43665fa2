"""Each rate that a model states, beside what is measured. A group counts once."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy

from turing_jax.calibration.fused import CLASS_ALLOWANCE
from turing_jax.calibration.verdict import Verdict
from turing_jax.data.samples import ClassName, Samples
from turing_jax.grouping import group_sizes
from turing_jax.heads.forward import Batch

ERROR_RATES, _UNCOVERED = (0.01, 0.02, 0.05), 0.1
_CHANCE = 0.01  # a promise is broken if a kept one would look this bad more seldom

Figures = dict[str, Any]


def _measured(
    faults: np.ndarray, groups: np.ndarray, allowed: float, held: int = 0, tries: int = 1
) -> Figures:
    """A bound from `held` calibration images is itself off by chance, which is allowed for."""
    group, sizes = group_sizes(groups)
    share, count = float((faults / sizes[group]).sum() / len(sizes)), len(sizes)
    sureness = held + 1 if held else 1e6
    chance = scipy.stats.betabinom.sf(
        round(share * count) - 1, count, sureness * allowed, sureness * (1 - allowed)
    )
    status = "broken" if chance < _CHANCE / tries else "within chance"
    status = "kept" if share <= allowed + 1e-9 else status
    return {"class": None, "allowed": allowed, "measured": share, "count": count, "status": status}


def _by_class(
    faults: np.ndarray, test: Samples, classes: list[ClassName], allowed: float, held: np.ndarray
) -> Iterator[Figures]:
    present = np.unique(test.labels).tolist()
    for label in present if classes[1:] else ():
        rows = test.labels == label
        found = _measured(faults[rows], test.groups[rows], allowed, held[label], len(present))
        yield found | {"class": classes[label]}


def _accepted(verdict: Verdict, outputs: Batch | None, doubt_below: float) -> np.ndarray:
    if not outputs:
        return np.zeros(0, bool)
    flagged = verdict.flagged(outputs["p_value"], verdict.default_rate)
    return ~flagged & (outputs["doubt"] < doubt_below)


def checked(
    verdict: Verdict, inside: Batch, test: Samples, classes: list[ClassName], unknown: Batch | None
) -> Figures:
    """Return `accepted` and `promises`. `unknown` is of classes that the model lacks."""
    rate, held, accepted = verdict.default_rate, verdict.labelled_images(), {}
    of_each = np.bincount(held.label.astype(int), minlength=len(classes))
    flagged = verdict.flagged(inside["p_value"], rate)
    found = {"flagged": [_measured(flagged, test.groups, rate, verdict.calibration_size)]}
    found["flagged"] += _by_class(
        flagged, test, classes, min(0.99, CLASS_ALLOWANCE * rate), 0 * of_each
    )
    if classes[1:] and len(held.truth) * _UNCOVERED >= 1 - _UNCOVERED:
        least = verdict.least_probabilities(len(classes), 1 - _UNCOVERED)[test.labels]
        missed = np.exp(-inside["losses"][:, 1]) < least * (1 - 1e-6)
        found["uncovered"] = [_measured(missed, test.groups, _UNCOVERED, len(held.truth))]
        found["uncovered"] += _by_class(missed, test, classes, _UNCOVERED, of_each)
    for error_rate in ERROR_RATES if classes[1:] else ():
        bound = verdict.acceptance(error_rate, rate)
        taken, strays = (_accepted(verdict, each, bound.doubt_below) for each in (inside, unknown))
        wrong, groups = (inside["prediction"] != test.labels)[taken], test.groups[taken]
        counts = {
            "images": int(taken.sum()),
            "errors": int(wrong.sum()),
            "unseen": int(strays.sum()),
        }
        accepted[f"{error_rate:g}"] = {
            "share": taken.mean().item(),
            **counts,
            "shortfall": bound.shortfall,
        }
        if taken.any():
            found.setdefault("wrong", []).append(_measured(wrong, groups, error_rate))
        if strays.any():
            both = np.r_[wrong, strays[strays]], np.r_[groups, -1 - np.flatnonzero(strays)]
            found.setdefault("wrong or unseen", []).append(_measured(*both, error_rate))
    promises = [{"promise": name} | each for name, listed in found.items() for each in listed]
    return {"accepted": accepted, "promises": promises}
