"""Layers that the verdict could have and does not, for benchmarks/ablation.py to measure."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from unittest import mock

import numpy as np
from PIL import Image

from benchmarks.photo_changes import Change, blurred, exposed, noisy, resaved
from benchmarks.photos import Bench, judged
from turing_jax.calibration import conformal, fused
from turing_jax.calibration.verdict import SCORE
from turing_jax.data.splits import Dataset
from turing_jax.grouping import firsts, group_sizes
from turing_jax.heads import kernel
from turing_jax.heads.forward import gathered
from turing_jax.heads.scorer import Scored, Scorer
from turing_jax.models.state import Arrays

_RATE, _PROBES = 0.05, 12
_HARMLESS: tuple[Change, ...] = (
    partial(resaved, quality=70),
    partial(exposed, factor=1.1),
    lambda p: p.resize([round(0.9 * n) for n in p.size]).resize(p.size, Image.Resampling.BILINEAR),
)
_RUINOUS = partial(noisy, levels=30), partial(blurred, radius=3.5), partial(exposed, factor=0.1)


def clipped(values: np.ndarray) -> np.ndarray:
    """To within three interquartile ranges of the quartiles, column by column."""
    low, high = np.quantile(values, [0.25, 0.75], axis=0)
    return values.clip(low - 3 * (high - low), high + 3 * (high - low))


@contextlib.contextmanager
def clipping() -> Iterator[None]:
    """The mix and the scales are fitted on clipped values."""
    mix, fit_scales = kernel._mix, fused.fit_scales

    def scales_of(evidence: np.ndarray, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        scales, left_out = fit_scales(clipped(evidence), groups)
        return scales, (left_out + (evidence - clipped(evidence)) / scales[1]).astype(np.float32)

    with (
        mock.patch.object(kernel, "_mix", lambda terms, classes: mix(clipped(terms), classes)),
        mock.patch.object(fused, "fit_scales", scales_of),
    ):
        yield


def fitted_gates(bench: Bench, dataset: Dataset) -> np.ndarray:
    """From changed copies of a few pictures, judged by exits that were solved without them.

    A gate lies 1.25 above all that is harmless. The exit that best shows a kind of ruin comes as
    near as 0.4, if it must to stay 1.3 below that.
    """
    train = dataset.train
    probes = np.argsort(train.hashes)[:_PROBES]
    rest = train.select(~np.isin(train.groups, train.groups[probes]))
    scorer, held = bench.solve(replace(dataset, train=rest))

    def early(change: Change) -> np.ndarray:
        copies = bench.of(map(change, map(Image.fromarray, train.images[probes])), probes)
        return judged(scorer, copies)["evidence"][:, :-1]

    ordinary = fused.fit_scales(held.head.raw_evidence, held.samples.groups)[1][:, :-1]
    usual = np.quantile(clipped(ordinary), 0.99, axis=0)
    calm = np.max([usual, *(np.quantile(early(each), 0.9, axis=0) for each in _HARMLESS)], axis=0)
    gates = calm + 1.25
    for least in (np.quantile(early(each), 0.1, axis=0) for each in _RUINOUS):
        best = (least - calm).argmax()
        gates[best] = np.clip(least[best] - 1.3, calm[best] + 0.4, gates[best])
    return gates


def add_relief(scorer: Scorer, held: Scored) -> None:
    """In place of the classes' own thresholds, lower the score of what may be of a class.

    It is for a class of 19 or more that would be flagged at 2.4 times the rate.
    """
    verdict, labels, groups = scorer.verdict, held.samples.labels, held.samples.groups
    found, classes = gathered(verdict.batches(held.head), len(labels)), labels.max() + 1
    scores, probabilities = found[SCORE + "fused"], found["probabilities"]

    def bound(values: np.ndarray, groups: np.ndarray, rate: float) -> float:
        ranked = conformal.group_quantiles(values, groups)
        return ranked[-np.clip(math.floor(rate * (len(ranked) + 1)), 1, len(ranked))]

    def excess(values: np.ndarray, rate: float) -> np.ndarray:
        means = np.bincount(labels, clipped(values)) / np.bincount(labels)
        members = [labels == each for each in range(classes)]
        tails = [bound(clipped(values[rows]), groups[rows], rate) for rows in members]
        own = np.maximum(tails, means + bound(values - means[labels], groups, rate))
        return own - bound(values, groups, _RATE)

    needy = (excess(scores, 2.4 * _RATE) > 0) & (group_sizes(labels[firsts(groups)])[1] >= 19)
    own = np.where(labels[:, None] == np.arange(classes), probabilities, np.nan)
    offsets, typical, lowered = np.zeros(classes), np.nanquantile(own, 0.2, 0).clip(0.02), scores
    for _ in range(3):
        offsets = needy * np.maximum(0, offsets + excess(lowered, _RATE))
        lowered = scores - np.asarray(fused.lowering(probabilities, offsets, typical))
    verdict.margins, verdict.lowering = Arrays(), Arrays(relief=offsets, typical=typical)
    verdict.state.put(calibration=conformal.group_quantiles(lowered, groups))


def restore_tail(scorer: Scorer, outliers: int) -> None:
    """Up to one in a hundred of those that set no threshold come back, as the highest score."""
    ranked = scorer.verdict.state["calibration"]
    tail = ranked[-1].repeat(min(outliers, len(ranked) // 100))
    scorer.verdict.state.put(calibration=np.r_[ranked, tail])
