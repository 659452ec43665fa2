"""From evidence to a score, a p-value and class probabilities, fitted from arrays alone.

A trained network, a frozen backbone and a user's own embeddings all end here.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array

from turing_jax.models.state import Arrays
from turing_jax.posthoc import conformal, fused, scores
from turing_jax.posthoc.guarantees import Acceptance, Labelled, acceptance
from turing_jax.posthoc.temperature import enough_rows, fit_temperature

SCORE = "score/"

_ROWS_AT_ONCE = 256
_FEWEST_FOR_SCALES = 20


class Findings(NamedTuple):
    """What a model makes of some images, before anything is calibrated."""

    raw_evidence: Any  # (images, sources), the heads last
    belief: Any  # (images, classes) logits; those of a whole training set may be `Spilled`
    prediction: Any

    @classmethod
    def of(cls, outputs: Mapping[str, Any]) -> "Findings":
        return cls(*(outputs[name] for name in cls._fields))

    def select(self, rows: Any) -> "Findings":
        return Findings(*(array[rows] for array in self))

    def read(self, rows: Any) -> "Findings":
        return Findings(*map(np.asarray, self.select(rows)))


def _capped(belief: Any, prediction: Any, ceiling: Any) -> Array:
    """Hold the other classes' logits to the predicted one's plus `ceiling`."""
    chosen = np.arange(belief.shape[-1], dtype=np.int32)[None] == prediction[:, None]
    own = jnp.where(chosen, belief, 0.0).sum(-1, keepdims=True)
    return jnp.where(chosen, belief, jnp.minimum(belief, own + ceiling))


class Verdict(nnx.Module):
    def __init__(
        self, reasons: tuple[str, ...], quiet_until: tuple[float, ...] | None = None
    ) -> None:
        """`reasons` names the sources; `quiet_until` has a gate for each but the last."""
        self.reasons, self.quiet_until = reasons, quiet_until
        self.state = Arrays(
            standardisation=np.ones((2, len(reasons))),
            calibration=np.empty(0),
            temperature=np.ones(1),
            # Just below 0, so that the prediction is the most probable class.
            ceiling=np.array([-1e-4]),
        )
        self.labelled = Arrays()

    @property
    def calibration_size(self) -> int:
        return len(self.state["calibration"])

    @property
    def default_rate(self) -> float:
        return conformal.default_rate(self.calibration_size)

    def flagged(self, p_values: np.ndarray, rate: float) -> np.ndarray:
        return conformal.flagged(p_values, self.calibration_size, rate)

    def _objections(self, evidence: Array) -> Array:
        return fused.objections(evidence, self.quiet_until)

    def __call__(self, found: Findings) -> dict[str, Array]:
        evidence = fused.standardise(self.state["standardisation"], found.raw_evidence)
        objections = self._objections(evidence)
        score = fused.combine(objections)
        logits = _capped(found.belief, found.prediction, self.state["ceiling"][0])
        logits = logits / self.state["temperature"][0]
        doubt = scores.doubt(logits, found.prediction)
        log_probabilities = logits + scores.energy(logits)[:, None]
        return found._asdict() | {
            SCORE + "fused": score,
            "evidence": evidence,
            "p_value": conformal.p_values(self.state["calibration"], score),
            "reason": objections.argmax(-1),
            "doubt": doubt,
            "confidence": 1 - doubt,
            "log_probabilities": log_probabilities,
            "probabilities": jnp.exp(log_probabilities),
        }

    def batches(self, found: Findings) -> Iterator[tuple[slice, dict[str, np.ndarray]]]:
        """Judge NumPy arrays of any length, and yield each batch's rows and outputs."""
        judge, count = jax.jit(lambda batch: self(batch)), len(found.prediction)
        for start in range(0, count, _ROWS_AT_ONCE):
            rows = np.minimum(np.arange(start, start + _ROWS_AT_ONCE), count - 1)
            outputs = judge(found.read(rows))
            yield (
                slice(start, rows[-1] + 1),
                {name: np.asarray(values)[: count - start] for name, values in outputs.items()},
            )

    def fit_scales(self, raw_evidence: np.ndarray) -> None:
        self.state.put(standardisation=fused.fit_standardisation(raw_evidence))

    def fit_temperature(self, found: Findings, labels: np.ndarray) -> None:
        self.state.put(ceiling=np.array([-1e-4]))
        rows = enough_rows(*found.belief.shape)
        _, belief, prediction = found.read(rows)
        logits = np.asarray(jax.jit(_capped)(belief, prediction, self.state["ceiling"][0]))
        self.state.put(temperature=np.array([fit_temperature(logits, labels[rows])]))

    def _calibrate(self, evidence: np.ndarray) -> None:
        fuse = jax.jit(lambda evidence: fused.combine(self._objections(evidence)))
        self.state.put(calibration=np.sort(np.asarray(fuse(evidence))))

    def calibrate(self, raw_evidence: np.ndarray) -> None:
        """Set the p-values, from ordinary images that the scales were not fitted on."""
        self._calibrate(fused.standardise(self.state["standardisation"], raw_evidence))

    def fit_and_calibrate(self, raw_evidence: np.ndarray) -> None:
        """Do both from one set. Each image's score is taken with the scales of the others."""
        count = len(raw_evidence)
        if count < _FEWEST_FOR_SCALES:
            return self.calibrate(raw_evidence)
        self.fit_scales(raw_evidence)
        centred = raw_evidence.astype(np.float64) - raw_evidence.mean(0, np.float64)
        share, squares = count / (count - 1), np.square(centred)
        variance = np.maximum(squares.sum(0) - share * squares, 0) / (count - 1)
        self._calibrate((share * centred / (np.sqrt(variance) + 1e-6)).astype(np.float32))

    def record(self, found: Findings, labels: np.ndarray) -> None:
        """Keep what the guarantees need to know of labelled calibration images."""
        columns: list[Mapping[str, np.ndarray]] = []
        for rows, batch in self.batches(found):
            truth = np.take_along_axis(batch["probabilities"], labels[rows, None], 1)[:, 0]
            wrong = batch["prediction"] != labels[rows]
            columns.append(Labelled(batch["doubt"], wrong, truth, batch["p_value"])._asdict())
        joined = {name: np.concatenate([c[name] for c in columns]) for name in columns[0]}
        self.labelled = Arrays(**joined)

    def labelled_images(self) -> Labelled:
        empty = dict.fromkeys(Labelled._fields, np.empty(0))
        return Labelled(**empty | self.labelled.all())

    def acceptance(self, error_rate: float, false_alarm_rate: float) -> Acceptance:
        """For the images that are not flagged."""
        held = self.labelled_images()
        kept = ~self.flagged(held.p_value, false_alarm_rate)
        return acceptance(held.doubt[kept], held.wrong[kept], error_rate)
