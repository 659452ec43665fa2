"""From a scorer's outputs to the predictions that users read."""

from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from turing_jax.calibration.thresholds import DECISIONS, Thresholds
from turing_jax.calibration.verdict import MAP, PRODUCT, SCORE
from turing_jax.data.readers import Reader
from turing_jax.data.samples import ClassName, Samples
from turing_jax.errors import TuringError
from turing_jax.heads import defect_maps
from turing_jax.heads.forward import Batch, BatchedForward
from turing_jax.heads.network import EARLY_OUTPUTS
from turing_jax.heads.scorer import NEAREST, Head
from turing_jax.runtime.devices import local_mesh
from turing_jax.serialization.saved_model import ModelState

VERDICT_OUTPUTS = (
    *("prediction", "confidence", SCORE + "fused", "p_value", "reason"),
    *("doubt", "probabilities", "evidence"),
)


@dataclass(frozen=True)
class Prediction:
    """One entry for each image. An unreadable file has an `error`, NaN scores, and is flagged."""

    path: np.ndarray
    prediction: np.ndarray  # the class's name, or its number where classes have no names
    confidence: np.ndarray  # the probability that the prediction is right; NaN with one class
    uncertainty: np.ndarray  # the fused score; higher is more unfamiliar
    p_value: np.ndarray
    flagged: np.ndarray
    error: np.ndarray
    reason: np.ndarray  # for a flagged image, the depth that objected most
    class_index: np.ndarray  # -1 for an unreadable file
    probabilities: Any = None  # (images, classes)
    evidence: Any = None  # (images, reasons), in standard deviations of ordinary images
    decision: Any = None  # "accept" or "review", with `error_rate`
    candidates: Any = None  # (images, classes) booleans, with `coverage`
    nearest: Any = None  # (images, 3) names of training images, with `explain`
    # With `maps`, each at its picture's own size; None for an unreadable file.
    maps: Any = None  # (height, width), in standard deviations of good pictures' peaks
    masks: Any = None  # (height, width) booleans; empty unless it is flagged
    boxes: Any = None  # (regions, 4): left, top, right, bottom, the hottest first
    embedding: Any = None  # (images, dims), with `embed`
    product: Any = None  # for inspection of several: the name of the one that it is taken for

    def __len__(self) -> int:
        return len(self.path)


def joined(chunks: list[Any]) -> Any:
    columns = ([getattr(chunk, field.name) for chunk in chunks] for field in fields(chunks[0]))
    return type(chunks[0])(*(None if c[0] is None else np.concatenate(c) for c in columns))


def located(
    verdicts: Prediction, found: Batch, samples: Samples, limits: Thresholds, reader: Reader
) -> Prediction:
    """With each picture's map, mask and boxes."""
    maps, masks, boxes = np.full((3, len(samples)), None)
    for row in np.flatnonzero(verdicts.error == ""):
        maps[row] = defect_maps.enlarged(found[MAP][row], samples.own_size(row), reader)
        threshold = limits.score_above[found[PRODUCT][row] if PRODUCT in found else 0]
        masks[row] = defect_maps.marked(maps[row], verdicts.flagged[row], threshold)
        boxes[row] = defect_maps.boxes(masks[row], maps[row])
    return replace(verdicts, maps=maps, masks=masks, boxes=boxes)


def verdicts_of(
    model: ModelState, found: Batch, samples: Samples, limits: Thresholds, maps: bool = False
) -> Prediction:
    """Every verdict is made here, whether for `predict`, the server or a review."""
    reasons, class_names = model.scorer.verdict.reasons, model.description.class_names
    if not found:
        found = {name: np.empty(0, int) for name in VERDICT_OUTPUTS}
        found["probabilities"] = np.empty((0, len(class_names)))
        found["evidence"] = np.empty((0, len(reasons)))
    overflowed = ~np.isfinite(found[SCORE + "fused"]) & (samples.errors == "")
    error = np.where(overflowed, "its values are too large to be scored", samples.errors)
    failed, decided = error != "", limits(found)
    names = model.kind.predictions(model, found["prediction"], decided["flagged"])
    names[failed] = "" if names.dtype.kind == "U" else -1

    def known(values: Any, otherwise: Any = np.nan) -> Any:
        return np.where(failed, otherwise, values.T).T

    optional = {}
    if "accepted" in decided:
        optional["decision"] = np.array(DECISIONS)[known(decided["accepted"], 0)]
    if "candidates" in decided:
        optional["candidates"] = known(decided["candidates"], False)
    if "nearest" in found:
        optional["nearest"] = known(np.array(model.nearest)[found["nearest"][:, :NEAREST]], "")
    if "features" in found:
        optional["embedding"] = known(found["features"])
    if products := model.description.products:
        optional["product"] = known(np.array(products)[found.get(PRODUCT, [])], "")
    verdicts = Prediction(
        path=samples.names,
        prediction=names,
        confidence=known(found["confidence"]),
        uncertainty=known(found[SCORE + "fused"]),
        p_value=known(found["p_value"]),
        flagged=decided["flagged"] | failed,
        error=error,
        reason=np.where(decided["flagged"] & ~failed, np.array(reasons)[found["reason"]], ""),
        class_index=known(found["prediction"], -1),
        probabilities=known(found["probabilities"]),
        evidence=known(found["evidence"]),
        **optional,
    )
    return located(verdicts, found, samples, limits, model.description.reader) if maps else verdicts


@dataclass(frozen=True)
class EarlyPrediction:
    """One entry for each image. The deep evidence is never computed, so there is no verdict."""

    path: np.ndarray
    prediction: np.ndarray
    class_index: np.ndarray  # -1 for an unreadable file
    exit: np.ndarray  # the head that answered: exit1, exit2, ..., or last
    exit_confidence: np.ndarray  # its largest softmax probability, which is not calibrated
    error: np.ndarray

    def __len__(self) -> int:
        return len(self.path)


class EarlyPredictor:
    def __init__(self, head: Head, class_names: list[ClassName]) -> None:
        self.head, self.class_names = head, np.array(class_names)
        self.exits = np.array([f"exit{n}" for n in range(1, len(head.facts()["work"]))] + ["last"])
        self.passes: dict[float, BatchedForward] = {}

    def __call__(self, samples: Samples, threshold: float) -> EarlyPrediction:
        if not 0 < threshold <= 1:
            raise TuringError(f"early exit needs a threshold above 0 and up to 1, not {threshold}")
        if threshold not in self.passes:
            network = self.head.leaving_early(threshold)
            self.passes = {threshold: BatchedForward(network, EARLY_OUTPUTS, 1, local_mesh(1))}
        nothing = dict.fromkeys(EARLY_OUTPUTS, np.empty(0, int))
        found, failed = self.passes[threshold](samples.images) or nothing, samples.errors != ""
        names = self.class_names[found["prediction"]]
        names[failed] = "" if names.dtype.kind == "U" else -1
        return EarlyPrediction(
            path=samples.names,
            prediction=names,
            class_index=np.where(failed, -1, found["prediction"]),
            exit=np.where(failed, "", self.exits[found["head"]]),
            exit_confidence=np.where(failed, np.nan, found["confidence"]),
            error=samples.errors,
        )
