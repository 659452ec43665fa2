"""Time the product beside PyTorch, and print Markdown tables. Run it on an idle machine.

  make bench
  make bench ARGS="training --backbones resnet20"

On a GPU, first install the extra `cuda12` into .venv, and make one GPU visible.
"""

import argparse
import os
import platform
import tempfile
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.workers import Worker
from turing_jax.report.tables import Table, as_markdown
from turing_jax.runtime.process import Parser, run_command

BATCH_SIZE = 128


def alternate(rivals: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, np.ndarray]:
    # Every worker imports this module, and JAX must not count towards PyTorch's memory.
    from turing_jax.scoring import timing

    return timing.alternate(rivals, rounds)


def _spread(values: np.ndarray, digits: int) -> str:
    low, middle, high = (f"{q:.{digits}f}" for q in np.quantile(values, [0.25, 0.5, 0.75]))
    return f"{middle} ({low} to {high})"


def _ratio(values: np.ndarray, others: np.ndarray) -> str:
    """Of the two medians, so that it agrees with the figures that are printed beside it."""
    return f"{np.median(values) / np.median(others):.3g}"


def _rounds(flags: argparse.Namespace, seconds_each: float) -> int:
    # Enough for the median to pass over the first rounds, and one with a checkpoint.
    return int(np.clip(flags.seconds / seconds_each, 15, 300))


def _seconds(worker: Worker, name: str = "run") -> float:
    start = time.perf_counter()
    worker(name)
    return time.perf_counter() - start


def training(flags: argparse.Namespace) -> Table:
    table = [
        ["training", "library", "images/s", "ratio", "first call, s", "peak MB", "share of GEMM"]
    ]
    product = Worker("benchmarks.ours:matrix_product")
    for backbone in flags.backbones:
        ours = Worker("benchmarks.ours:training", backbone, BATCH_SIZE)
        steps = ours.facts["steps"]
        theirs = Worker("benchmarks.torch_twin:training", ours.facts["layout"], BATCH_SIZE, steps)
        if ours.facts["parameters"] != theirs.facts["parameters"]:
            raise RuntimeError(f"the two networks differ: {ours.facts}, {theirs.facts}")
        rivals = {"ours": ours, "theirs": theirs}
        seconds = alternate(rivals | {"product": product}, _rounds(flags, 2 * _seconds(ours)))
        peak_rate = product.facts["flops"] / np.median(seconds["product"])
        for name, worker in rivals.items():
            rates = BATCH_SIZE * steps / seconds[name]
            share = 3 * ours.facts["forward_flops"] * np.median(rates) / peak_rate
            table.append(
                [
                    backbone,
                    worker.facts["library"],
                    _spread(rates, 1),
                    _ratio(seconds["theirs"], seconds[name]),
                    f"{worker.facts['first_call_seconds']:.0f}",
                    f"{worker.finish():.0f}",
                    f"{share:.0%} of {peak_rate / 1e9:.0f} GFLOP/s",
                ]
            )
    product.finish()
    return table


def prediction(flags: argparse.Namespace) -> Table:
    table = [[f"prediction, {flags.backbones[-1]}", "batch", "ms", "ratio to plain"]]
    for batch_size in (1, BATCH_SIZE):
        ours = Worker("benchmarks.ours:predicting", flags.backbones[-1], batch_size)
        theirs = Worker("benchmarks.torch_twin:predicting", ours.facts["layout"], batch_size)
        rivals = {name: partial(ours, name) for name in ("plain", "turing", "fused")}
        seconds = alternate(rivals, _rounds(flags, 3 * _seconds(ours, "plain")))
        # Apart, since PyTorch's threads spin after a call and would slow whichever came next.
        seconds |= alternate({"turing in PyTorch": theirs}, len(seconds["plain"]))
        for name, own in seconds.items():
            ratio = _ratio(own, seconds["plain"])
            table.append([name, str(batch_size), _spread(1e3 * own, 1), ratio])
        ours.finish()
        theirs.finish()
    return table


def scaling(_: argparse.Namespace) -> Table:
    counts = (2_000, 20_000)
    worker = Worker("benchmarks.ours:later_stages", counts)
    table = [["fitting and evaluation, resnet14", "seconds", "peak MB", "MB of images"]]
    for count in counts:
        start, peak = time.perf_counter(), worker(str(count))
        seconds = time.perf_counter() - start
        table.append(
            [f"{count} images", f"{seconds:.1f}", f"{peak:.0f}", f"{1.5 * count * 3072 / 1e6:.0f}"]
        )
    worker.finish()
    return table


def photos(flags: argparse.Namespace) -> Table:
    from benchmarks.photo_speed import write_photos

    table, count = [["photos, DINOv2-small at 224", "library", "images/s", "ours against it"]], 16
    with tempfile.TemporaryDirectory() as folder:
        paths = write_photos(Path(folder), count, (1600, 1200))
        workers = [
            Worker("benchmarks.photo_speed:many", paths),
            Worker("benchmarks.torch_photos:many", paths),
            Worker("benchmarks.photo_speed:in_onnxruntime", count),
        ]
        for call, title in {"embed": "pixels to embeddings", "files": "JPEGs to verdicts"}.items():
            taking_part = workers if call == "embed" else workers[:2]
            rivals = {each.facts["library"]: partial(each, call) for each in taking_part}
            seconds = alternate(rivals, _rounds(flags, 3 * _seconds(workers[0], call)))
            ours = next(iter(seconds.values()))
            for name, each in seconds.items():
                table.append([title, name, _spread(count / each, 1), _ratio(each, ours)])
    for worker in workers:
        worker.finish()
    return table


def requests(flags: argparse.Namespace) -> Table:
    table = [["small requests", "ms", "against", "ratio"]]
    one, jpeg = (Worker(f"benchmarks.photo_speed:{name}") for name in ("one", "large_jpeg"))
    for worker, title, own, other, against in (
        (one, "one photo's verdict", "one", "plain", "the backbone alone"),
        (one, "one photo's verdict", "one", "batch", "32 photos"),
        (jpeg, "a 12-megapixel JPEG to pixels", "ours", "full", "its full decode"),
    ):
        rivals = {name: partial(worker, name) for name in (own, other)}
        seconds = alternate(rivals, _rounds(flags, 4 * _seconds(worker, other)))
        ratio = _ratio(seconds[own], seconds[other])
        table.append([title, _spread(1e3 * seconds[own], 0), against, ratio])
    one.finish()
    jpeg.finish()
    return table


def commands(_: argparse.Namespace) -> Table:
    from benchmarks.commands import on_photos

    return on_photos()


def classes(_: argparse.Namespace) -> Table:
    from benchmarks.commands import on_many_classes

    return on_many_classes()


def main() -> None:
    sections = {
        each.__name__: each
        for each in (photos, requests, training, prediction, scaling, commands, classes)
    }
    parser = Parser("benchmarks.run", __doc__)
    parser.add_argument("sections", nargs="*", help=f"default: all of {', '.join(sections)}")
    parser.add_argument("--backbones", nargs="+", default=["resnet20", "resnet50"])
    parser.add_argument("--seconds", type=float, default=25, help="to spend on each comparison")
    flags = parser.parse_args()
    if unknown := set(flags.sections) - sections.keys():
        parser.error(f"there is no section {min(unknown)}")
    print(f"{platform.machine()}, {os.cpu_count()} cores. Medians, with quartiles in brackets.\n")
    for name in flags.sections or sections:
        print(as_markdown(sections[name](flags)), flush=True)


if __name__ == "__main__":
    run_command(main)
