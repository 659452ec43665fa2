"""Classify images, and flag those that the model should not be trusted on.

  turing predict --model=runs/pets --output=out.csv photos/ one.jpg more.npy
  turing predict --model=runs/pets --error-rate=0.02 --coverage=0.9 --top=3 photos/

An unreadable file gets a row with its error, the rest are scored, and the exit status is 1.
"""

import argparse
import contextlib
import sys

from turing_jax.deploy.outputs import check_output
from turing_jax.errors import TuringError
from turing_jax.report.verdicts import WRITERS, columns_of
from turing_jax.runtime.process import Parser, collector_paused, note, tune
from turing_jax.runtime.storage import local_path, replacing

_FEW = 8


def _parse(arguments: list[str]) -> argparse.Namespace:
    parser = Parser("turing predict", __doc__)
    parser.add_argument("inputs", nargs="+", help="pictures, folders, and .npy or .npz arrays")
    parser.add_model()
    parser.add_argument("--output", help="a .csv or .jsonl file (default: print)")
    parser.add_argument("--format", choices=WRITERS, help="default: by --output's ending, or table")
    parser.add_rates()
    parser.add_argument(
        "--top", type=int, metavar="K", help="add the K likeliest classes, and their probabilities"
    )
    parser.add_argument(
        "--explain", action="store_true", help="add the `reason`, and the `nearest` training images"
    )
    parser.add_argument("--batch-size", type=int, default=32, help="default: 32")
    flags = parser.parse_intermixed_args(arguments)
    flags.output = flags.output and local_path(flags.output)
    flags.format = flags.format or (flags.output.suffix.lower()[1:] if flags.output else "table")
    if flags.format not in WRITERS:
        parser.error("--output must end in .csv or .jsonl, or come with --format")
    if flags.top is not None and flags.top < 1:
        parser.error("--top must be at least 1")
    return flags


def main(arguments: list[str]) -> None:
    flags = _parse(arguments)
    from tqdm import tqdm

    from turing_jax.data.inputs import count_inputs, files_in

    total = count_inputs(flags.inputs)
    few = total is not None and total <= _FEW
    with collector_paused():
        tune(device_per_core=not few)
        from turing_jax.deploy.model import load
        from turing_jax.report.batch_summary import BatchSummary

    model = load(flags.model, batch_size=flags.batch_size, quick_start=few)
    if flags.output:
        check_output(flags.output, model.home, files_in(flags.inputs))
    rates = {"error_rate": flags.error_rate, "coverage": flags.coverage}
    chunks = model.stream(flags.inputs, flags.false_alarm_rate, explain=flags.explain, **rates)
    verdict, rate = model.scorer.verdict, flags.false_alarm_rate or model.false_alarm_rate
    summary = BatchSummary(verdict.reasons, verdict.calibration_size, rate)
    reason = flags.explain or flags.format == "table"
    count, failures, first_failure = 0, 0, ""
    with contextlib.ExitStack() as stack:
        file = sys.stdout
        if flags.output:
            scratch = stack.enter_context(replacing(flags.output))
            file = stack.enter_context(scratch.open("w", encoding="utf-8", newline=""))
        file.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
        bar = stack.enter_context(
            tqdm(total=total, unit=" images", delay=2, mininterval=1, disable=few)
        )
        for chunk in chunks:
            columns = columns_of(chunk, model.class_names, reason, flags.top or 0)
            WRITERS[flags.format](file, columns, not count)
            errors = chunk.error[chunk.error != ""]
            failures, first_failure = failures + len(errors), first_failure or "".join(errors[:1])
            count += len(chunk)
            summary.add(chunk)
            bar.update(len(chunk))
        file.flush()
    if text := summary.text(lambda: model.seems_bgr(flags.inputs)):
        note(text)
    if failures:
        raise TuringError(
            f"{failures} of {count} inputs were not scored; the first: {first_failure}"
        )
