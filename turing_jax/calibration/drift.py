"""Whether a batch as a whole is unusual, what is accepted then, and what `predict` says of it."""

import math
from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from turing_jax.calibration.conformal import rate_text

FEWEST_IMAGES = 20  # in fewer, not even one false alarm is expected
# A difference counts if it is both too large to be chance, and large enough to matter.
_STANDARD_ERRORS = 3.0
_LEAST_SHIFT = 0.4  # in standard deviations of the evidence

CLEARLY_FAMILIAR = 0.3  # the p-value above which a picture is still accepted during drift
_UNPROVEN = "because of drift, the error rate is not proven for these images"
CAUTION = f"{_UNPROVEN}; only clearly familiar ones are accepted (p_value > {CLEARLY_FAMILIAR})"
ADVICE = f"{_UNPROVEN}; accept only those whose p_value is above {CLEARLY_FAMILIAR}"

_MOST_CLASSES = 20
_IF_ORDINARY = "Look at the flagged images, and if they are ordinary now, run `turing calibrate`"
_OF_OBJECTS = "unfamiliar objects. Look at the flagged images: a new class must be trained on"
_OF_THE_CAMERA = f"another camera or processing, such as OpenCV's BGR. {_IF_ORDINARY}"
_OF_PARTS = f"many defects, or a change of light or of the parts. {_IF_ORDINARY}"
_PLAIN_REASONS = {
    "heads": "an unfamiliar object",
    "patches": "a spot differs from good parts",
    "picture": "the layout is unusual",
}


def bounded(evidence: np.ndarray) -> np.ndarray:
    """Take means of this, so that one wild image cannot pass for a changed batch."""
    return evidence.clip(-4, 4)


class Usual(NamedTuple):
    """How the images that calibrated a model were judged."""

    sources: tuple[str, ...]
    images: int
    false_alarm_rate: float
    flagged: float
    evidence: Any  # each source's mean. It is standardised, so its deviation is about 1

    def drifted(self, mean_evidence: np.ndarray, flagged: float, images: int) -> str | None:
        """The source of evidence that has risen most, or None if the batch is ordinary."""
        if images < FEWEST_IMAGES or not self.images:
            return None
        chance = _STANDARD_ERRORS * math.sqrt(1 / images + 1 / self.images)
        shifts, rate = mean_evidence - self.evidence, self.false_alarm_rate
        # As many false alarms again, and what chance may add.
        allowed = min(rate, 0.5 - rate) + chance * math.sqrt(self.flagged * (1 - self.flagged))
        unusual = shifts.max() > _LEAST_SHIFT + chance or flagged > self.flagged + allowed
        return self.sources[shifts.argmax()] if unusual else None


def plain_reason(source: str) -> str:
    """What a source of evidence objects to."""
    return _PLAIN_REASONS.get(source, "unusual texture or processing")


def cautious(decisions: Any, p_values: Any) -> np.ndarray:
    """The decisions during drift. They can only pass from `accept` to `review`."""
    return np.where(np.array(p_values, float) > CLEARLY_FAMILIAR, decisions, "review")


class BatchSummary:
    def __init__(self, usual: Usual, inspects: bool = False) -> None:
        self.usual, self.inspects = usual, inspects
        self.classes: Counter[Any] = Counter()
        self.reasons: Counter[str] = Counter()
        self.evidence = np.zeros(len(usual.sources))

    @staticmethod
    def tally(chunk: Any) -> dict[str, list[Any]]:
        """What it needs of a `Prediction`, as plain values. Unreadable files do not count."""
        scored = chunk.error == ""
        return {
            "classes": chunk.prediction[scored].tolist(),
            "reasons": chunk.reason[scored & chunk.flagged].tolist(),
            "evidence": bounded(chunk.evidence[scored]).sum(0).tolist(),
        }

    def add(self, tally: dict[str, list[Any]]) -> None:
        self.classes.update(tally["classes"])
        self.reasons.update(tally["reasons"])
        self.evidence += tally["evidence"]

    def drifted(self) -> str | None:
        count = max(1, self.classes.total())
        return self.usual.drifted(self.evidence / count, self.reasons.total() / count, count)

    def text(self, accepted: int | None = None) -> str:
        """Empty for a batch too small to say anything of."""
        if (count := self.classes.total()) < FEWEST_IMAGES:
            return ""
        listed = [f"{name} {n}" for name, n in self.classes.most_common(_MOST_CLASSES)]
        more = ", ..." if len(self.classes) > _MOST_CLASSES else ""
        flagged = self.reasons.total() / count
        commonest = [f"{r} ({plain_reason(r)})" for r, _ in self.reasons.most_common(1)]
        reason = "".join(f"; the commonest reason is {each}" for each in commonest)
        lines = [
            f"{count} images: {', '.join(listed)}{more}",
            f"{flagged:.1%} flagged, where {rate_text(self.usual.flagged)} is expected{reason}",
        ]
        if accepted is not None:
            lines.append(f"{accepted / count:.1%} accepted; the rest are for review")
        if source := self.drifted():
            advice = _OF_OBJECTS if source == self.usual.sources[-1] else _OF_THE_CAMERA
            lines.append(
                f"Drift: this batch as a whole differs from the calibration set, most in {source}, "
                f"which points to {_OF_PARTS if self.inspects else advice}."
            )
            if accepted is not None:
                lines.append(f"{CAUTION.capitalize()}.")
        return "\n".join(lines)
