"""From the rates that a user asks for to bounds on a verdict, and the decisions that they give."""

from typing import Any, NamedTuple

import numpy as np

from turing_jax.calibration import conformal
from turing_jax.calibration.conformal import UNFAIR
from turing_jax.calibration.verdict import Verdict
from turing_jax.errors import TuringError

DECISIONS = ("review", "accept")


class Thresholds(NamedTuple):
    false_alarm_rate: float
    p_value_below: float
    score_above: list[float]  # the same bound on the uncertainty, for each product
    risk_below: float | None
    least_probability: np.ndarray | None  # for each class
    notes: tuple[str, ...] = ()  # what whoever asked should be told
    unproven: str = ""  # why the error rate lets no image be accepted
    stray_weight: float = 0

    def __call__(self, found: dict[str, Any]) -> dict[str, Any]:
        """Return `flagged`, and `accepted` and `candidates` if they were asked for."""
        decided = {"flagged": found["p_value"] < self.p_value_below}
        if self.risk_below is not None:
            risks = conformal.risk(found["doubt"], found["p_value"], self.stray_weight)
            decided["accepted"] = ~decided["flagged"] & (risks < self.risk_below)
        if self.least_probability is not None:
            decided["candidates"] = found["probabilities"] >= self.least_probability[None]
        return decided


def thresholds(
    verdict: Verdict,
    classes: int,
    false_alarm_rate: float | None = None,
    error_rate: float | None = None,
    coverage: float | None = None,
    miss_rate: float | None = None,
) -> Thresholds:
    """A rate that was asked for and cannot be had is refused. The default one gives way."""
    held, notes = verdict.resolution, []
    if miss_rate is not None:
        if false_alarm_rate is not None:
            raise TuringError("a miss rate sets the false-alarm rate, so give only one of the two")
        false_alarm_rate = verdict.rate_for_misses(miss_rate)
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
    risk_below, least, unproven = None, None, ""
    if error_rate is not None:
        bound = verdict.acceptance(error_rate, false_alarm_rate)
        if bound.too_few:
            raise TuringError(bound.shortfall)
        if unproven := bound.shortfall:
            notes.append(f"{unproven}. Every image goes to review")
        risk_below = bound.risk_below
    if coverage is not None:
        least = verdict.least_probabilities(classes, coverage)
        if verdict.unfair_classes:
            notes.append(f"{UNFAIR}. Until then it is always a candidate")
    p_value = conformal.threshold(held, false_alarm_rate)
    tables = np.atleast_2d(verdict.state["calibration"])
    score = [conformal.score_threshold(each, false_alarm_rate) for each in tables]
    bounds = false_alarm_rate, p_value, score, risk_below, least
    return Thresholds(*bounds, tuple(filter(None, notes)), unproven, verdict.stray_weight)
