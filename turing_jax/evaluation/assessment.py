"""A saved model on users' own images: read as its own were, new to it, and measured."""

from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from turing_jax.data.classes import UNKNOWN, UNLABELLED, among, by_product, class_indices, composed
from turing_jax.data.discovery.manifest import Hints, is_path
from turing_jax.data.groups import SUBFOLDERS, choose_grouper, identified, list_copies, matched
from turing_jax.data.ood import UNSEEN, OodPart, fresh_parts, open_parts, report_name
from turing_jax.data.samples import ExclusionLog, Samples
from turing_jax.errors import TuringError, some, warn
from turing_jax.evaluation.compare_models import Rival, check_comparable, compared
from turing_jax.evaluation.evaluate import Evaluator, evaluate
from turing_jax.posthoc.neighbours import unit
from turing_jax.report.pictures import Change, Evaluated
from turing_jax.runtime.devices import local_mesh
from turing_jax.runtime.outputs import check_results, results_in
from turing_jax.runtime.spreadsheets import as_csv
from turing_jax.runtime.storage import write_json, write_text
from turing_jax.serialization.saved_model import ModelState

_FILES = "metrics.json", "report.html", "set_aside.csv", "scores.npz"
_METRICS, _REPORT, _SET_ASIDE, _SCORES = _FILES
_CHANGED = "changed.csv"


def _in_bank(model: ModelState, samples: Samples) -> np.ndarray:
    """A model without fingerprints still knows the features that `knn` keeps."""
    warn(
        "this model stores no fingerprints, and recognises only the training images that its "
        "detector knn keeps; run its training command again"
    )
    if not model.scorer.detectors.remembers:
        return np.zeros(len(samples), bool)
    found = model.outputs_of(("features", "nearest"), model.encoding()(samples, "test"))
    closest = model.scorer.detectors.knn["bank"][found["nearest"][:, 0]]  # type: ignore[attr-defined]
    return np.linalg.norm(unit(found["features"]) - closest, axis=1) < 1e-4


def _classes(model: ModelState) -> list[str]:
    return [composed(str(name)) for name in model.description.class_names]


def hints_for(model: ModelState) -> Hints:
    known = {*_classes(model), *model.description.products}
    return Hints.of(model.description.config)._replace(layout="auto", classes=known)


def labelled_for(model: ModelState, samples: Samples, role: str) -> Samples:
    """With their copies, groups, and classes' indices. The labels as given are kept too.

    Of a review that has a random sample, only that is fair.
    """
    reader, pattern = model.description.reader, model.description.config.data.groups
    classes, samples = _classes(model), by_product(samples, model.description.products)
    if samples.labels is not None:
        names = [composed(str(n)) for n in samples.labels.tolist()]
        # In calibration, a folder of another name is not taken for a model's only class.
        match = among if role == "val" and model.task == "one_class" else model.kind.match_labels
        labels = class_indices(names, classes, match)
        samples = samples.replace(labels=labels, given_labels=np.array(names))
    elif not classes[1:]:
        samples = samples.replace(labels=np.zeros(len(samples), int))
    if (samples := samples.completed()).sampled.any():
        samples = samples.select(samples.sampled)
    if pattern not in ("", SUBFOLDERS) and not any(samples.groups):
        samples = samples.replace(groups=matched(samples.names, pattern))
    return identified(choose_grouper(samples, pattern)(samples), reader)


def seen_by(model: ModelState, samples: Samples, recurring_groups: bool) -> np.ndarray:
    """For each, why it is not new to the model, or "". Only its very content makes a stray old."""
    seen = model.seen.holds(samples, model.description.reader)
    seen |= False if model.fingerprinted else _in_bank(model, samples)
    strays = samples.labels == UNKNOWN
    seen |= np.isin(samples.copies, samples.copies[seen]) & ~strays
    related = model.seen.has_group_of(samples) & ~strays & (not recurring_groups)
    return np.select([seen, related], ["seen", "same group"], "")


def without_seen(
    samples: Samples, seen: np.ndarray, where: str, exclusions: ExclusionLog
) -> Samples:
    if (seen == "seen").all():
        raise TuringError(
            f"all {len(samples)} images have already fitted or calibrated this model, or are "
            "copies of such, so any figure from them would be false; give it new ones"
        )
    if "same group" in seen and (seen != "")[samples.labels != UNKNOWN].all():
        raise TuringError(
            f"no image is left, since {np.sum(seen == 'same group')} are of the same groups as the "
            "model's own; give it new groups, or if these recur in service, as sites and days do, "
            "add --recurring-groups"
        )
    for reason in ("seen", "same group"):
        exclusions.add(samples.names[seen == reason], where, reason)
    list_copies(samples := samples.select(seen == ""), exclusions, where)
    return samples


def unknown_in(samples: Samples) -> dict[str, int]:
    """The count of each class that the model lacks."""
    lacking = samples.labels == UNKNOWN
    return dict(Counter(samples.given_labels[lacking].tolist())) if lacking.any() else {}


def warn_of_unknown(unknown: dict[str, int], fate: str) -> None:
    if unknown:
        listed = some([f"{name} ({count})" for name, count in unknown.items()], 20)
        warn(f"the model lacks these classes, which {fate}: {listed}")


def _strays(model: ModelState, ood: Any, exclusions: ExclusionLog) -> dict[str, list[OodPart]]:
    sets: dict[str, list[OodPart]] = {}
    ood, reader = [ood] if is_path(ood) else ood, model.description.reader
    if isinstance(ood, Mapping):
        named = list(ood.items())
    elif isinstance(ood, list | tuple) and all(map(is_path, ood)):
        named = [(path, path) for path in ood]
    else:
        named = [] if ood is None else [("strays", ood)]
    for name, images in named:
        parts = [
            OodPart(p.name, p.samples.replace(labels=None)) for p in open_parts(images, reader)
        ]
        name = report_name(str(name), sets)
        sets[name] = fresh_parts(parts, name, model.seen, exclusions)
    return sets


def _names(sets: dict[str, list[OodPart]]) -> dict[str, Any]:
    """Those that were set aside have no scores, so a row's place does not say whose it is."""
    return {
        f"{name}/name": [
            f"{part.name}/{each}" if part.name else each
            for part in parts
            for each in part.samples.completed().names
        ]
        for name, parts in sets.items()
        if parts
    }


def _new_samples(
    model: ModelState,
    other: ModelState | None,
    given: tuple[Any, Any, Any],
    recurring_groups: bool,
    exclusions: ExclusionLog,
) -> tuple[Samples, Rival | None]:
    """Each model reads the images in its own way, and neither is judged on what either has seen."""
    reader, hints = model.description.reader, hints_for(model)
    read = reader.read(*given, "test", hints)
    samples = labelled_for(model, read, "test")
    seen, rival = seen_by(model, samples, recurring_groups), None
    if other:
        if (its_reader := other.description.reader) != reader:
            read = its_reader.read(*given, "test", hints)
        if len(theirs := labelled_for(other, read, "test")) != len(samples):
            raise TuringError("the images changed while they were being read")
        seen = np.where(seen == "", seen_by(other, theirs, recurring_groups), seen)
        if (seen == "seen").all():
            raise TuringError(
                f"one model or the other has seen all {len(seen)} images; give them new ones"
            )
        rival = Rival(other, theirs.select(seen == ""))
    return without_seen(samples, seen, "test", exclusions), rival


def assess(
    model: ModelState,
    given: tuple[Any, Any, Any],
    ood: Any,
    output: Path | None,
    other: ModelState | None = None,
    recurring_groups: bool = False,
    rates: tuple[float | None, float | None] = (None, None),
) -> dict[str, Any]:
    """`given` has the images, their labels and their groups. `rates` are of errors and coverage."""
    if output:
        check_results(output, (*_FILES, *[_CHANGED] * bool(other)))
    if other:
        check_comparable(model, other)
    description, exclusions, images = model.description, ExclusionLog(), given[0]
    if isinstance(images, Iterator):  # which two models would both read
        given = list(images), *given[1:]
    samples, rival = _new_samples(model, other, given, recurring_groups, exclusions)
    unknown = unknown_in(samples)
    if UNLABELLED in samples.labels:
        raise TuringError("evaluating needs labels: class folders, a table, or one for each image")
    if not (test := samples.select(samples.labels >= 0)):
        raise TuringError(
            f"no new image is of the model's classes; it has none of these classes: "
            f"{', '.join(unknown)}"
        )
    if model.task != "inspection":  # to a model that inspects, they are the kinds of defect
        warn_of_unknown(unknown, f"are counted as {UNSEEN}, and as errors if accepted")
    sets = _strays(model, ood, exclusions)
    if others := samples.select(samples.labels == UNKNOWN):
        sets[report_name(UNSEEN, sets)] = [OodPart("", others.replace(labels=None))]
    sets = {name: list(map(model.kind.with_truth, parts)) for name, parts in sets.items()}
    evaluator = Evaluator(model, model.encoding(), description.config.eval.batch_size, local_mesh())
    metrics, scores = evaluate(evaluator, test, sets, *rates)
    metrics |= {"model": model.id, "set_aside": exclusions.counts(), "unseen": unknown}
    metrics |= {"evaluated": str(images) if is_path(images) else "arrays"}
    changed: list[Change] = []
    if rival:
        metrics["against"], changed = compared(model, samples, scores, rival)
    if output:
        from turing_jax.report.page import render_page  # Matplotlib is slow to import

        evaluated, reader = Evaluated(metrics, scores, test, sets), description.reader
        page = render_page(evaluated, model.provenance, reader, model.path, changed=changed)
        with results_in(output) as scratch:
            write_text(scratch / _REPORT, page)
            if rival:
                table = [list(map(str, row[:-2])) for row in (Change._fields, *changed)]
                write_text(scratch / _CHANGED, as_csv(table))
            write_text(scratch / _SET_ASIDE, as_csv(exclusions.table()))
            np.savez(scratch / _SCORES, **scores, **_names({"test": [OodPart("", test)]} | sets))
            write_json(scratch / _METRICS, metrics)
    return metrics
