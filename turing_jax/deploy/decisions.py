"""The rates that a user asks for, turned into thresholds once for `predict` and the export."""

from typing import Any, NamedTuple

import numpy as np

from turing_jax.errors import TuringError
from turing_jax.posthoc import conformal, guarantees
from turing_jax.posthoc.verdict import Verdict

DECISIONS = ("review", "accept")


class Thresholds(NamedTuple):
    false_alarm_rate: float
    p_value_below: float
    score_above: float  # the same bound, on the uncertainty
    doubt_below: float | None
    least_probability: np.ndarray | None  # for each class
    notes: tuple[str, ...] = ()  # what whoever asked should be told

    def __call__(self, found: dict[str, Any]) -> dict[str, Any]:
        """Return `flagged`, and `accepted` and `candidates` if they were asked for."""
        decided = {"flagged": found["p_value"] < self.p_value_below}
        if self.doubt_below is not None:
            decided["accepted"] = ~decided["flagged"] & (found["doubt"] < self.doubt_below)
        if self.least_probability is not None:
            decided["candidates"] = found["probabilities"] >= self.least_probability[None]
        return decided


def thresholds(
    verdict: Verdict,
    classes: int,
    false_alarm_rate: float | None = None,
    error_rate: float | None = None,
    coverage: float | None = None,
) -> Thresholds:
    """A rate that was asked for and cannot be had is refused. The default one gives way."""
    held, notes = verdict.calibration_size, []
    if false_alarm_rate is None:
        false_alarm_rate = verdict.default_rate
        notes.append(conformal.raised_rate(held, verdict.constants.false_alarm_rate))
    elif message := conformal.shortfall(held, false_alarm_rate):
        raise TuringError(message)
    if classes == 1 and (error_rate is not None or coverage is not None):
        raise TuringError(
            "a model of one class can promise no error rate and no coverage: it has never seen "
            "what a wrong image looks like. Go by `flagged`"
        )
    doubt_below = least = None
    if error_rate is not None:
        bound = verdict.acceptance(error_rate, false_alarm_rate)
        if bound.too_few:
            raise TuringError(bound.shortfall)
        if bound.shortfall:
            notes.append(f"{bound.shortfall}. Every image goes to review")
        doubt_below = bound.doubt_below
    if coverage is not None:
        least = verdict.least_probabilities(classes, coverage)
        if verdict.unfair_classes:
            notes.append(f"{guarantees.UNFAIR}. Until then it is always a candidate")
    p_value = conformal.threshold(held, false_alarm_rate)
    score = conformal.score_threshold(verdict.state["calibration"], false_alarm_rate)
    return Thresholds(
        false_alarm_rate, p_value, score, doubt_below, least, tuple(filter(None, notes))
    )
