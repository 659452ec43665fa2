"""A saved model on labelled images, to metrics and a report. It needs no training data."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from turing_jax.data.classes import UNKNOWN, UNLABELLED
from turing_jax.data.discovery.manifest import is_path
from turing_jax.data.ood import UNSEEN, OodPart, fresh_parts, open_parts, report_name
from turing_jax.data.samples import Ledger, Samples
from turing_jax.deploy import intake
from turing_jax.deploy.intake import warn_of_unknown
from turing_jax.deploy.rivalry import Rival, check_comparable, compared
from turing_jax.deploy.saved_model import Contents
from turing_jax.errors import TuringError
from turing_jax.report.page import render_page
from turing_jax.report.pictures import Change
from turing_jax.report.tables import as_csv
from turing_jax.runtime.devices import local_mesh
from turing_jax.runtime.outputs import check_results, results_in
from turing_jax.runtime.storage import write_json, write_text
from turing_jax.scoring import evaluation

_FILES = "metrics.json", "report.html", "set_aside.csv", "scores.npz"
_METRICS, _REPORT, _SET_ASIDE, _SCORES = _FILES
_CHANGED = "changed.csv"


def _strays(model: Contents, ood: Any, ledger: Ledger) -> dict[str, list[OodPart]]:
    sets: dict[str, list[OodPart]] = {}
    ood, reader = [ood] if is_path(ood) else ood, model.description.reader
    if isinstance(ood, Mapping):
        named = list(ood.items())
    elif isinstance(ood, list | tuple) and all(map(is_path, ood)):
        named = [(path, path) for path in ood]
    else:
        named = [] if ood is None else [("strays", ood)]
    for name, images in named:
        parts = [OodPart(p.name, p.samples.but(labels=None)) for p in open_parts(images, reader)]
        name = report_name(str(name), sets)
        sets[name] = fresh_parts(parts, name, model.kind.among_strays(model.seen), reader, ledger)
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
    model: Contents, other: Contents | None, given: tuple[Any, Any, Any], ledger: Ledger
) -> tuple[Samples, Rival | None]:
    """Each model reads the images in its own way, and neither is judged on what either has seen."""
    reader, hints = model.description.reader, intake.hints_for(model)
    read = reader.read(*given, "test", hints)
    samples = intake.identified(model, read, "test")
    seen, rival = intake.seen_by(model, samples), None
    if other:
        if (its_reader := other.description.reader) != reader:
            read = its_reader.read(*given, "test", hints)
        if len(read) != len(samples):
            raise TuringError("the images changed while they were being read")
        theirs = intake.identified(other, read, "test")
        seen = np.isin(samples.copies, samples.copies[seen | intake.seen_by(other, theirs)])
        if seen.all():
            raise TuringError(
                f"one model or the other has seen all {len(seen)} images; give them new ones"
            )
        rival = Rival(other, theirs.select(~seen))
    return intake.unseen(samples, seen, "test", ledger), rival


def evaluate(
    model: Contents,
    given: tuple[Any, Any, Any],
    ood: Any,
    output: Path | None,
    other: Contents | None = None,
) -> dict[str, Any]:
    """`given` has the images, their labels and their groups."""
    if output:
        check_results(output, (*_FILES, *[_CHANGED] * bool(other)))
    if other:
        check_comparable(model, other)
    description, ledger, images = model.description, Ledger(), given[0]
    if isinstance(images, Iterator):  # which two models would both read
        given = list(images), *given[1:]
    samples, rival = _new_samples(model, other, given, ledger)
    unknown = intake.unknown_in(samples)
    if UNLABELLED in samples.labels:
        raise TuringError("evaluating needs labels: class folders, a table, or one for each image")
    if not (test := samples.select(samples.labels >= 0)):
        raise TuringError(
            f"no new image is of the model's classes; it has none of these classes: "
            f"{', '.join(unknown)}"
        )
    if model.task != "inspection":  # to a model that inspects, they are the kinds of defect
        warn_of_unknown(unknown, f"are counted as {UNSEEN}")
    sets = _strays(model, ood, ledger)
    if others := samples.select(samples.labels == UNKNOWN):
        sets[report_name(UNSEEN, sets)] = [OodPart("", others.but(labels=None))]
    sets = {name: list(map(model.kind.with_truth, parts)) for name, parts in sets.items()}
    size = description.config.eval.batch_size
    judge = evaluation.Judge(model, model.scorer.encoder.for_samples(size), size, local_mesh())
    figures, scores = evaluation.evaluate(judge, test, sets)
    figures |= {"model": model.id, "set_aside": ledger.counts(), "unseen": unknown}
    figures |= {"evaluated": str(images) if is_path(images) else "arrays"}
    changed: list[Change] = []
    if rival:
        figures["against"], changed = compared(model, samples, scores, rival)
    if output:
        with results_in(output) as scratch:
            page = render_page(
                model.provenance, description.reader, figures, scores, test, sets, changed=changed
            )
            write_text(scratch / _REPORT, page)
            if rival:
                write_text(
                    scratch / _CHANGED,
                    as_csv([list(map(str, row[:-2])) for row in (Change._fields, *changed)]),
                )
            write_text(scratch / _SET_ASIDE, as_csv(ledger.table()))
            np.savez(scratch / _SCORES, **scores, **_names({"test": [OodPart("", test)]} | sets))
            write_json(scratch / _METRICS, figures)
    return figures
