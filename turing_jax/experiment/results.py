"""A run's figures, and the files that hold them."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from turing_jax.data.arrays import read_numpy
from turing_jax.data.datasets import is_openood, openood
from turing_jax.data.samples import Samples
from turing_jax.data.splits import Dataset
from turing_jax.errors import TuringError
from turing_jax.evaluation.compare_models import on_the_sample
from turing_jax.evaluation.evaluate import (
    ERROR_RATES,
    Evaluator,
    accepted_at,
    evaluate,
    group_means,
)
from turing_jax.experiment.run_folder import Job, save_arrays
from turing_jax.heads.forward import Batch
from turing_jax.heads.scorer import Encode, Scored
from turing_jax.report.page import render_page
from turing_jax.report.pictures import Doubtful, Evaluated
from turing_jax.runtime.spreadsheets import as_csv
from turing_jax.runtime.storage import from_here, local_path, write_json, write_text
from turing_jax.runtime.tables import in_pieces, selected
from turing_jax.serialization.saved_model import ModelState, load_state
from turing_jax.training import feed, progress
from turing_jax.training.progress import Events, tested_part


def _history(job: Job) -> dict[str, np.ndarray]:
    if not job.folder.history.exists():
        return {"rows": np.empty((0, 2))}
    return read_numpy(job.folder.history, ("rows", "rate", "logging_share"))


class Outcome(NamedTuple):
    model: ModelState
    encode: Encode
    fitted_on: Samples
    left_out: Scored | None  # what it would say of each of those without it, if that is known


def _odd(dataset: Dataset, left_out: Scored | None) -> Iterator[Doubtful]:
    """The outliers, whether or not they were set aside, and pictures under two labels."""
    samples = dataset.train + dataset.holdout + dataset.contradicted
    learnt = left_out.samples.names[np.flatnonzero(left_out.odd)] if left_out else ()
    for reason, more in (("outlier", learnt), ("two labels", ())):
        paths = {*more, *(each.path for each in dataset.exclusions if each.reason == reason)}
        for row, (name, label) in enumerate(zip(samples.names, samples.labels, strict=True)):
            if name in paths and label >= 0:
                given = dataset.class_names[label]
                yield Doubtful(name, given, "", None, reason, samples.picture(row))


def _contradicted(left_out: Scored, class_names: list[Any]) -> Iterator[Doubtful]:
    """The labels that a left-out prediction contradicts, the most strongly first."""
    (_, all_logits, prediction), samples = left_out.head, left_out.samples
    wrong = np.flatnonzero((prediction != samples.labels) & ~samples.rechecked)
    margins, pairs = np.empty(len(wrong)), np.c_[prediction, samples.labels][wrong]
    for rows, logits in in_pieces(selected(all_logits, wrong)):
        margins[rows] = np.subtract(*np.take_along_axis(logits, pairs[rows], 1).T)
    for at in np.argsort(-margins, kind="stable"):
        predicted, given = [class_names[label] for label in pairs[at]]
        name, picture = samples.names[wrong[at]], samples.picture(wrong[at])
        yield Doubtful(name, given, predicted, round(margins[at].item(), 3), "other class", picture)


def measure(job: Job, outcome: Outcome) -> Evaluated:
    """On the test split, or without one, on the training samples as they are left out."""
    model, history, test = outcome.model, _history(job), job.dataset.test
    size, mesh = job.config.eval.batch_size, model.scorer.head.mesh()
    evaluator = Evaluator(model, outcome.encode, size, mesh)
    left_out = outcome.left_out.fair() if outcome.left_out and not test else None
    metrics, scores = evaluate(evaluator, left_out or test, job.ood)
    tested = left_out.samples if left_out else test
    if is_openood(job.config.data.name):
        groups = openood.groups_of(local_path(job.config.data.name))
        metrics["openood"] = group_means(metrics["ood"], groups)
    metrics["train"] = {"images": len(outcome.fitted_on), "steps": len(history["rows"])}
    if "rate" in history:
        metrics["train"]["images_per_second"] = float(history["rate"])
    if "logging_share" in history:
        metrics["train"]["logging_share"] = float(history["logging_share"])
    if job.snapshot:
        metrics["train"]["scored_epoch"] = job.snapshot.epoch
    metrics |= {"code": job.code, "model": model.id, "set_aside": job.dataset.exclusions.counts()}
    return Evaluated(metrics | {"left_out": not len(test)}, scores, tested, job.ood)


def of_the_sample(job: Job, model: ModelState) -> dict[str, Any]:
    """What the traffic's sample proves, and whether this model beats the one that it replaces."""
    verdict, against = model.scorer.verdict, None
    sample, accepted = verdict.sample(), {}
    for rate in ERROR_RATES:
        taken, shortfall = accepted_at(verdict, rate, sample._asdict())
        counts = {"images": int(taken.sum()), "errors": int(sample.wrong[taken].sum())}
        share = float(taken.sum() / max(1, len(taken)))
        accepted[f"{rate:g}"] = counts | {"share": share, "shortfall": shortfall}
    with contextlib.suppress(TuringError):  # there is no model yet, or none that is whole
        replaced = load_state(job.folder.model, job.backbone)
        against = on_the_sample(model, replaced, job.dataset.traffic, job.folder.path)
    counts = {"images": len(sample.label), "strays": int(np.sum(sample.label < 0))}
    return counts | {"accepted": accepted, "against": against}


def _progress(job: Job, history: np.ndarray, metrics: dict[str, Any]) -> list[dict[str, Any]]:
    """The lines of progress.jsonl, with the final figures at the last step."""
    lines = []
    if len(history):
        per_epoch = feed.steps_in_an_epoch(len(job.dataset.train), job.config)
        logged = progress.read_lines(job.folder.progress)
        lines = progress.EpochLines(job.config, per_epoch).completed(logged, history)
        if lines != logged:
            progress.write_lines(job.folder.progress, lines)
    last = lines.pop() if lines and lines[-1]["step"] == len(history) else {"step": len(history)}
    return [*lines, last | tested_part(metrics)]


def _with_nearest(scores: Batch, tested: Samples, outcome: Outcome) -> Batch:
    """Left-out values name no neighbours, so those of the flagged pictures are sought here."""
    model, verdict = outcome.model, outcome.model.scorer.verdict
    flagged = verdict.flagged(scores["test/p_value"], verdict.default_rate)
    if "test/nearest" in scores or not (model.scorer.detectors.remembers and flagged.any()):
        return scores
    found = model.outputs_of(("nearest",), outcome.encode(tested.select(flagged), "flagged"))
    return scores | {"test/nearest": found["nearest"][np.cumsum(flagged) - 1]}


def write(job: Job, outcome: Outcome, evaluated: Evaluated) -> dict[str, Any]:
    """Return the figures as metrics.json holds them."""
    metrics, scores, tested, _ = evaluated
    folder, dataset, history = job.folder, job.dataset, _history(job)["rows"]
    model, doubtful = outcome.model, list(_odd(dataset, outcome.left_out))
    if outcome.left_out:
        listed = {each.path for each in doubtful}
        wrong = _contradicted(outcome.left_out, dataset.class_names)
        doubtful += [each for each in wrong if each.path not in listed]
    if doubtful or outcome.left_out:
        metrics["train"]["doubtful_labels"] = len(doubtful)
        table = [list(row[:-1]) for row in (Doubtful._fields, *doubtful)]
        write_text(folder.doubtful, as_csv(table))
    save_arrays(folder.scores, scores)
    nearest = model.scorer.banked(outcome.fitted_on, job.config)
    lines = _progress(job, history, metrics)
    shown = evaluated._replace(scores=_with_nearest(scores, tested, outcome))
    config, path = job.config.to_dict(), from_here(folder.path)
    page = render_page(shown, config, dataset.reader, path, nearest, lines, doubtful)
    write_text(folder.report, page)
    write_text(folder.set_aside, as_csv(dataset.exclusions.table()))
    outliers = [remark for remark in dataset.exclusions if remark.reason == "outlier"]
    names = {"model": model.id, "nearest": model.nearest, "outliers": outliers}
    names["labels"] = [str(dataset.class_names[label]) for label in nearest.labels]
    write_json(folder.names, names | {"root": str(dataset.train.root or "")})
    if dataset.train.root:
        roles = {role: getattr(dataset, role).names for role in ("train", "holdout", "test")}
        write_json(folder.split, {role: names.tolist() for role, names in roles.items()})
    Events(folder.events, lines).close()
    metrics = metrics | {"files_sha256": folder.checksums()}
    write_json(folder.metrics, metrics)
    return metrics
