"""Regenerate a table or figure of the paper. Finished runs are skipped, unfinished ones continue.

  python -m launch.paper table1 --dry-run     # list the commands
  python -m launch.paper table1 --small       # a rehearsal on a CPU
  python -m launch.paper figure6

Settings given as --set NAME=VALUE apply to every run.
"""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING

from launch.experiments import EXPERIMENTS, Job
from turing_jax.config import Config, evaluation_settings, load_config, override, validate
from turing_jax.runtime.process import Parser, run_command, tune
from turing_jax.runtime.storage import local_path

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def command(job: Job, workdir: Path) -> str:
    flags = [f"--config.{name}={value}" for name, value in job.settings.items()]
    start = ["python", "-m", "turing_jax.main", f"--config={job.config}"]
    return shlex.join([*start, f"--workdir={workdir / job.name}", *flags])


def _config(job: Job) -> Config:
    from turing_jax.models.backbones import backbone_of

    config = override(load_config(job.config), job.settings)
    validate(config)
    backbone_of(config)
    return config


def _is_finished(job: Job, workdir: Path) -> bool:
    from turing_jax.experiment.run_folder import RunFolder, read_run

    if not RunFolder(workdir / job.name).finished:
        return False
    return evaluation_settings(read_run(workdir / job.name)[0]) == evaluation_settings(_config(job))


def _fetch(configs: list[Config]) -> None:
    """Open each combination of sets once, which downloads what is missing."""
    from turing_jax.data.dataset import load_dataset
    from turing_jax.data.ood import load_ood

    for config in {(each.data.name, each.data.ood): each for each in configs}.values():
        load_ood(config, load_dataset(config))


def _spiral_figure(ensemble: Path, exits: Path) -> "Figure":
    from turing_jax import load
    from turing_jax.data.dataset import load_dataset
    from turing_jax.experiment.run_folder import read_run
    from turing_jax.report.paper_figures import spiral_maps, spiral_plane

    together, alone = (
        load(run, batch_size=4096).scores(spiral_plane()) for run in (ensemble, exits)
    )
    maps = {
        "Ensemble: total uncertainty": together["ensemble"],
        "Ensemble: disagreement": together["disagreement"],
        "Exits of one network: disagreement": alone["disagreement"],
    }
    train = load_dataset(read_run(exits)[0]).train
    return spiral_maps(maps, train.images[:], train.labels)


def collect(name: str, folders: list[Path], output: Path) -> None:
    import numpy as np

    from turing_jax.experiment.collation import read_runs, write_comparison
    from turing_jax.report import paper_figures

    runs = read_runs(folders, timed=name == "table4")
    print(write_comparison(runs, output))
    draw = {
        "figure2": lambda: paper_figures.accuracy_curves(runs),
        "figure5": lambda: paper_figures.surfaces(
            runs, [np.load(f / "scores.npz") for f in folders]
        ),
        "figure6": lambda: _spiral_figure(*folders),
    }
    if name in draw:
        draw[name]().savefig(output / f"{name}.png", dpi=100)
    print(f"\nWritten to {output}")


def main() -> None:
    parser = Parser("launch.paper", __doc__)
    parser.add_argument("experiment", choices=EXPERIMENTS)
    parser.add_argument("--small", action="store_true", help="tiny networks, one seed, few images")
    parser.add_argument(
        "--dry-run", action="store_true", help="print the unfinished runs' commands"
    )
    parser.add_argument(
        "--workdir", type=local_path, default=Path("runs/paper"), help="default: runs/paper"
    )
    parser.add_argument("--output", type=local_path, default=Path("tables"), help="default: tables")
    parser.add_argument(
        "--set", action="append", default=[], metavar="NAME=VALUE", help="a setting"
    )
    parser.add_argument(
        "--fetch", action="store_true", help="only download the unfinished runs' data"
    )
    flags = parser.parse_args()
    extra = dict(setting.partition("=")[::2] for setting in flags.set)
    jobs = [
        Job(j.name, j.config, j.settings | extra)
        for j in EXPERIMENTS[flags.experiment](flags.small)
    ]
    configs = [_config(job) for job in jobs]
    tune(device_per_core=True)
    if flags.fetch:
        pairs = zip(jobs, configs, strict=True)
        return _fetch([config for job, config in pairs if not _is_finished(job, flags.workdir)])
    for job, config in zip(jobs, configs, strict=True):
        if not _is_finished(job, flags.workdir):
            print(command(job, flags.workdir), flush=True)
            if not flags.dry_run:
                from turing_jax import experiment

                experiment.run(config, flags.workdir / job.name)
    if not flags.dry_run:
        output = flags.output / (flags.experiment + "-small" * flags.small)
        collect(flags.experiment, [flags.workdir / job.name for job in jobs], output)


if __name__ == "__main__":
    run_command(main)
