"""Whether a batch as a whole differs from the calibration set, and what `predict` says of it."""

import math
from collections import Counter
from typing import Any

import numpy as np

FEWEST_IMAGES = 20  # in fewer, not even one false alarm is expected
# A difference counts if it is both too large to be chance, and large enough to matter.
_STANDARD_ERRORS = 3.0
_LEAST_SHIFT = 0.4  # in standard deviations of the evidence
_LEAST_EXCESS = 2.0  # times the false-alarm rate

_MOST_CLASSES = 20


def bounded(evidence: np.ndarray) -> np.ndarray:
    """Take means of this, so that one wild image cannot pass for a changed batch."""
    return evidence.clip(-4, 4)


def drifted_source(
    mean_evidence: np.ndarray, flagged: float, images: int, held: int, rate: float
) -> int | None:
    """Return the source of evidence that has risen most, or None if the batch is ordinary.

    Evidence is standardised, so on ordinary images it has mean 0 and standard deviation 1.
    """
    if images < FEWEST_IMAGES or not held:
        return None
    chance = _STANDARD_ERRORS * math.sqrt(1 / images + 1 / held)
    shifted = mean_evidence.max() > _LEAST_SHIFT + chance
    too_many = flagged > min(_LEAST_EXCESS * rate, 0.5) + chance * math.sqrt(rate * (1 - rate))
    return int(mean_evidence.argmax()) if shifted or too_many else None


class BatchSummary:
    def __init__(self, reasons: tuple[str, ...], held: int, false_alarm_rate: float) -> None:
        self.sources, self.held, self.rate = reasons, held, false_alarm_rate
        self.classes: Counter[Any] = Counter()
        self.reasons: Counter[str] = Counter()
        self.decisions: Counter[str] = Counter()
        self.evidence = np.zeros(len(reasons))

    @staticmethod
    def tally(chunk: Any) -> dict[str, list[Any]]:
        """What it needs of a `Prediction`, as plain values. Unreadable files do not count."""
        scored = chunk.error == ""
        return {
            "classes": chunk.prediction[scored].tolist(),
            "reasons": chunk.reason[scored & chunk.flagged].tolist(),
            "decisions": [] if chunk.decision is None else chunk.decision[scored].tolist(),
            "evidence": bounded(chunk.evidence[scored]).sum(0).tolist(),
        }

    def add(self, tally: dict[str, list[Any]]) -> None:
        self.classes.update(tally["classes"])
        self.reasons.update(tally["reasons"])
        self.decisions.update(tally["decisions"])
        self.evidence += tally["evidence"]

    def text(self) -> str:
        """Empty for a batch too small to say anything of."""
        count = self.classes.total()
        if count < FEWEST_IMAGES:
            return ""
        listed = [f"{name} {n}" for name, n in self.classes.most_common(_MOST_CLASSES)]
        more = ", ..." if len(self.classes) > _MOST_CLASSES else ""
        flagged = self.reasons.total() / count
        reason = "".join(f"; the commonest reason is {r}" for r, _ in self.reasons.most_common(1))
        lines = [
            f"{count} images: {', '.join(listed)}{more}",
            f"{flagged:.1%} flagged, where {self.rate:.1%} is expected{reason}",
        ]
        if self.decisions:
            lines.append(
                f"{self.decisions['accept'] / count:.1%} accepted; the rest are for review"
            )
        source = drifted_source(self.evidence / count, flagged, count, self.held, self.rate)
        if source is not None:
            name = self.sources[source]
            advice = (
                "unfamiliar objects or defects. Look at the flagged images: a new class must be "
                "trained on"
                if source == len(self.sources) - 1
                else "another camera or processing, such as OpenCV's BGR. Look at the flagged "
                "images, and if they are ordinary now, run `turing calibrate`"
            )
            lines.append(
                f"Drift: this batch as a whole differs from the calibration set, most in {name}, "
                f"which points to {advice}."
            )
        return "\n".join(lines)
