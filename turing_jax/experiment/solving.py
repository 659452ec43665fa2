"""The stages of solved exits: embed each picture once, solve, and judge."""

import numpy as np

from turing_jax.data import copies
from turing_jax.data.dataset import Part
from turing_jax.deploy.assessment import shown
from turing_jax.experiment.job import Job, Outcome, shown_together
from turing_jax.models.backbones import load_weights
from turing_jax.posthoc.solved_exits import LeftOut
from turing_jax.report.galleries import Doubtful
from turing_jax.runtime.devices import local_mesh
from turing_jax.runtime.spill import in_pieces
from turing_jax.scoring import fitting
from turing_jax.scoring.embedding import Embeddings
from turing_jax.scoring.evaluation import Judge
from turing_jax.scoring.solved import SolvedScorer


def _grouping(parts: list[Part], name: str) -> copies.Grouping:
    if getattr(parts[0], name) is None:
        return np.arange(sum(map(len, parts)))
    return copies.grouped_by(np.concatenate([getattr(part, name) for part in parts]).tolist())


def _doubtful(job: Job, parts: list[Part], left_out: LeftOut, labels: np.ndarray) -> list[Doubtful]:
    """The images whose left-out prediction contradicts their label, the clearest case first."""
    _, belief, prediction = left_out.findings
    wrong = np.flatnonzero(prediction != labels)
    margins, pairs = np.empty(len(wrong)), np.c_[prediction, labels][wrong]
    for rows, logits in in_pieces(belief[wrong]):
        predicted, given = np.take_along_axis(logits, pairs[rows], 1).T
        margins[rows] = predicted - given
    order, names = np.argsort(-margins, kind="stable"), job.dataset.class_names
    item = shown_together(parts, wrong[order])
    return [
        Doubtful(*item(rank), names[labels[row]], names[prediction[row]], float(margin))
        for rank, (row, margin) in enumerate(zip(wrong[order], margins[order], strict=True))
    ]


def solve(job: Job) -> Outcome:
    config, dataset = job.config, job.dataset
    scorer = SolvedScorer(job.description, job.backbone)
    assert scorer.embedder is not None
    load_weights(config, [scorer.embedder.backbone])
    embed = Embeddings(scorer.embedder, job.description.image_shape, config.eval.batch_size)
    parts = [part for part in (dataset.train, dataset.holdout) if len(part)]
    labels = np.concatenate([part.labels for part in parts])
    left_out = fitting.fit_solved(
        scorer,
        np.concatenate([embed(part.images) for part in parts]),
        labels,
        config,
        _grouping(parts, "copies"),
        _grouping(parts, "groups"),
        embed(dataset.ordinary) if dataset.ordinary else None,
    )
    judge, test = Judge(scorer, config.eval.batch_size, local_mesh(), embed), dataset.test
    if len(test):
        judged = (
            judge(test.images, "test", test.labels),
            test.labels,
            shown(test.images, test.paths),
        )
    else:
        rows = np.flatnonzero(left_out.fair)
        fair = LeftOut(left_out.findings.select(rows), left_out.remoteness[rows], rows)
        judged = judge.left_out(fair, labels[rows]), labels[rows], shown_together(parts, rows)
    doubtful = _doubtful(job, parts, left_out, labels)
    return Outcome(job.model(scorer, parts), parts, judge, *judged, not len(test), doubtful)
