"""From a fitted model and the test and OOD images to scores and metrics.

Each rate that the model states stands beside what is measured, where a group counts once.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import scipy
from jax.sharding import Mesh

from turing_jax.calibration import conformal
from turing_jax.calibration.conformal import FEWEST_FOR_A_CLASS
from turing_jax.calibration.fused import CLASS_ALLOWANCE
from turing_jax.calibration.thresholds import thresholds
from turing_jax.calibration.verdict import MAP, PRODUCT, SCORE, Verdict
from turing_jax.data.ood import UNSEEN, OodPart
from turing_jax.data.samples import ClassName, Samples
from turing_jax.grouping import group_sizes
from turing_jax.heads.defect_maps import Judged
from turing_jax.heads.forward import Batch, BatchedForward, gathered
from turing_jax.heads.scorer import Encode, Scored, scores_in
from turing_jax.metrics import (
    by_class,
    confusion,
    detection,
    early_exit_curve,
    error_detection,
    losses,
    summed_up,
)
from turing_jax.serialization.saved_model import ModelState

ERROR_RATES, _COVERAGE = (0.01, 0.02, 0.05), 0.9
_CHANCE = 0.01  # a promise is broken if a kept one would look this bad more seldom

Metrics = dict[str, Any]

MOST_CLASSES_IN_A_MATRIX = 1000

_PER_IMAGE = ("prediction", "confidence", "p_value", "reason")
_KEPT = (*_PER_IMAGE, "evidence", "doubt", "log_probabilities", SCORE + "fused")


def _measured(
    faults: np.ndarray, groups: np.ndarray, allowed: float, held: int = 0, tries: int = 1
) -> Metrics:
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
    faults: np.ndarray,
    test: Samples,
    classes: list[ClassName],
    allowed: float,
    held: np.ndarray,
    from_its_own: bool,
) -> Iterator[Metrics]:
    """Only a class that enough images calibrated is promised rates of its own."""
    present = [each for each in np.unique(test.labels).tolist() if held[each] >= FEWEST_FOR_A_CLASS]
    for label in present if classes[1:] else ():
        rows = test.labels == label
        sureness = held[label] if from_its_own else 0
        found = _measured(faults[rows], test.groups[rows], allowed, sureness, len(present))
        yield found | {"class": classes[label]}


def accepted_at(verdict: Verdict, error_rate: float, outputs: Any) -> tuple[np.ndarray, str]:
    """Which images are accepted, and why none is, if the rate is not proven."""
    bound = verdict.acceptance(error_rate, verdict.default_rate)
    limits = thresholds(verdict, 1)._replace(risk_below=bound.risk_below)
    return limits(outputs)["accepted"], bound.shortfall


def _checked_errors(
    verdict: Verdict, inside: Batch, test: Samples, unknown: Batch | None, rates: Iterable[float]
) -> tuple[Metrics, list[Metrics]]:
    """An accepted image of a class that the model lacks is an error."""
    accepted, promises = {}, []
    for rate in rates:
        taken, shortfall = accepted_at(verdict, rate, inside)
        strays = accepted_at(verdict, rate, unknown)[0] if unknown else taken[:0]
        wrong = np.r_[(inside["prediction"] != test.labels)[taken], strays[strays]]
        counts = {
            "images": taken.sum(),
            "errors": wrong.sum() - strays.sum(),
            "unseen": strays.sum(),
        }
        shares = {"share": taken.mean(), "share_of_all": np.r_[taken, strays].mean()}
        figures = {name: value.item() for name, value in (shares | counts).items()}
        accepted[f"{rate:g}"] = figures | {"shortfall": shortfall}
        if len(wrong):
            groups = np.r_[test.groups[taken], -1 - np.flatnonzero(strays)]
            name = "wrong or unseen" if strays.any() else "wrong"
            promises.append({"promise": name} | _measured(wrong, groups, rate))
    return accepted, promises


def _checked_rates(
    verdict: Verdict, inside: Batch, test: Samples, classes: list[ClassName], coverage: float
) -> list[Metrics]:
    """The false-alarm rate and the coverage, overall and in each class."""
    rate, held = verdict.default_rate, verdict.labelled_images()
    of_each = np.bincount(held.label.astype(int), minlength=len(classes))
    flagged = verdict.flagged(inside["p_value"], rate)
    found = {"flagged": [_measured(flagged, test.groups, rate, verdict.calibration_size)]}
    right = inside["prediction"] == test.labels  # to flag a wrong answer is no fault of a class's
    allowed = min(0.99, CLASS_ALLOWANCE * rate)
    found["flagged"] += _by_class(
        flagged[right], test.select(right), classes, allowed, of_each, False
    )
    uncovered = round(1 - coverage, 9)
    if classes[1:] and not conformal.shortfall(len(held.truth), uncovered):
        least = verdict.least_probabilities(len(classes), coverage)[test.labels]
        missed = np.exp(-inside["losses"][:, 1]) < least * (1 - 1e-6)
        found["uncovered"] = [_measured(missed, test.groups, uncovered, len(held.truth))]
        found["uncovered"] += _by_class(missed, test, classes, uncovered, of_each, True)
    return [{"promise": name} | each for name, listed in found.items() for each in listed]


def _reduced(
    batches: Iterable[tuple[slice, Batch]],
    count: int,
    labels: np.ndarray | None,
    scaling: Any = None,
) -> Batch:
    """Join batches, keeping nothing that has a column for each class."""

    def reduce(rows: slice, batch: Batch) -> Batch:
        log_probabilities, logits = batch.pop("log_probabilities"), batch.pop("logits", None)
        if labels is None:
            return batch
        batch["losses"] = losses(log_probabilities, labels[rows], batch["prediction"])
        if logits is not None:
            batch["losses/last_head"] = losses(logits, labels[rows])
        if scaling:
            batch["losses/temperature_scaled"] = losses(logits / scaling, labels[rows])
        return batch

    return gathered(((rows, reduce(rows, batch)) for rows, batch in batches), count)


class Evaluator:
    """Scores sets of samples with one compiled pass."""

    def __init__(self, model: ModelState, encode: Encode, batch_size: int, mesh: Mesh) -> None:
        self.scorer = scorer = model.scorer
        self.model, self.encode = model, encode
        self.facts = scorer.head.facts()
        self.scaling = self.facts.get("temperature")
        wanted = [*_KEPT, *scorer.head.reported, *(SCORE + name for name in scorer.score_names)]
        wanted += ["nearest"] if scorer.detectors.remembers else []
        self.run = BatchedForward(scorer.of_encoded(), wanted, batch_size, mesh)

    def __call__(self, samples: Samples, label: str) -> Batch:
        batches = self.run.batches(self.encode(samples, label), label)
        return _reduced(batches, len(samples), samples.labels, self.scaling)

    def left_out(self, held: Scored) -> Batch:
        """The same for training samples, from what the head would say without each."""
        judged = self.scorer.verdict.batches(held.head, held.extra.get(PRODUCT))
        batches = ((rows, {name: batch[name] for name in _KEPT}) for rows, batch in judged)
        more = held.extra | self.scorer.verdict.map_of(held.extra)
        return _reduced(batches, len(held.samples), held.samples.labels) | more


def _error_detection(outputs: Batch, labels: np.ndarray) -> dict[str, Any]:
    wrong = outputs["prediction"] != labels
    scores = scores_in(outputs) | {"confidence": outputs["doubt"]}
    return {name: error_detection(values, wrong, name) for name, values in scores.items()}


def _join(batches: list[Batch], names: Iterable[str]) -> Batch:
    return {name: np.concatenate([batch[name] for batch in batches]) for name in names}


def _mean(metrics: list[Any]) -> Any:
    if isinstance(metrics[0], dict):
        return {key: _mean([each[key] for each in metrics]) for key in metrics[0]}
    return float(np.mean(metrics))


def group_means(ood: dict[str, Any], groups: Mapping[str, Sequence[str]]) -> dict[str, Any]:
    """As in OpenOOD, each set counts once, whatever its size."""
    return {
        group: {
            "sets": there,
            "missing": [name for name in names if name not in ood],
            "scores": _mean([ood[name] for name in there]),
        }
        for group, names in groups.items()
        if (there := [name for name in names if name in ood])
    }


def _verdicts(outputs: Batch, verdict: Verdict) -> dict[str, Any]:
    flagged = verdict.flagged(outputs["p_value"], verdict.default_rate)
    counts = np.bincount(outputs["reason"][flagged], minlength=len(verdict.reasons))
    reasons = dict(zip(verdict.reasons, counts.tolist(), strict=True))
    return {"flagged": float(flagged.mean()), "reasons": reasons}


def _stored(name: str, outputs: Batch, verdict: Verdict) -> Batch:
    columns = scores_in(outputs)
    columns |= {key: outputs[key] for key in (*_PER_IMAGE, MAP, PRODUCT) if key in outputs}
    for source, values in zip(verdict.reasons, outputs["evidence"].T, strict=True):
        columns[f"evidence_{source}"] = values
    return {f"{name}/{key}": values for key, values in columns.items()}


def _test_metrics(
    evaluator: Evaluator, inside: Batch, test: Samples, unknown: np.ndarray
) -> dict[str, Any]:
    """`unknown` has the predictions for images of classes that the model lacks."""
    labels, class_names = test.labels, evaluator.model.description.class_names
    scorer, prediction, classes = evaluator.scorer, inside["prediction"], len(class_names)
    verdict, small = scorer.verdict, classes <= MOST_CLASSES_IN_A_MATRIX
    flagged = verdict.flagged(inside["p_value"], verdict.default_rate)
    each = by_class(labels, prediction, flagged, classes, test.groups, unknown)
    head_predictions = inside.get("head_predictions", prediction[:, None])
    wrong = verdict.labelled_images().wrong
    metrics: dict[str, Any] = {
        **summed_up(inside["losses"]),
        "images": {"test": len(labels)},
        "class_names": class_names,
        "confusion": confusion(labels, prediction, classes).tolist() if small else None,
        "classes": dict(zip(map(str, class_names), each, strict=True)),
        "groups": len(set(test.groups)),
        "heads": {
            "accuracy": (head_predictions == labels[:, None]).mean(0).tolist(),
            **evaluator.facts["heads"],
        },
        "verdict": {
            "false_alarm_rate": verdict.default_rate,
            "calibration_images": verdict.calibration_size,
            "p_value_below": conformal.threshold(verdict.resolution, verdict.default_rate),
            "uncertainty_above": [x for x in thresholds(verdict, 1).score_above if x < np.inf],
            "calibration_accuracy": 1 - float(wrong.mean()) if len(wrong) else None,
            "unfair_classes": [class_names[each] for each in verdict.unfair_classes],
            "own_thresholds": {str(class_names[c]): m for c, m in verdict.own_thresholds.items()},
            "sets": {"test": _verdicts(inside, verdict)},
        },
        "misclassification": _error_detection(inside, labels),
    }
    if work := evaluator.facts["work"]:
        right = head_predictions == labels[:, None]
        metrics["early_exit"] = early_exit_curve(inside["head_confidences"], right, work)
    if "losses/last_head" in inside:
        metrics["last_head"] = summed_up(inside["losses/last_head"])
    if evaluator.scaling:
        scaled = summed_up(inside["losses/temperature_scaled"])
        metrics["temperature_scaled"] = {"temperature": evaluator.scaling, **scaled}
    return metrics


def evaluate(
    evaluator: Evaluator,
    tested: Samples | Scored,
    ood: dict[str, list[OodPart]],
    error_rate: float | None = None,
    coverage: float | None = None,
) -> tuple[dict[str, Any], Batch]:
    """Return the contents of metrics.json and of scores.npz, for a test set or left-out values."""
    if isinstance(tested, Scored):
        test, inside = tested.samples, evaluator.left_out(tested)
    else:
        test, inside = tested, evaluator(tested, "test")
    model, class_names = evaluator.model, evaluator.model.description.class_names
    verdict, labels = model.scorer.verdict, test.labels
    unseen = next((part.samples for part in ood.get(UNSEEN, ())), None)
    unknown = evaluator(unseen, UNSEEN) if unseen else None
    taken_for = unknown["prediction"] if unknown else labels[:0]
    metrics = _test_metrics(evaluator, inside, test, taken_for)
    if unseen and class_names[1:] and metrics["confusion"]:
        kinds = unseen.given_labels.astype(str)
        metrics["unseen_confusion"] = {
            kind: np.bincount(taken_for[kinds == kind], minlength=len(class_names)).tolist()
            for kind in sorted(set(kinds.tolist()))
        }
    metrics |= {"ood": {}, "ood_parts": {}, "joined_misclassification": {}}
    stored = {"test/label": labels} | _stored("test", inside, verdict)
    if "nearest" in inside:
        stored["test/nearest"] = inside["nearest"]
    shared = [*_PER_IMAGE, "evidence", "doubt", *(SCORE + name for name in scores_in(inside))]
    shared += [name for name in (MAP, PRODUCT) if name in inside]
    strays = {}
    for name, parts in (item for item in ood.items() if item[1]):
        scored = (evaluator(part.load(), f"{name} {part.name}".strip()) for part in parts)
        batches = [unknown] if unknown and name == UNSEEN else list(scored)
        by_part = {
            part.name: {
                score: detection(values, outputs[SCORE + score], f"{name} {score}")
                for score, values in scores_in(inside).items()
            }
            for part, outputs in zip(parts, batches, strict=True)
        }
        outside = _join(batches, shared)
        metrics["ood"][name] = _mean(list(by_part.values()))
        metrics["images"][name] = len(outside["prediction"])
        metrics["verdict"]["sets"][name] = _verdicts(outside, verdict)
        if parts[0].name:
            metrics["ood_parts"][name] = by_part
        if known := [part.samples.labels for part in parts if part.samples.labels is not None]:
            both = _join([inside, outside], shared), np.concatenate([labels, *known])
            metrics["joined_misclassification"][name] = _error_detection(*both)
        stored |= _stored(name, outside, verdict)
        if not parts[0].name:
            strays[name] = Judged(parts[0].samples, outside)
    metrics |= model.kind.metrics(model, Judged(test, inside), strays)
    rates = [error_rate] if error_rate else ERROR_RATES if class_names[1:] else ()
    metrics["accepted"], of_errors = _checked_errors(verdict, inside, test, unknown, rates)
    promises = _checked_rates(verdict, inside, test, class_names, coverage or _COVERAGE)
    return metrics | {"promises": promises + of_errors}, stored
