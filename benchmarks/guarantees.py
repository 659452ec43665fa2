"""Whether `--error-rate` and `--coverage` hold, over random splits of a model's real scores.

  python -m benchmarks.guarantees runs/turing --calibration 2500 --error-rate 0.02

It splits the run's test images, or its left-out values if it has no test split.
"""

from pathlib import Path

import numpy as np

import turing_jax
from turing_jax.calibration import conformal
from turing_jax.calibration.conformal import RISK, Labelled, acceptance, least_probabilities
from turing_jax.data.dataset import load_dataset
from turing_jax.experiment.run_folder import read_run
from turing_jax.runtime.process import Parser, run_command, tune

_COVERAGE, _FOR_COVERAGE = 0.9, 500


def report(held: Labelled, size: int, error_rate: float, splits: int) -> str:
    """The images stand for the population: each calibration set is drawn from them with
    replacement, so that the true error of any threshold is known exactly."""
    doubt, wrong, truth, p_value, _ = held
    rng, rows = np.random.default_rng(0), []
    for _ in range(splits):
        drawn = rng.integers(0, len(doubt), size)
        as_low = np.searchsorted(np.sort(p_value[drawn]), p_value, "right")
        kept = ~conformal.flagged((1 + as_low) / (1 + size), size, 0.05)
        used = drawn[kept[drawn]]
        taken = kept & (doubt < acceptance(doubt[used], wrong[used], error_rate)[0])
        order = rng.permutation(len(doubt))
        own = Labelled(*(column[order[:_FOR_COVERAGE]] for column in held))
        least = least_probabilities(own, int(held.label.max()) + 1, _COVERAGE)
        covered = truth >= least[held.label.astype(int)]
        exceeded = wrong[taken].sum() > error_rate * taken.sum()
        rows.append([taken.mean(), exceeded, covered[order[_FOR_COVERAGE:]].mean()])
    accepted, exceeded, covered = np.mean(rows, axis=0)
    return (
        f"{splits} calibration sets of {size} from {len(doubt)} images, error rate {error_rate:g}: "
        f"{accepted:.1%} accepted; the rate exceeded in {exceeded:.1%} ({RISK:.0%} is "
        f"allowed). Coverage from {_FOR_COVERAGE} images at {_COVERAGE:.0%}: {covered:.2%}"
    )


def main() -> None:
    parser = Parser("benchmarks.guarantees", __doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--calibration", type=int, default=2500)
    parser.add_argument("--error-rate", type=float, nargs="+", default=[0.02])
    parser.add_argument("--splits", type=int, default=1000)
    flags = parser.parse_args()
    tune(device_per_core=True)
    model, dataset = turing_jax.load(flags.run), load_dataset(read_run(flags.run)[0])
    part = dataset.test if len(dataset.test) else dataset.train
    part = part.select(np.random.default_rng(0).permutation(len(part)))
    found = model.predict(part.images[:])
    truth = found.probabilities[np.arange(len(part)), part.labels]
    wrong = found.class_index != part.labels
    held = Labelled(1 - found.confidence, wrong, truth, found.p_value, part.labels)
    held = held if len(dataset.test) else model.scorer.verdict.labelled_images()
    for error_rate in flags.error_rate:
        print(report(held, flags.calibration, error_rate, flags.splits))


if __name__ == "__main__":
    run_command(main)
