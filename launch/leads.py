"""Two ways to a better score from trained exits, neither of which trains anything.

  python -m launch.leads runs/turing0 runs/turing1

The first takes each exit's variance from its pooled features at length 1, before the trained layer.
Its forms are judged on held-out training images and generated shifts of them, so that no test or
OOD image has a say. The second normalises SVHN by its own statistics, as the authors' release does.
"""

from pathlib import Path
from typing import Any

import numpy as np
from flax import nnx

from turing_jax import load, metrics
from turing_jax.data.dataset import load_dataset, load_ood
from turing_jax.data.ood import SHIFTS, shifted
from turing_jax.data.samples import Images, channel_moments
from turing_jax.experiment.run_folder import read_run
from turing_jax.grouping import limit
from turing_jax.heads.forward import Batch, BatchedForward
from turing_jax.heads.network import halves_of
from turing_jax.methods.turing.network import mixed_pool
from turing_jax.models.layers import normalise
from turing_jax.posthoc import scores
from turing_jax.posthoc.neighbours import unit
from turing_jax.report.tables import as_markdown
from turing_jax.runtime.devices import local_mesh
from turing_jax.runtime.process import Parser, run_command, tune

_FITTED_ON, _IMAGES_A_SHIFT, _RIDGE = 5000, 100, 1e-3


class Exits(nnx.Module):
    def __init__(self, method: Any, moments: Any) -> None:
        self.method, self.moments = method, moments

    def __call__(self, pixels: Any) -> dict[str, Any]:
        outputs, method = self.method(normalise(pixels, *self.moments)), self.method
        maps = [outputs.stages[method.stage_names[at]] for at in method.positions]
        windows = [mixed_pool(x, 0.5).reshape(x.shape[0], -1) for x in maps]
        found = {f"windows{at}": unit(x) for at, x in enumerate(windows)}
        found |= {f"means{at}": unit(x.mean((1, 2))) for at, x in enumerate(maps)}
        energies = [scores.energy(head.logits) for head in outputs.heads[:-1]]
        found |= {f"energy{at}": each for at, each in enumerate(energies)}
        return found | {
            "turing": method.scores(outputs)["turing"],
            "class": outputs.logits.argmax(-1),
        }

    def of(self, pixels: np.ndarray) -> Batch:
        exits = range(len(self.method.positions))
        names = [f"{kind}{at}" for kind in ("windows", "means", "energy") for at in exits]
        return BatchedForward(self, [*names, "turing", "class"], 100, local_mesh())(Images(pixels))


def _forms(train: Batch, sets: list[Batch], exits: int) -> dict[str, list[np.ndarray]]:
    """Each form's scores of each set. Every term is standardised on the first set."""

    def standardised(values: list[np.ndarray]) -> list[np.ndarray]:
        return [(each - values[0].mean()) / values[0].std() for each in values]

    def log_variances(name: str) -> list[np.ndarray]:
        x = train[name].astype(float)
        inverse = np.linalg.inv(x.T @ x + _RIDGE * np.eye(x.shape[1]))
        return [np.log((each[name] @ inverse * each[name]).sum(1)) for each in sets]

    def mean_of(terms: list[list[np.ndarray]]) -> list[np.ndarray]:
        return standardised(
            [np.mean(each, 0) for each in zip(*map(standardised, terms), strict=True)]
        )

    energy = mean_of([[each[f"energy{at}"] for each in sets] for at in range(exits // 2, exits)])
    forms = {"`turing`": [each["turing"] for each in sets], "the deeper exits' energy": energy}
    for pooling in ("windows", "means"):
        variance = mean_of([log_variances(f"{pooling}{at}") for at in range(exits)])
        forms[f"variance of {pooling}"] = variance
        forms[f"variance of {pooling}, and that energy"] = mean_of([variance, energy])
    return forms


def measure(run: Path) -> dict[str, list[float]]:
    config, model = read_run(run)[0], load(run)
    dataset, description = load_dataset(config), model.description
    exits = Exits(model.scorer.head.method, (description.mean, description.std))  # type: ignore[attr-defined]
    held = halves_of(dataset.holdout)[1]
    shifts = [(name, severity) for name in SHIFTS for severity in range(1, 6)]
    rows = np.resize(np.arange(len(held)), (len(shifts), _IMAGES_A_SHIFT))
    changed = np.vstack(
        [shifted(held.images[at], *each) for at, each in zip(rows, shifts, strict=True)]
    )
    train = exits.of(dataset.train.images[limit(len(dataset.train), _FITTED_ON)])
    sets = [exits.of(held.images[:]), exits.of(changed)]
    wrong, found = sets[0]["class"] != held.labels, {}
    for name, (inside, outside) in _forms(train, sets, len(exits.method.positions)).items():
        aurocs = metrics.detection(inside, outside), metrics.error_detection(inside, wrong)
        found[name] = [each["auroc"] for each in aurocs]
    svhn = load_ood(config, dataset)["svhn"][0].samples.images
    inside = exits.of(dataset.test.images[:])["turing"]
    by = {"the training set's": exits.moments, "its own": channel_moments(svhn)}
    for name, moments in by.items():
        outside = Exits(exits.method, moments).of(svhn[:])["turing"]
        found[f"`turing` against SVHN, by {name} statistics"] = [
            metrics.detection(inside, outside)["auroc"]
        ]
    return found


def main() -> None:
    parser = Parser("launch.leads", __doc__)
    parser.add_argument("runs", nargs="+", type=Path, help="finished runs of cifar10_cpu")
    runs = parser.parse_args().runs
    tune(device_per_core=True)
    found, table = list(map(measure, runs)), [["AUROC, for each run", "shifts", "own errors"]]
    for name in found[0]:
        cells = [
            ", ".join(f"{v:.3f}" for v in column)
            for column in zip(*(each[name] for each in found), strict=True)
        ]
        table.append([name, *cells, *[""] * (2 - len(cells))])
    print(as_markdown(table))


if __name__ == "__main__":
    run_command(main)
