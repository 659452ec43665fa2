"""What each setting of the exits does to the paper's score, in short runs on CIFAR-10.

  python -m launch.exits --seeds=0,1

The runs are judged on held-out training images and generated shifts of them. No test or OOD image
has a say. Finished runs are reused.
"""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from launch.experiments import add_run_flags, settings_given
from turing_jax.config import Config, load_config, override, training_settings
from turing_jax.report.tables import as_markdown
from turing_jax.runtime.process import Parser, run_command, tune

SHORT = {
    **{"data.image_size": 16, "train.epochs": 2, "data.split_seed": 0, "gp.length_scale": 6},
    **{"data.ood": "", "data.test_limit": 64, "posthoc.detectors": "", "log.holdout_images": 0},
    "eval.batch_size": 128,
}
_RELEASE: dict[str, dict[str, Any]] = {
    "a linear last head": {"exits.last_head": "linear"},
    "an exit on the stem": {"exits.on_stem": True},
    "exits before the ReLU": {"model.before_relu": True},
    "Kaiming-normal convolutions": {"model.init": "kaiming"},
    "the last head among the inputs": {"exits.combine_last": True},
    "a cross-validated regression": {"exits.regression": "cv"},
    "a lone first switch ignored": {"exits.first_switch": False},
}
ROWS: dict[str, dict[str, Any]] = {
    "plain network, energy": {"method": "dnn"},
    "the text, at length scale 6": {},
    "length scale 1": {"gp.length_scale": 1},
    "length scale 3": {"gp.length_scale": 3},
    **_RELEASE,
    "all seven": {name: value for each in _RELEASE.values() for name, value in each.items()},
    "mean field 0": {"gp.mean_field": 0},
    "mean field 2500": {"gp.mean_field": 2500},
    "no layer norm": {"exits.layer_norm": False},
    "one window": {"exits.grid": 1},
    "one window, no layer norm": {"exits.grid": 1, "exits.layer_norm": False},
}
COLUMNS = ("accuracy", "shifts", "own errors", "variance alone")

_IMAGES_A_SHIFT = 250


def _outputs(config: Config, folder: Path) -> dict[str, np.ndarray]:
    """Of the hold-out's two halves, and of shifted copies of the second, by `part/output`."""
    from turing_jax import experiment, load
    from turing_jax.data.dataset import load_dataset
    from turing_jax.data.ood import SHIFTS, shifted
    from turing_jax.experiment.run_folder import save_arrays
    from turing_jax.heads.network import halves_of

    if not (path := folder / "holdout.npz").exists():
        experiment.run(config, folder)
        halves = halves_of(load_dataset(config).holdout)
        tuning, judged = (half.images[:] for half in halves)
        # Made at the network's size, since shrinking a picture would take most of a shift away.
        shifts = [(name, severity) for name in SHIFTS for severity in range(1, 6)]
        rows = np.resize(np.arange(len(judged)), (len(shifts), min(len(judged), _IMAGES_A_SHIFT)))
        changed = [shifted(judged[each], *shift) for each, shift in zip(rows, shifts, strict=True)]
        model, arrays = load(folder), {"labels": halves[1].labels}
        for part, pixels in ("tuning", tuning), ("judged", judged), ("shifted", np.vstack(changed)):
            arrays |= {f"{part}/{name}": v for name, v in model.outputs(pixels).items()}
        save_arrays(path, arrays)
    with np.load(path) as stored:
        return dict(stored)


def measure(config: Config, workdir: Path) -> list[float]:
    """Return `COLUMNS`. Rows that differ only after training share one network."""
    from turing_jax import metrics
    from turing_jax.posthoc import scores
    from turing_jax.runtime.storage import digest
    from turing_jax.serialization.saved_model import load_state

    folder = workdir / digest(training_settings(config))[:12]
    trained = override(override(load_config("cifar10_cpu"), SHORT), training_settings(config))
    found = _outputs(override(trained, {"data.name": config.data.name}), folder)
    method = replace(load_state(folder).description, config=config).build_method()

    def logits(part: str) -> Any:
        variances = found[f"{part}/exit_variances"][..., None]
        rescaled = (1 + trained.gp.mean_field * variances) / (1 + config.gp.mean_field * variances)
        return found[f"{part}/exit_logits"] * np.sqrt(rescaled)

    method.fit_holdout(logits("tuning").swapaxes(0, 1))
    weights = np.array(method.head_facts()["weight"])

    def score(part: str) -> np.ndarray:
        if not len(weights):
            return np.asarray(scores.energy(logits(part)[:, -1]))
        return np.asarray(scores.dempster_shafer(logits(part)))[:, : len(weights)] @ weights

    def variance(part: str) -> np.ndarray:
        return np.log(found[f"{part}/exit_variances"][:, :-1]).mean(1)

    wrong = found["judged/logits"].argmax(-1) != found["labels"]
    return [
        1 - wrong.mean(),
        metrics.detection(score("judged"), score("shifted"))["auroc"],
        metrics.error_detection(score("judged"), wrong)["auroc"],
        metrics.detection(variance("judged"), variance("shifted"))["auroc"]
        if len(weights)
        else np.nan,
    ]


def main() -> None:
    parser = Parser("launch.exits", __doc__)
    add_run_flags(parser, "runs/exits")
    parser.add_argument("rows", nargs="*", help="only these, by name")
    flags = parser.parse_args()
    if unknown := set(flags.rows) - set(ROWS):
        parser.error(f"there is no row {min(unknown)!r}; there are: {'; '.join(ROWS)}")
    tune(device_per_core=True)
    base, found = override(load_config("cifar10_cpu"), SHORT), defaultdict(list)
    for seed in flags.seeds or (0,):
        for name in flags.rows or ROWS:
            settings = settings_given(flags) | ROWS[name] | {"seed": seed}
            found[name].append(measure(override(base, settings), flags.workdir))
    body = [
        [name, *("-" if np.isnan(mean) else f"{mean:.3f}" for mean in np.mean(each, axis=0))]
        for name, each in found.items()
    ]
    print(as_markdown([["setting", *COLUMNS], *body]))


if __name__ == "__main__":
    run_command(main)
