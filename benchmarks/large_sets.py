"""Whether `turing train` and `predict --ray` keep up with many pictures. Run it when idle.

  python -m benchmarks.large_sets training scratch/
  python -m benchmarks.large_sets ray scratch/ --model=runs/cifar10_cpu

The pictures are made up, and written into the folder. One in a hundred is a mirrored copy.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps
from safetensors.numpy import save_file

from benchmarks.workers import megabytes
from tests.helpers import vit_weights
from turing_jax.report.tables import Table, as_markdown
from turing_jax.runtime.process import Parser, run_command

_CLASSES, _COPY_EVERY = 10, 100


def _pictures(folder: Path, count: int) -> Path:
    if (folder := folder / str(count)).exists():
        return folder
    rng = np.random.default_rng(0)
    looks = rng.integers(0, 100, (_CLASSES, 9, 9, 3))
    for label in range(_CLASSES):
        (folder / str(label)).mkdir(parents=True)
        for number in range(count // _CLASSES):
            if number % _COPY_EVERY != 1:
                coarse = np.uint8(looks[label] + rng.integers(0, 156, (9, 9, 3)))
                picture = Image.fromarray(coarse).resize((64, 64), Image.Resampling.BICUBIC)
            picture = ImageOps.mirror(picture)
            picture.save(folder / str(label) / f"{number}.jpg", quality=90)
    return folder


def _command(folder: Path, *arguments: object) -> tuple[float, float]:
    """Its seconds, and its peak memory in MB. It has a cache of its own."""
    line, start = (
        [sys.executable, "-m", "turing_jax.commands.cli", *map(str, arguments)],
        time.time(),
    )
    environment = os.environ | {"XDG_CACHE_HOME": str(folder.absolute() / "cache")}
    with (folder / "log.txt").open("a") as log:
        process = subprocess.Popen(line, env=environment, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"the command failed; see {log.name}")
    return time.time() - start, megabytes(usage)


def training(flags: argparse.Namespace) -> Table:
    table, weights = (
        [["pictures", "seconds", "peak MB", "copies found"]],
        flags.folder / "vit.safetensors",
    )
    save_file(vit_weights(flags.width), weights)
    settings = {
        "model.pretrained": weights,
        "model.width": flags.width,
        "data.image_size": flags.side,
    }
    for count in flags.counts:
        given, run = _pictures(flags.folder, count), flags.folder / f"run{count}"
        more = [f"--config.{name}={value}" for name, value in settings.items()]
        seconds, peak = _command(flags.folder, "train", given, run, *more)
        copies = json.loads((run / "metrics.json").read_text())["set_aside"]["training"]["copy"]
        table.append(
            [str(count), f"{seconds:.0f}", f"{peak:.0f}", f"{copies} of {count // _COPY_EVERY}"]
        )
    return table


def ray(flags: argparse.Namespace) -> Table:
    from pyarrow.parquet import read_table

    count, table = flags.counts[0], [["", "seconds", "images/s", "rows that agree"]]
    given, first = _pictures(flags.folder, count), None
    for title, more in {"one process": [], "two workers": ["--ray", "--workers=2"]}.items():
        output = flags.folder / f"{title}.parquet"
        seconds, _ = _command(
            flags.folder, "predict", f"--model={flags.model}", f"--output={output}", *more, given
        )
        rows = read_table(output).to_pydict()
        first = first or rows
        same = np.isclose(rows["uncertainty"], first["uncertainty"], rtol=1e-4, atol=1e-4)
        for name in ("path", "prediction", "flagged"):
            same &= np.equal(rows[name], first[name])
        table.append(
            [title, f"{seconds:.1f}", f"{count / seconds:.0f}", f"{same.sum()} of {count}"]
        )
    return table


def main() -> None:
    sections = {each.__name__: each for each in (training, ray)}
    parser = Parser("benchmarks.large_sets", __doc__)
    parser.add_argument("section", choices=sections)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--counts", type=int, nargs="+", default=[20_000, 200_000])
    parser.add_argument("--model", help="for ray")
    parser.add_argument("--width", type=int, default=64, help="of the miniature backbone")
    parser.add_argument("--side", type=int, default=56, help="of the pictures that it takes")
    flags = parser.parse_args()
    flags.folder.mkdir(parents=True, exist_ok=True)
    print(as_markdown(sections[flags.section](flags)))


if __name__ == "__main__":
    run_command(main)
