"""Make a model and a report from class folders, a folder of good examples, or a table.

  turing train pets/ runs/pets
  turing train pets/ runs/pets --add=reviewed.csv

Run it again after adding pictures: only the new ones are embedded, and the run keeps the sources
that were added before. Any setting is changed with --config.NAME=VALUE; --print-config lists them.
"""

import argparse
from pathlib import Path

from turing_jax.config import (
    PATCHES,
    PRETRAINED,
    READING,
    SOLVED,
    base_config,
    flatten,
    joined_sources,
    load_config,
    override,
)
from turing_jax.runtime.process import Parser, import_without, note, tune
from turing_jax.runtime.storage import local_path, read_json

_RECIPES = ("photos", "photos_large", "inspect", "pretrained")


def settings_in(parser: Parser, rest: list[str]) -> dict[str, str]:
    """Read the arguments that the parser left, which must all be --config.NAME=VALUE."""
    settings = {}
    while rest:
        flag, equals, value = rest.pop(0).partition("=")
        if not flag.startswith("--config."):
            parser.error(f"unknown argument {flag}")
        if not equals:
            value = rest.pop(0) if rest and not rest[0].startswith("--") else "true"
        settings[flag.removeprefix("--config.")] = value
    return settings


def parse(parser: Parser, arguments: list[str]) -> tuple[argparse.Namespace, dict[str, str]]:
    """Return the flags, and the settings that they change."""
    parser.add_argument("--print-config", action="store_true", help="list the settings and exit")
    parser.add_argument("--accelerator", action="store_true", help="refuse to run on a CPU")
    hosts = parser.add_argument_group("several processes")
    hosts.add_argument("--distributed", action="store_true", help="join a TPU slice or a Slurm job")
    hosts.add_argument(
        "--coordinator", metavar="HOST:PORT", help="elsewhere: where process 0 listens"
    )
    hosts.add_argument("--num-processes", type=int, help="with --coordinator: how many there are")
    hosts.add_argument("--process-id", type=int, help="with --coordinator: this one, from 0")
    flags, rest = parser.parse_known_args(arguments)
    if len({flags.coordinator is None, flags.num_processes is None, flags.process_id is None}) > 1:
        parser.error("--coordinator, --num-processes and --process-id go together")
    return flags, settings_in(parser, rest)


def _recipe_for(data: str, workdir: Path) -> str:
    """A run that exists keeps its recipe."""
    if (workdir / "config.json").is_file():
        stored = read_json(workdir / "config.json")
        begun = stored.get("method"), stored.get("model", {}).get("backbone")
        recipes = {name: load_config(name) for name in _RECIPES}
        same = [name for name, config in recipes.items() if config.method == begun[0]]
        exact = [name for name in same if recipes[name].model.backbone == begun[1]]
        return (exact or same or ["photos"])[0]
    from turing_jax.data.discovery.folders import is_mvtec

    if not is_mvtec(local_path(data)):
        return "photos"
    note(
        f"{data} has MVTec's layout, so the recipe is inspect, which looks for small defects; "
        "--config=photos judges whole objects"
    )
    return "inspect"


def main(arguments: list[str]) -> None:
    parser = Parser("turing train", __doc__)
    parser.add_argument("data", help="a folder, a CSV table, an .npz file, or a known set")
    parser.add_argument("workdir", nargs="?", help="the run's folder (default: runs/ and its name)")
    parser.add_argument(
        "--config", help="a recipe (default: photos, or inspect for MVTec's layout)"
    )
    parser.add_argument(
        "--add",
        action="append",
        metavar="SOURCE",
        help="a further folder or table to train on; may be repeated, and the last label wins",
    )
    parser.add_argument(
        "--forget", action="append", metavar="SOURCE", help="drop a source that was added before"
    )
    flags, settings = parse(parser, arguments)
    for name in ("add", "forget"):
        settings |= {f"data.{name}": joined_sources(vars(flags)[name])} if vars(flags)[name] else {}
    data = local_path(flags.data).resolve()
    flags.workdir = flags.workdir or Path("runs") / (data.name if data.is_dir() else data.stem)
    flags.config = flags.config or _recipe_for(flags.data, local_path(flags.workdir))
    start(flags, {"data.name": flags.data} | settings)


def _answers_of(workdir: Path) -> dict[str, str]:
    """How a run was told to read its data. Were it forgotten, a patient would be tested on."""
    record = workdir / "config.json"
    stored, usual = flatten(read_json(record) if record.is_file() else {}), base_config()
    return {name: stored[name] for name in READING if stored.get(name, usual[name]) != usual[name]}


def start(flags: argparse.Namespace, settings: dict[str, str]) -> None:
    workdir = local_path(flags.workdir or Path("runs") / Path(flags.config).stem)
    config = override(load_config(flags.config), _answers_of(workdir) | settings)
    if flags.print_config:
        print("\n".join(f"{name}={value}" for name, value in flatten(config).items()))
        return
    tune(device_per_core=True, whole_gpu=config.method not in (SOLVED, PATCHES, PRETRAINED))
    import_without("tensorboardX", "torch")  # which takes up to 0.5 GB
    from turing_jax.runtime.devices import is_writer, join, require_accelerator

    if flags.distributed or flags.coordinator:
        join(flags.coordinator, flags.num_processes, flags.process_id)
    if flags.accelerator:
        require_accelerator()

    from turing_jax import experiment
    from turing_jax.report.summary import summary

    metrics = experiment.run(config, workdir)
    if is_writer():
        print(f"{summary(metrics, str(workdir))}\n\nReport: {workdir / 'report.html'}")
