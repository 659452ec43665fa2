"""Filling in a scorer from training and hold-out images. No test or OOD image is read."""

import warnings
from collections import deque
from collections.abc import Iterator

import numpy as np
from jax.sharding import Mesh

from turing_jax.config import Config
from turing_jax.data import copies
from turing_jax.data.dataset import Dataset, Part
from turing_jax.data.images import Images
from turing_jax.data.splits import by_group, limit
from turing_jax.posthoc import conformal
from turing_jax.posthoc.covariance import Precision
from turing_jax.posthoc.density import Moments
from turing_jax.posthoc.solved_exits import LeftOut
from turing_jax.posthoc.temperature import fit_temperature
from turing_jax.posthoc.verdict import Findings, Verdict
from turing_jax.runtime.devices import local_mesh
from turing_jax.scoring.inference import Batch, Pass, gathered
from turing_jax.scoring.scorer import Scorer
from turing_jax.scoring.solved import SolvedScorer

_FEWEST_TO_FIT_ON = 8
_FEWEST_TO_SPARE = 100  # with fewer calibration images, the temperature needs them too
_MOST_HEAD_LOGITS = 2**24
_FARTHEST_COPY = 0.6  # where two unrelated embeddings lie about 1.4 apart
_ROWS_AT_ONCE = 1024


def _fit_training_set(scorer: Scorer, dataset: Dataset, config: Config, mesh: Mesh) -> None:
    """Covariances, densities and detectors, in memory that does not grow with the set."""
    train, heads, panel = dataset.train, list(scorer.gp_heads().values()), scorer.detectors
    precisions = [Precision(head.phases.shape[0], head.ridge) for head in heads]
    moments = [Moments(len(dataset.class_names)) for _ in scorer.densities]
    needs = {need: f"detectors/{need}" for need in sorted(panel.needs - {"head"})}
    run = Pass(scorer, ["phi", "statistics", *needs.values()], config.eval.batch_size, mesh)

    def summed() -> Iterator[tuple[slice, Batch]]:
        for rows, batch in run.batches(train.images, "fitting"):
            for precision, phi in zip(precisions, batch["phi"], strict=True):
                precision.add(phi)
            for sums, statistics in zip(moments, batch["statistics"], strict=True):
                sums.add(statistics, train.labels[rows])
            yield rows, batch

    def for_detectors(batch: Batch) -> Batch:
        given = {need: batch[name] for need, name in needs.items()}
        return given | {"last_layer": {"inputs": given.get("last_layer")} | scorer.last_layer()}

    def fit_detectors(batches: Iterator[tuple[slice, Batch]]) -> None:
        given = ((rows, for_detectors(batch)) for rows, batch in batches)
        panel.fit(given, train.labels, config.posthoc.bank_size)

    # A GP's logits shrink by a variance that this pass has yet to fit, so detectors that learn
    # from logits get a second one.
    twice = bool(heads) and panel.learns_from("logits")
    if twice:
        deque(summed(), maxlen=0)
    else:
        fit_detectors(summed())
    for head, precision in zip(heads, precisions, strict=True):
        head.set_covariance_root(precision.covariance_root())
    for density, sums in zip(scorer.densities, moments, strict=True):
        density.put(**sums.fit()._asdict())
    if twice:
        run.refresh()
        fit_detectors(run.batches(train.images, "detectors"))


def _halves(dataset: Dataset) -> tuple[Part, Part]:
    """Return the hold-out images that fit things, and those that only calibrate."""
    held = dataset.holdout.distinct()
    halves = by_group(
        held.labels, held.groups, lambda y: np.split(np.arange(len(y)), [len(y) // 2])
    )
    if len(halves[0]) >= _FEWEST_TO_FIT_ON:
        return held.select(halves[0]), held.select(halves[1])
    warnings.warn(
        f"the hold-out has only {len(held)} images, so training images weight the scores",
        stacklevel=2,
    )
    return dataset.train.select(limit(len(dataset.train), 1000)), held


def _warn_if_few(verdict: Verdict) -> None:
    if message := conformal.raised_rate(verdict.calibration_size):
        warnings.warn(message, stacklevel=3)


def fit(scorer: Scorer, dataset: Dataset, config: Config, mesh: Mesh) -> None:
    """Fill in a trained network's scorer."""
    _fit_training_set(scorer, dataset, config, mesh)
    fitting, calibrating = _halves(dataset)
    verdict, posthoc = scorer.verdict, config.posthoc
    run = Pass(scorer, (*Findings._fields, "head_logits", "logits"), config.eval.batch_size, mesh)
    most = max(256, _MOST_HEAD_LOGITS // (len(scorer.method.heads()) * len(dataset.class_names)))
    fitting = fitting.select(np.arange(min(most, len(fitting))))
    outputs = run(fitting.images, "hold-out")
    scorer.method.fit_holdout(outputs["head_logits"].swapaxes(0, 1))
    verdict.fit_scales(outputs["raw_evidence"])
    if posthoc.temperature:
        scorer.scaling.put(temperature=[fit_temperature(outputs["logits"], fitting.labels)])

    def findings(images: Images) -> Findings:
        kept = (
            (rows, {name: batch[name] for name in Findings._fields})
            for rows, batch in run.batches(images, "calibrating")
        )
        return Findings.of(gathered(kept, len(images)))

    run.refresh()
    if posthoc.temperature or len(dataset.train) < posthoc.temperature_below:
        held = dataset.holdout.distinct()
        if len(calibrating) >= _FEWEST_TO_SPARE:
            verdict.fit_temperature(Findings.of(outputs), fitting.labels)
        elif len(held):
            verdict.fit_temperature(findings(held.images), held.labels)
    found = findings(calibrating.images) if len(calibrating) else None
    if dataset.ordinary and len(dataset.ordinary) > len(calibrating):
        verdict.calibrate(findings(dataset.ordinary).raw_evidence)
    elif found:
        verdict.calibrate(found.raw_evidence)
    if found:
        verdict.record(found, calibrating.labels)
    _warn_if_few(verdict)


def fit_solved(
    scorer: SolvedScorer,
    embeddings: np.ndarray,
    labels: np.ndarray,
    config: Config,
    same: copies.Grouping,
    groups: copies.Grouping,
    ordinary: np.ndarray | None = None,
) -> LeftOut:
    """Solve the exits, and calibrate on each row's left-out values.

    `same` groups the copies that are known, and `groups` all that must be left out together.
    """
    parts = scorer.split(embeddings)
    same = copies.near_copies(scorer.exits.scale(parts)[-1], labels, same, _FARTHEST_COPY)
    settings = config.solved.to_dict() | {"seed": config.seed}
    left_out = scorer.exits.fit(parts, labels, copies.merged(same, groups), **settings)
    findings = left_out.findings

    def batches() -> Iterator[tuple[slice, Batch]]:
        for start in range(0, len(labels), _ROWS_AT_ONCE):
            rows = slice(start, start + _ROWS_AT_ONCE)
            features = scorer.features([part[rows] for part in parts])
            yield rows, {"features": features, "logits": np.asarray(findings.belief[rows])}

    scorer.detectors.fit(batches(), labels, config.posthoc.bank_size)
    # Any one of a set of copies stands for it, or they would count as independent images.
    order = np.random.default_rng([config.seed, 8]).permutation(np.flatnonzero(left_out.fair))
    rows = order[np.sort(copies.firsts(same[order]))]
    evidence = findings.raw_evidence[rows]
    if ordinary is not None:
        run = Pass(scorer, ["raw_evidence"], config.eval.batch_size, local_mesh())
        evidence = np.concatenate([evidence, run(ordinary)["raw_evidence"]])
    chosen = findings.select(rows)
    scorer.verdict.fit_scales(evidence)
    scorer.verdict.fit_and_calibrate(evidence)
    scorer.verdict.fit_temperature(chosen, labels[rows])
    scorer.verdict.record(chosen, labels[rows])
    _warn_if_few(scorer.verdict)
    return left_out
