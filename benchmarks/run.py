"""Time the product beside PyTorch, and print Markdown tables. Run it on an idle machine.

  make bench
  make bench ARGS="training --backbones resnet20"

On a GPU, first install the extra `cuda12` into .venv, and make one GPU visible.
"""

import argparse
import platform
import tempfile
import time
from functools import partial
from pathlib import Path

from benchmarks.comparing import compare
from benchmarks.workers import Worker
from turing_jax.report.tables import Table, as_markdown
from turing_jax.runtime.process import Parser, run_command, usable_cores

BATCH_SIZE = 128


def training(flags: argparse.Namespace) -> Table:
    table = [["training", "library", "images/s", "ours against it", "first call, s", "peak MB"]]
    for backbone in flags.backbones:
        ours = Worker("benchmarks.ours:training", backbone, BATCH_SIZE)
        steps = ours.facts["steps"]
        theirs = Worker("benchmarks.torch_twin:training", ours.facts["layout"], BATCH_SIZE, steps)
        if ours.facts["parameters"] != theirs.facts["parameters"]:
            raise RuntimeError(f"the two networks differ: {ours.facts}, {theirs.facts}")
        rivals = {"ours": ours, "theirs": theirs}
        timings = compare(rivals, flags.seconds)
        for name, worker in rivals.items():
            rate, facts = BATCH_SIZE * steps / timings.seconds(name), worker.facts
            row = [backbone, facts["library"], f"{rate:.1f}", timings.ratio(name, "ours")]
            table.append([*row, f"{facts['first_call_seconds']:.0f}", f"{worker.finish():.0f}"])
    return table


def prediction(flags: argparse.Namespace) -> Table:
    table = [[f"prediction, {flags.backbones[-1]}", "batch", "ms", "time against plain"]]
    for batch_size in (1, BATCH_SIZE):
        ours = Worker("benchmarks.ours:predicting", flags.backbones[-1], batch_size)
        theirs = Worker("benchmarks.torch_twin:predicting", ours.facts["layout"], batch_size)
        rivals = {name: partial(ours, name) for name in ("plain", "turing", "fused")}
        timings = compare(rivals | {"turing in PyTorch": theirs}, flags.seconds)
        for name in timings.rounds:
            milliseconds = f"{1e3 * timings.seconds(name):.1f}"
            table.append([name, str(batch_size), milliseconds, timings.ratio(name, "plain")])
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

    table = [["photos, DINOv2-small at 224", "library", "images/s", "ours against it"]]
    with tempfile.TemporaryDirectory() as folder:
        paths = write_photos(Path(folder), 8, (1600, 1200))
        ours = Worker("benchmarks.photo_speed:many", paths, "auto")
        narrow, cpu = ours.facts["bfloat16"], ours.facts["cpu"]
        others = [Worker("benchmarks.photo_speed:many", paths, "float32")] if narrow else []
        paths, dtypes = ours.facts["paths"], ["float32", *["bfloat16"] * narrow]
        others += [Worker("benchmarks.torch_photos:many", paths, dtype) for dtype in dtypes]
        exports = [
            Worker("benchmarks.photo_speed:in_onnxruntime", len(paths), int8)
            for int8 in (False, True)
            if cpu
        ]
        for call, workers in {"pixels": others + exports, "JPEGs": others}.items():
            rivals = {each.facts["library"]: partial(each, call) for each in (ours, *workers)}
            timings = compare(rivals, flags.seconds)
            for name in rivals:
                rate, ratio = (
                    len(paths) / timings.seconds(name),
                    timings.ratio(name, ours.facts["library"]),
                )
                table.append([f"from {call}", name, f"{rate:.1f}", ratio])
    for worker in (ours, *others, *exports):
        worker.finish()
    return table


def peak(flags: argparse.Namespace) -> Table:
    from benchmarks.photo_speed import operations, write_photos

    table = [["matrix products", "GFLOP/s, pixels to verdicts", "in large products alone", "share"]]
    with tempfile.TemporaryDirectory() as folder:
        paths = write_photos(Path(folder), 8, (64, 48))
        for dtype in ("float32", "bfloat16"):
            ours = Worker("benchmarks.photo_speed:many", paths, dtype)
            bare = Worker("benchmarks.photo_speed:products", dtype)
            timings = compare({"ours": partial(ours, "pixels"), "bare": bare}, flags.seconds)
            own = operations() * len(ours.facts["paths"]) / timings.seconds("ours") / 1e9
            most = bare.facts["operations"] / timings.seconds("bare") / 1e9
            table.append([dtype, f"{own:.0f}", f"{most:.0f}", f"{own / most:.0%}"])
            ours.finish()
            bare.finish()
    return table


def requests(flags: argparse.Namespace) -> Table:
    table = [["small requests", "ms", "against", "its ms", "time against it"]]
    one, jpeg = (Worker(f"benchmarks.photo_speed:{name}") for name in ("one", "large_jpeg"))
    for worker, title, own, other, against in (
        (one, "one photo's verdict", "one", "plain", "the backbone alone"),
        (jpeg, "a 12-megapixel JPEG to pixels", "ours", "full", "its full decode"),
    ):
        timings = compare({name: partial(worker, name) for name in (own, other)}, flags.seconds)
        ours, theirs = (f"{1e3 * timings.seconds(name):.1f}" for name in (own, other))
        table.append([title, ours, against, theirs, timings.ratio(own, other)])
    one.finish()
    jpeg.finish()
    return table


def commands(_: argparse.Namespace) -> Table:
    from benchmarks.commands import on_photos

    return on_photos()


def start(flags: argparse.Namespace) -> Table:
    from benchmarks.commands import on_one_photo

    return on_one_photo([Path.cwd(), *flags.checkouts], flags.seconds)


def classes(_: argparse.Namespace) -> Table:
    from benchmarks.commands import on_many_classes

    return on_many_classes()


def main() -> None:
    sections = {
        each.__name__: each
        for each in (
            photos,
            peak,
            start,
            requests,
            training,
            prediction,
            scaling,
            commands,
            classes,
        )
    }
    parser = Parser("benchmarks.run", __doc__)
    parser.add_argument("sections", nargs="*", help=f"default: all of {', '.join(sections)}")
    parser.add_argument("--backbones", nargs="+", default=["resnet20", "resnet50"])
    parser.add_argument("--seconds", type=float, default=600, help="at most, for a comparison")
    parser.add_argument("--checkouts", type=Path, nargs="+", default=[], help="others, for `start`")
    flags = parser.parse_args()
    if unknown := set(flags.sections) - sections.keys():
        parser.error(f"there is no section {min(unknown)}")
    from turing_jax.runtime.devices import instructions

    print(f"{platform.machine()}, {usable_cores()} cores, with {', '.join(instructions())}.")
    print("Geometric means over alternating rounds; ± is a ratio's 95% interval.\n")
    for name in flags.sections or sections:
        print(as_markdown(sections[name](flags)), flush=True)


if __name__ == "__main__":
    run_command(main)
