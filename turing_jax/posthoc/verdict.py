"""From evidence to a score, a p-value and class probabilities, fitted from arrays alone.

A trained network, a frozen backbone and a user's own embeddings all end here.
"""

import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array

from turing_jax.data.copies import firsts
from turing_jax.errors import TuringError
from turing_jax.models.state import Arrays, stored_as
from turing_jax.posthoc import conformal, fused, relief, scores
from turing_jax.posthoc.constants import Constants
from turing_jax.posthoc.guarantees import (
    UNFAIR,
    Acceptance,
    Labelled,
    acceptance,
    least_probabilities,
)
from turing_jax.posthoc.held import Findings, Held
from turing_jax.posthoc.temperature import enough_rows, fit_temperature

SCORE = "score/"
RAW_MAP, MAP = "raw_map", "map"  # the last source's evidence at each patch; and standardised

_LABELLED_KEYS = ("doubt", "wrong", "truth", "p_value", "label")  # those of `Labelled`, as stored
_ROWS_AT_ONCE = 256
_FEWEST_TO_SPARE = 100  # with fewer calibration images, the temperature needs them too
_CEILING = np.array([-1e-4])  # just below 0, so that the prediction is the most probable class


def _capped(belief: Any, prediction: Any, ceiling: Any) -> Array:
    """Hold the other classes' logits to the predicted one's plus `ceiling`."""
    chosen = np.arange(belief.shape[-1], dtype=np.int32)[None] == prediction[:, None]
    own = jnp.where(chosen, belief, 0.0).sum(-1, keepdims=True)
    return jnp.where(chosen, belief, jnp.minimum(belief, own + ceiling))


class Verdict(nnx.Module):
    array_keys = stored_as("state", "relief", "labelled", "unfair")

    def __init__(
        self, reasons: tuple[str, ...], gates: tuple[float, ...], constants: Constants
    ) -> None:
        """`reasons` names the sources, and there is a gate for each but the last."""
        self.reasons, self.constants = reasons, constants
        self.state = Arrays(
            standardisation=np.ones((2, len(reasons))),
            calibration=np.empty(0),
            temperature=np.ones(1),
            ceiling=_CEILING,
            gates=gates,
        )
        self.relief, self.labelled, self.unfair = Arrays(), Arrays(), Arrays()

    @property
    def calibration_size(self) -> int:
        return len(self.state["calibration"])

    @property
    def default_rate(self) -> float:
        return conformal.default_rate(self.calibration_size, self.constants.false_alarm_rate)

    def warn_if_few(self) -> None:
        if message := conformal.raised_rate(self.calibration_size, self.constants.false_alarm_rate):
            warnings.warn(message, stacklevel=4)

    def flagged(self, p_values: np.ndarray, rate: float) -> np.ndarray:
        return conformal.flagged(p_values, self.calibration_size, rate)

    def _objections(self, evidence: Array) -> Array:
        return fused.objections(evidence, self.state["gates"], self.constants.slope)

    def __call__(self, found: Findings) -> dict[str, Array]:
        evidence = fused.standardise(self.state["standardisation"], found.raw_evidence)
        objections = self._objections(evidence)
        score = fused.combine(objections)
        logits = _capped(found.belief, found.prediction, self.state["ceiling"][0])
        logits = logits / self.state["temperature"][0]
        doubt = scores.doubt(logits, found.prediction)
        log_probabilities = logits + scores.energy(logits)[:, None]
        probabilities = jnp.exp(log_probabilities)
        if self.relief.all():
            score -= relief.lowering(probabilities, self.relief["relief"], self.relief["typical"])
        return found._asdict() | {
            SCORE + "fused": score,
            "evidence": evidence,
            "p_value": conformal.p_values(self.state["calibration"], score),
            "reason": objections.argmax(-1),
            "doubt": doubt,
            # The only class is always certain, which says nothing.
            "confidence": 1 - doubt if logits.shape[1] > 1 else doubt * np.nan,
            "log_probabilities": log_probabilities,
            "probabilities": probabilities,
        }

    def map_of(self, outputs: Mapping[str, Any]) -> dict[str, Any]:
        """On the scale of the evidence, and so the same for all pictures. Empty without patches."""
        mean, spread = self.state["standardisation"][:, -1]
        return {MAP: (outputs[RAW_MAP] - mean) / spread} if RAW_MAP in outputs else {}

    def batches(self, found: Findings) -> Iterator[tuple[slice, dict[str, np.ndarray]]]:
        """Judge NumPy arrays of any length, and yield each batch's rows and outputs."""
        judge, count = jax.jit(lambda batch: self(batch)), len(found.prediction)
        for start in range(0, count, _ROWS_AT_ONCE):
            rows = np.minimum(np.arange(start, start + _ROWS_AT_ONCE), count - 1)
            outputs = judge(found.read(rows))
            unpadded = {name: np.asarray(value)[: count - start] for name, value in outputs.items()}
            yield slice(start, rows[-1] + 1), unpadded

    def fit(self, held: Held, unfair: tuple[int, ...] = ()) -> None:
        """Set the scales, the temperature, the p-values and the guarantees. A group counts once.

        Of the `unfair` classes, `held` may lack the very images that pass for another class.
        """
        self.unfair = Arrays(classes=unfair) if unfair else Arrays()
        labels, groups = held.samples.labels, held.samples.groups
        if held.scales is not None:
            self.state.put(standardisation=held.scales)
            return self.warn_if_few()
        if len(firsts(groups)) < 2:
            raise TuringError("calibrating needs images of two or more groups that are no copies")
        tuning = held.tuning or held
        scales, evidence = fused.fit_scales(tuning.findings.raw_evidence, tuning.samples.groups)
        if held.tuning:
            evidence = fused.standardise(scales.astype(np.float32), held.findings.raw_evidence)
        self.state.put(standardisation=scales)
        if held.gates is not None:
            self.state.put(gates=held.gates)
        if held.tempered and (labels >= 0).any():
            few = held.tuning and len(firsts(groups)) < _FEWEST_TO_SPARE
            self._fit_temperature(tuning + held if few else tuning)
        fuse = jax.jit(lambda evidence: fused.combine(self._objections(evidence)))
        ranked = conformal.stand_ins(self._relieved(np.asarray(fuse(evidence)), held), groups)
        # Up to one outlier in a hundred is taken for the set's own tail, and still counts.
        tail = ranked[-1].repeat(min(held.outliers, len(ranked) // 100))
        self.state.put(calibration=np.r_[ranked, tail])
        self._record(held)
        self.warn_if_few()

    def _fit_temperature(self, held: Held) -> None:
        rows = firsts(held.samples.copies)
        rows = rows[held.samples.labels[rows] >= 0]
        rows = rows[enough_rows(len(rows), held.findings.belief.shape[1])]
        _, belief, prediction = held.findings.read(rows)
        logits = np.asarray(jax.jit(_capped)(belief, prediction, _CEILING[0]))
        self.state.put(
            ceiling=_CEILING, temperature=[fit_temperature(logits, held.samples.labels[rows])]
        )

    def _relieved(self, score: np.ndarray, held: Held) -> np.ndarray:
        """Fit the relief of the classes that need one, and return the scores under it."""
        labels, prediction = held.samples.labels, held.findings.prediction
        if self.relief.all():  # a site without labels may need it for the same classes
            relieved = self.relief["relief"][prediction] > 0
            labels = np.where((labels < 0) & relieved, prediction, labels)
        groups, self.relief = held.samples.groups, Arrays()
        rate = conformal.default_rate(len(firsts(groups)), self.constants.false_alarm_rate)
        if not len(classes := relief.overflagged(score, labels, groups, rate)):
            return score
        batches = self.batches(held.findings)
        probabilities = np.concatenate([batch["probabilities"][:, classes] for _, batch in batches])
        found = relief.fit_relief(score, probabilities, labels, groups, classes, rate)
        count = held.findings.belief.shape[1]
        amounts, typical = np.zeros(count), np.ones(count)
        amounts[classes], typical[classes] = found
        self.relief.put(relief=amounts, typical=typical)
        return score - relief.lowering(probabilities, *found)

    def _record(self, held: Held) -> None:
        """Keep what the guarantees need to know of one labelled image of each group."""
        order = np.random.default_rng(8).permutation(np.flatnonzero(held.samples.labels >= 0))
        rows, columns = order[firsts(held.samples.groups[order])], []
        for at, batch in self.batches(held.findings.select(rows)):
            labels = held.samples.labels[rows[at]]
            truth = np.take_along_axis(batch["probabilities"], labels[:, None], 1)[:, 0]
            wrong = batch["prediction"] != labels
            columns.append((batch["doubt"], wrong, truth, batch["p_value"], labels))
        joined = map(np.concatenate, zip(*columns, strict=True))
        self.labelled = Arrays(**dict(zip(_LABELLED_KEYS, joined, strict=False)))

    def labelled_images(self) -> Labelled:
        stored = self.labelled.all()
        return Labelled(*(stored.get(key, np.empty(0)) for key in _LABELLED_KEYS))

    def acceptance(self, error_rate: float, false_alarm_rate: float) -> Acceptance:
        """For the images that are not flagged."""
        held = self.labelled_images()
        kept = ~self.flagged(held.p_value, false_alarm_rate)
        found = acceptance(held.doubt[kept], held.wrong[kept], error_rate)
        if self.unfair_classes and not found.too_few:
            return Acceptance(-np.inf, f"no error rate can be proven, since {UNFAIR}")
        return found

    @property
    def unfair_classes(self) -> list[int]:
        return [int(each) for each in self.unfair.all().get("classes", ())]

    def least_probabilities(self, classes: int, coverage: float) -> np.ndarray:
        least = least_probabilities(self.labelled_images(), classes, coverage)
        least[self.unfair_classes] = 0
        return least
