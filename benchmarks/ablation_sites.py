"""What the guesses about a whole batch do, in `calibrate` and in the words on drift.

  python -m benchmarks.ablation_sites waste/ inspection/

It has the sets and splits of benchmarks.ablation, and no batch has labels.
"""

from typing import Any
from unittest import mock

import numpy as np
from flax import nnx

from benchmarks.ablation import draw
from benchmarks.ablation_sets import Case, cases, start
from benchmarks.photos import Set, joined, judged
from turing_jax.calibration import drift
from turing_jax.calibration.outliers import unknown_kind
from turing_jax.calibration.verdict import SCORE, HeadOutputs
from turing_jax.config import load_config
from turing_jax.data.samples import ExclusionLog, Images, Samples
from turing_jax.deploy import recalibration
from turing_jax.heads.forward import gathered
from turing_jax.heads.scorer import Scored, Scorer
from turing_jax.posthoc.neighbours import unit
from turing_jax.report.tables import as_markdown
from turing_jax.runtime.process import run_command

_SITE, _NEW, _RATE = 90, 25, 0.05  # ordinary pictures, and those of a new kind among them
_KIND, _GUESS, _BGR = "`unknown_kind`", "`seems_to_guess`", "`seems_bgr`"


def _held(scorer: Scorer, images: Set) -> Scored:
    found, rows = judged(scorer, images), np.arange(len(images.labels))
    samples = Samples(Images(images.pixels)).completed().replace(groups=rows, copies=rows)
    features = unit(found["features"])
    return Scored(samples, HeadOutputs.of(found), found | {"features": features})


def _flagged_after(scorer: Scorer, site: Set, tested: Set) -> list[float]:
    held, later, shares = _held(scorer, site), _held(scorer, tested), []
    new = unknown_kind(held.extra["features"], held.extra["evidence"], held.samples.groups)
    for each in (held, held.select(np.flatnonzero(~new))):
        verdict = nnx.clone(scorer.verdict)
        verdict.fit(each.without_outliers(ExclusionLog(), "").calibration_set())
        p_values = gathered(verdict.batches(later.head), len(later.samples))["p_value"]
        shares.append(verdict.flagged(p_values, _RATE).mean())
    return shares


def _refused(scorer: Scorer, images: Set) -> list[bool]:
    held = _held(scorer, images)
    with mock.patch.object(recalibration, "seems_to_guess", lambda *_: False):
        without = recalibration._is_lost(scorer.verdict, held)
    return [without, recalibration._is_lost(scorer.verdict, held)]


def _named_as_bgr(scorer: Scorer, given: Set, swapped: Set) -> list[bool]:
    """The guess: there is drift, and with red and blue swapped back, the pictures look ordinary."""
    found, other = judged(scorer, given), judged(scorer, swapped)
    evidence, usual = drift.bounded(found["evidence"]).mean(0), scorer.verdict.usual(_RATE)
    source = usual.drifted(evidence, found["flagged"].mean(), len(given.labels))
    calmer = (other[SCORE + "fused"] < found[SCORE + "fused"]).mean()
    return [False, source is not None and calmer > 0.8 and other["flagged"].mean() < 0.25]


def measure(case: Case, seed: int, noise: Set, bgr: Set) -> dict[tuple[str, str], list[Any]]:
    """Each figure without its guess, and with it."""
    sets, rng = draw(case, seed), np.random.default_rng(seed)
    scorer = case.bench.fit(sets.train)[0]
    site, rest = map(sets.test.select, np.split(rng.permutation(len(sets.test.labels)), [_SITE]))
    kind = rng.permutation(np.flatnonzero(sets.strays.labels == rng.choice(sets.strays.labels)))
    among, later = map(sets.strays.select, np.split(kind, [min(_NEW, len(kind) // 2)]))
    tested = sets.tested[case.changed_rows]
    rgb = case.pictures.select(case.changed_rows[tested])
    return {
        (_KIND, "a new kind flagged, after calibrating on some"): _flagged_after(
            scorer, joined([site, among]), later
        ),
        (_KIND, "ordinary flagged, after calibrating on none"): _flagged_after(scorer, site, rest),
        (_GUESS, "noise refused by `calibrate`"): _refused(scorer, noise),
        (_GUESS, "harmless changes refused"): _refused(scorer, sets.harmless),
        (_BGR, "BGR named as the cause of drift"): _named_as_bgr(scorer, bgr.select(tested), rgb),
    }


def main() -> None:
    flags, results = start("benchmarks.ablation_sites", __doc__), []
    for case in cases(flags.waste, flags.inspection, load_config("photos")):
        pixels, _, _, labels = case.pictures.select(case.changed_rows)
        noise = np.random.default_rng(0).integers(0, 256, pixels[:40].shape, np.uint8)
        sets = case.bench.of(noise, labels[:40]), case.bench.of(pixels[..., ::-1].copy(), labels)
        results += [measure(case, seed, *sets) for seed in range(flags.splits)]
    table = [["guess", "per cent", "without", "with", "standard error"]]
    for names in results[0]:
        values = 100 * np.array([each[names] for each in results], float)
        error = np.diff(values).std(ddof=1) / len(values) ** 0.5
        table.append([*names, *(f"{value:.1f}" for value in (*values.mean(0), error))])
    print(as_markdown(table))


if __name__ == "__main__":
    run_command(main)
