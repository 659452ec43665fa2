"""Whether the three stated rates hold where the rows come in named groups of near-identical ones.

  python -m benchmarks.groups

Each draw fits a model on simulated embeddings, and calibrates it again on as many other groups.
Both are then judged on so many fresh groups that their own rates are known closely.
"""

import contextlib
import io
import warnings

import numpy as np

import turing_jax
from turing_jax.report.tables import as_markdown
from turing_jax.runtime.process import Parser, run_command

ERROR_RATE, COVERAGE, _CLASSES, _DIMS = 0.1, 0.9, 3, 16


def _groups(rng: np.random.Generator, count: int, largest: int) -> tuple[np.ndarray, ...]:
    """The classes overlap, so that about one prediction in seven is wrong."""
    labels, sizes = rng.integers(0, _CLASSES, count), rng.integers(1, largest + 1, count)
    centres = 2.5 * np.eye(_DIMS)[labels] + rng.standard_normal((count, _DIMS))
    groups = np.arange(count).repeat(sizes)
    return (
        centres[groups] + 0.15 * rng.standard_normal((len(groups), _DIMS)),
        labels[groups],
        groups,
    )


def draw(seed: int, groups: int = 100, fresh: int = 10_000) -> np.ndarray:
    """For the fitted and the recalibrated model: flagged, rate exceeded, accepted, covered."""
    rng, rows = np.random.default_rng(seed), []
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
        x, y, names = _groups(rng, groups, 20)
        fitted = turing_jax.fit_features(x, y, {"posthoc.detectors": ""}, groups=names)
        fitted.batch_size = 256
        x, y, names = _groups(rng, groups, 20)
        models, (x, y, _) = (fitted, fitted.calibrate(x, y, groups=names)), _groups(rng, fresh, 1)
        for model in models:
            found = model.predict(x, error_rate=ERROR_RATE, coverage=COVERAGE)
            accepted = found.decision == "accept"
            exceeded = (found.prediction != y)[accepted].sum() > ERROR_RATE * accepted.sum()
            covered = found.candidates[np.arange(fresh), y].mean()
            rows.append([found.flagged.mean(), exceeded, accepted.mean(), covered])
    return np.array(rows)


def main() -> None:
    parser = Parser("benchmarks.groups", __doc__)
    parser.add_argument("--draws", type=int, default=200)
    parser.add_argument("--groups", type=int, default=100)
    flags = parser.parse_args()
    means = np.mean([draw(seed, flags.groups) for seed in range(flags.draws)], axis=0)
    table = [["", "flagged at 5%", "error rate of 10% exceeded", "accepted", "coverage of 90%"]]
    for name, row in zip(("fit_features", "calibrate"), means, strict=True):
        table.append([name, *(f"{value:.1%}" for value in row)])
    print(as_markdown(table))


if __name__ == "__main__":
    run_command(main)
