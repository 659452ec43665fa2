"""From evidence to a score, a p-value and class probabilities, fitted from arrays alone.

A trained network, a frozen backbone and a user's own embeddings all end here.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array

from turing_jax.calibration import conformal, fused
from turing_jax.calibration.conformal import (
    UNFAIR,
    Acceptance,
    Labelled,
    acceptance,
    least_probabilities,
)
from turing_jax.calibration.drift import Usual, bounded
from turing_jax.calibration.temperature import enough_rows, fit_temperature
from turing_jax.errors import TuringError, warn
from turing_jax.grouping import firsts
from turing_jax.models.state import Arrays, stored_as
from turing_jax.posthoc import scores
from turing_jax.runtime.tables import selected

SCORE = "score/"
HEAD_OUTPUTS = ("raw_evidence", "class_logits", "prediction")
RAW_MAP, MAP = "raw_map", "map"  # the last source's evidence at each patch; and standardised
PRODUCT = "product"  # of several, the number of the one that an inspected picture is taken for

_LABELLED_KEYS = ("doubt", "wrong", "truth", "p_value", "label")  # those of `Labelled`, as stored
_ROWS_AT_ONCE = 256
_FEWEST_TO_SPARE = 100  # with fewer calibration images, the temperature needs them too
_CEILING = np.array([-1e-4])  # just below 0, so that the prediction is the most probable class


class Constants(NamedTuple):
    false_alarm_rate: float = 0.05
    # An early source is silent until an image is `gate` standard deviations out, and then rises
    # by `slope`. Added as it is, its noise would drown the heads on a merely unfamiliar object.
    gate: float = 2.5
    slope: float = 3.0
    # Of a trained network. Its last stage is left to the heads, which read it better.
    depths: tuple[float, ...] = (0, 1 / 3, 2 / 3)
    channels: int = 128  # a density costs the square of this, and neighbouring ones are alike
    pixel_scales: int = 2
    # Of solved exits. The first parts damage from re-saving best; later ones react to JPEG.
    exit_gates: tuple[float, ...] = (4.0, 4.5)
    dims_for_unit: int = 32  # in fewer, a vector's length is too much of what it says
    logits_per_mean: float = 10.0
    least_variance: float = 1e-4
    neighbours: int = 5
    # Of inspection.
    peak_patches: int = 10  # a picture's evidence is the mean of its highest
    background_share: float = 0.5  # of its mean, which is taken from each patch's
    picture_gate: float = 4.5
    picture_cells: int = 8  # along each side of the grid that the layout is judged on
    worst_cells: int = 4
    defect_patches: int = 20  # the highest of a picture, which known defects may raise
    defect_weight: float = 2.0


class HeadOutputs(NamedTuple):
    """What a head makes of samples, before any calibration."""

    raw_evidence: Any  # (images, sources): how unfamiliar each is, by the heads last
    logits: Any  # (images, classes); of a whole training set, a table that may be on disk
    prediction: Any

    @classmethod
    def of(cls, outputs: Mapping[str, Any]) -> "HeadOutputs":
        return cls(*(outputs[name] for name in HEAD_OUTPUTS))

    def named(self) -> dict[str, Any]:
        return dict(zip(HEAD_OUTPUTS, self, strict=True))

    def select(self, rows: Any) -> "HeadOutputs":
        logits = selected(self.logits, rows)
        return HeadOutputs(self.raw_evidence[rows], logits, self.prediction[rows])

    def joined(self, other: "HeadOutputs") -> "HeadOutputs":
        return HeadOutputs(*(np.r_[a[:], b[:]] for a, b in zip(self, other, strict=True)))

    def read(self, rows: Any) -> "HeadOutputs":
        return HeadOutputs(*(table[rows] for table in self))


@dataclass(frozen=True)
class CalibrationSet:
    """Outputs that no fit has seen: of a hold-out, of a new site, or left out group by group."""

    outputs: HeadOutputs
    labels: np.ndarray  # -1 for none
    groups: np.ndarray
    copies: np.ndarray  # equal for copies of one sample

    def select(self, rows: np.ndarray) -> "CalibrationSet":
        columns = (column[rows] for column in (self.labels, self.groups, self.copies))
        return CalibrationSet(self.outputs.select(rows), *columns)

    def __add__(self, other: "CalibrationSet") -> "CalibrationSet":
        return CalibrationSet(
            self.outputs.joined(other.outputs),
            np.r_[self.labels, other.labels],
            np.r_[self.groups, other.groups],
            np.r_[self.copies, other.copies],
        )


def _labelled(arrays: Arrays) -> Labelled:
    return Labelled(*(arrays.all().get(key, np.empty(0)) for key in _LABELLED_KEYS))


def _one_hot(prediction: Any, classes: int) -> Any:
    return np.arange(classes, dtype=np.int32)[None] == prediction[:, None]


def _capped(logits: Any, prediction: Any, ceiling: Any) -> Array:
    """Hold the other classes' logits to the predicted one's plus `ceiling`."""
    chosen = _one_hot(prediction, logits.shape[-1])
    own = jnp.where(chosen, logits, 0.0).sum(-1, keepdims=True)
    return jnp.where(chosen, logits, jnp.minimum(logits, own + ceiling))


class Verdict(nnx.Module):
    array_keys = stored_as("state", "labelled", "traffic", "unfair", "margins", lowering="relief")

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
        self.labelled, self.traffic, self.unfair = Arrays(), Arrays(), Arrays()
        self.margins, self.lowering = Arrays(), Arrays()

    @property
    def calibration_size(self) -> int:
        """How many images or groups set the thresholds; of several products, the fewest."""
        return int(self.state.all().get("groups", np.array(self.resolution)).min())

    @property
    def resolution(self) -> int:
        """A p-value is a multiple of 1 / (1 + this)."""
        return self.state["calibration"].shape[-1]

    @property
    def default_rate(self) -> float:
        return conformal.default_rate(self.resolution, self.constants.false_alarm_rate)

    def rate_for_misses(self, miss_rate: float) -> float:
        """The false-alarm rate at which this share of defects passes."""
        raise TuringError("a miss rate needs a model of --config=inspect, with known defects")

    def warn_if_few(self) -> None:
        if message := conformal.raised_rate(self.resolution, self.constants.false_alarm_rate):
            warn(message)

    def flagged(self, p_values: np.ndarray, rate: float) -> np.ndarray:
        return conformal.flagged(p_values, self.resolution, rate)

    def _rows(self, name: str, product: Any) -> Any:
        """An array of the state, with a first axis that is each image's product, or one for all."""
        return self.state[name][None] if product is None else jnp.asarray(self.state[name])[product]

    def _objections(self, evidence: Array) -> Array:
        return fused.objections(evidence, self.state["gates"], self.constants.slope)

    def _p_values(self, score: Array, prediction: Array, product: Any) -> Array:
        for margins in self.margins.all().values():
            score -= jnp.where(_one_hot(prediction, len(margins)), margins[None], 0.0).sum(-1)
        return conformal.p_values(self._rows("calibration", product), score)

    @property
    def own_thresholds(self) -> dict[int, float]:
        """The classes whose threshold is higher than the common one, and by how much."""
        margins = self.margins.all().get("classes", ())
        return {label: float(margin) for label, margin in enumerate(margins) if margin > 0}

    def __call__(self, found: HeadOutputs, product: Any = None) -> dict[str, Array]:
        scales = self._rows("standardisation", product)
        evidence = (found.raw_evidence - scales[:, 0]) / scales[:, 1]
        objections = self._objections(evidence)
        score = fused.combine(objections)
        logits = _capped(found.logits, found.prediction, self.state["ceiling"][0])
        logits = logits / self.state["temperature"][0]
        doubt = scores.doubt(logits, found.prediction)
        log_probabilities = logits + scores.energy(logits)[:, None]
        probabilities = jnp.exp(log_probabilities)
        if stored := self.lowering.all():
            score -= fused.lowering(probabilities, stored["relief"], stored["typical"])
        return found.named() | {
            SCORE + "fused": score,
            "evidence": evidence,
            "p_value": self._p_values(score, found.prediction, product),
            "reason": objections.argmax(-1),
            "doubt": doubt,
            # The only class is always certain, which says nothing.
            "confidence": 1 - doubt if logits.shape[1] > 1 else doubt * np.nan,
            "log_probabilities": log_probabilities,
            "probabilities": probabilities,
        }

    def map_of(self, outputs: Mapping[str, Any]) -> dict[str, Any]:
        """On the scale of the evidence, and so the same for all pictures. Empty without patches."""
        scales = self._rows("standardisation", outputs.get(PRODUCT))[:, :, -1:, None]
        return {MAP: (outputs[RAW_MAP] - scales[:, 0]) / scales[:, 1]} if RAW_MAP in outputs else {}

    def batches(
        self, found: HeadOutputs, product: Any = None
    ) -> Iterator[tuple[slice, dict[str, np.ndarray]]]:
        """Judge NumPy arrays of any length, and yield each batch's rows and outputs."""
        judge, count = jax.jit(lambda *batch: self(*batch)), len(found.prediction)
        for start in range(0, count, _ROWS_AT_ONCE):
            rows = np.minimum(np.arange(start, start + _ROWS_AT_ONCE), count - 1)
            outputs = judge(found.read(rows), None if product is None else product[rows])
            unpadded = {name: np.asarray(value)[: count - start] for name, value in outputs.items()}
            yield slice(start, rows[-1] + 1), unpadded

    def fit(
        self,
        held: CalibrationSet,
        unfair: tuple[int, ...] = (),
        tuning: CalibrationSet | None = None,
        scale_temperature: bool = True,
        traffic: CalibrationSet | None = None,
    ) -> None:
        """Set the scales, the temperature, the p-values and the guarantees. A group counts once.

        Of the `unfair` classes, `held` may lack the very images that pass for another class. With
        `tuning`, those other images give the scales and the temperature. `traffic` is a random
        sample of all that the model meets, with strays labelled -1. It proves the error rate.
        """
        self.unfair = Arrays(classes=unfair) if unfair else Arrays()
        group_count = len(firsts(held.groups))
        if group_count < 2:
            raise TuringError("calibrating needs images of two or more groups that are no copies")
        if tuning:
            scales, _ = fused.fit_scales(tuning.outputs.raw_evidence, tuning.groups)
            evidence = fused.standardise(scales.astype(np.float32), held.outputs.raw_evidence)
        else:
            scales, evidence = fused.fit_scales(held.outputs.raw_evidence, held.groups)
        self.state.put(standardisation=scales)
        if scale_temperature and (held.labels >= 0).any():
            if tuning and group_count < _FEWEST_TO_SPARE:
                tuning += held
            self._fit_temperature(tuning or held)
        fuse = jax.jit(lambda evidence: fused.combine(self._objections(evidence)))
        self._fit_thresholds(np.asarray(fuse(evidence)), held)
        labelled = self._record(held.select(held.labels >= 0))
        self.labelled = Arrays(**{key: labelled[key] for key in _LABELLED_KEYS if key in labelled})
        self.traffic = Arrays(**self._record(traffic)) if traffic else Arrays()
        self.warn_if_few()

    def _fit_temperature(self, held: CalibrationSet) -> None:
        rows = firsts(held.copies)
        rows = rows[held.labels[rows] >= 0]
        rows = rows[enough_rows(len(rows), held.outputs.logits.shape[1])]
        _, logits, prediction = held.outputs.read(rows)
        logits = np.asarray(jax.jit(_capped)(logits, prediction, _CEILING[0]))
        self.state.put(ceiling=_CEILING, temperature=[fit_temperature(logits, held.labels[rows])])

    def _fit_thresholds(self, score: np.ndarray, held: CalibrationSet) -> None:
        _, logits, prediction = held.outputs
        rate = conformal.default_rate(len(firsts(held.groups)), self.constants.false_alarm_rate)
        margins = fused.class_margins(score, prediction, held.groups, logits.shape[1], rate)
        self.lowering = Arrays()
        self.margins = Arrays(classes=margins) if margins.any() else Arrays()
        lowered = score - margins.astype(np.float32)[prediction]
        self.state.put(calibration=conformal.group_quantiles(lowered, held.groups))

    def _record(self, held: CalibrationSet) -> dict[str, np.ndarray]:
        """What the guarantees need to know of one image of each group."""
        order = np.random.default_rng(8).permutation(len(held.labels))
        chosen, columns = order[firsts(held.groups[order])], []
        for rows, batch in self.batches(held.outputs.select(chosen)):
            labels = held.labels[chosen[rows]]
            truth = np.take_along_axis(batch["probabilities"], labels[:, None], 1)[:, 0]
            own = batch["doubt"], batch["prediction"] != labels, truth, batch["p_value"], labels
            columns.append((*own, batch["evidence"]))
        joined = map(np.concatenate, zip(*columns, strict=True))
        return dict(zip((*_LABELLED_KEYS, "evidence"), joined, strict=False)) | {"row": chosen}

    def labelled_images(self) -> Labelled:
        return _labelled(self.labelled)

    def sample(self) -> Labelled:
        """Of the traffic. It is empty where the model has had none."""
        return _labelled(self.traffic)

    @property
    def has_met_traffic(self) -> bool:
        """Then only its sample can prove an error rate, even where that is still empty."""
        return bool(self.traffic.all())

    @property
    def stray_weight(self) -> float:
        return conformal.STRAY_WEIGHT if self.has_met_traffic else 0

    def acceptance(self, error_rate: float, false_alarm_rate: float) -> Acceptance:
        """For the images that are not flagged."""
        held = self.sample() if self.has_met_traffic else self.labelled_images()
        kept = ~self.flagged(held.p_value, false_alarm_rate)
        risks = conformal.risk(held.doubt, held.p_value, self.stray_weight)
        found = acceptance(risks[kept], held.wrong[kept], error_rate, self.has_met_traffic)
        if self.unfair_classes and not (found.too_few or self.has_met_traffic):
            return Acceptance(-np.inf, f"no error rate can be proven, since {UNFAIR}")
        return found

    def usual(self, false_alarm_rate: float) -> Usual:
        """What drift is measured from. The strays that a large sample had are no news."""
        rate, p_values = false_alarm_rate, self.sample().p_value
        if len(p_values) < _FEWEST_TO_SPARE:
            return Usual(self.reasons, self.calibration_size, rate, rate, 0)
        flagged = max(rate, self.flagged(p_values, rate).mean())
        evidence = bounded(self.traffic["evidence"]).mean(0)
        return Usual(self.reasons, len(p_values), rate, flagged, evidence)

    @property
    def unfair_classes(self) -> list[int]:
        return [int(each) for each in self.unfair.all().get("classes", ())]

    def least_probabilities(self, classes: int, coverage: float) -> np.ndarray:
        least = least_probabilities(self.labelled_images(), classes, coverage)
        least[self.unfair_classes] = 0
        return least
