"""Regenerate a table or figure of the paper. Finished runs are skipped, unfinished ones continue.

  python -m launch.paper table1 --dry-run     # list the commands
  python -m launch.paper table1 --small       # a rehearsal on a CPU
  python -m launch.paper figure6

A setting given as --set NAME=VALUE applies to every run. If the experiment varies it, as Table 1
does the backbone, the given value takes the place of all the others.
"""

import shlex
import statistics
from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from launch.experiments import (
    EXPERIMENTS,
    SEVERITIES,
    Job,
    Plan,
    add_run_flags,
    jobs_of,
    settings_given,
)
from turing_jax.config import Config, evaluation_settings, items, load_config, override
from turing_jax.kinds import check_config
from turing_jax.runtime.process import Parser, run_command, tune
from turing_jax.runtime.storage import local_path, read_json

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from turing_jax.report.comparison import Run


def command(job: Job, workdir: Path) -> str:
    flags = [f"--config.{name}={value}" for name, value in job.settings.items()]
    start = ["python", "-m", "turing_jax.main", f"--config={job.config}"]
    return shlex.join([*start, f"--workdir={workdir / job.name}", *flags])


def _config(job: Job) -> Config:

    config = override(load_config(job.config), job.settings)
    check_config(config)
    return config


def _is_finished(job: Job, workdir: Path) -> bool:
    from turing_jax.experiment.provenance import code_digest, code_record
    from turing_jax.experiment.run_folder import RunFolder, read_run

    folder, config = RunFolder(workdir / job.name), _config(job)
    if not folder.finished:
        return False
    scored_by = code_digest(read_json(folder.metrics).get("code", {}))
    same = evaluation_settings(read_run(folder.path)[0]) == evaluation_settings(config)
    return same and scored_by == code_digest(code_record(config))


def _fetch(configs: list[Config]) -> None:
    """Open each combination of sets once, which downloads what is missing."""
    from turing_jax.data.dataset import load_dataset, load_ood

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


def with_the_better_penalty(runs: list["Run"]) -> list["Run"]:
    """Appendix B.3 reports DUQ's more accurate penalty. Here the hold-out decides, not the test."""

    def task(run: "Run") -> tuple[str, str]:
        return run.config.data.name, run.config.model.backbone

    accuracies: dict[Any, dict[float, list[float]]] = defaultdict(lambda: defaultdict(list))
    for run in runs:
        if run.config.method == "duq":
            accuracy = run.metrics["verdict"]["calibration_accuracy"]
            accuracies[task(run)][run.config.duq.penalty].append(accuracy)
    chosen = {}
    for key, found in accuracies.items():
        means = {weight: statistics.mean(each) for weight, each in found.items()}
        chosen[key] = max(means, key=means.__getitem__)
        if len(means) > 1:
            listed = ", ".join(f"{mean:.3f} at {weight:g}" for weight, mean in means.items())
            print(f"DUQ on {key[1]} takes the penalty {chosen[key]:g}; hold-out accuracy {listed}")
    return [r for r in runs if r.config.method != "duq" or r.config.duq.penalty == chosen[task(r)]]


def collect(name: str, plan: Plan, folders: list[Path], output: Path) -> None:
    import numpy as np

    from launch import figures as paper_figures
    from turing_jax.experiment.compare_runs import read_runs, write_comparison

    runs = with_the_better_penalty(read_runs(folders, timed=name == "table4")) if folders else []
    if runs:
        print(write_comparison(runs, output))
    draw = {
        "figure2": lambda: paper_figures.accuracy_curves(runs),
        "figure4": lambda: paper_figures.class_distributions(
            plan.axis("data.imbalance", SEVERITIES)
        ),
        "figure5": lambda: paper_figures.surfaces(
            runs, [np.load(f / "scores.npz") for f in folders]
        ),
        "figure6": lambda: _spiral_figure(*folders[:2]),
    }
    if name in draw:
        output.mkdir(parents=True, exist_ok=True)
        draw[name]().savefig(output / f"{name}.png", dpi=100)
    print(f"\nWritten to {output}")


def main() -> None:
    def weights(text: str) -> list[float]:
        return [float(weight) for weight in items(text)]

    parser = Parser("launch.paper", __doc__)
    parser.add_argument("experiment", choices=EXPERIMENTS)
    parser.add_argument("--small", action="store_true", help="tiny networks, one seed, few images")
    parser.add_argument(
        "--dry-run", action="store_true", help="print the unfinished runs' commands"
    )
    add_run_flags(parser, "runs/paper")
    parser.add_argument("--output", type=local_path, default=Path("tables"), help="default: tables")
    parser.add_argument(
        "--duq-penalties",
        type=weights,
        default=(),
        help="train DUQ with each, such as 0.5,0, and report the more accurate",
    )
    parser.add_argument(
        "--fetch", action="store_true", help="only download the unfinished runs' data"
    )
    flags = parser.parse_args()
    plan = Plan(flags.small, flags.seeds, settings_given(flags), flags.duq_penalties)
    jobs = jobs_of(flags.experiment, plan)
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
        collect(flags.experiment, plan, [flags.workdir / job.name for job in jobs], output)


if __name__ == "__main__":
    run_command(main)
