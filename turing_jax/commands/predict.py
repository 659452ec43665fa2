"""Classify images, and flag those that the model should not be trusted on.

  turing predict --model=runs/pets --output=out.csv photos/ one.jpg more.npy
  turing predict --model=runs/pets --error-rate=0.02 --coverage=0.9 --top=3 photos/
  turing predict --model=runs/pets --ray --embed --output=out.parquet photos/

An unreadable file gets a row with its error, the rest are scored, and the exit status is 1.
With --output, a command that was stopped goes on where it was.
"""

import argparse
import contextlib
import json
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from turing_jax.errors import TuringError
from turing_jax.report.verdicts import WRITERS, Columns, columns_of, early_columns, parquet_writer
from turing_jax.runtime.outputs import check_output
from turing_jax.runtime.process import (
    RATES,
    Parser,
    collector_paused,
    import_without,
    note,
    share,
    tune,
)
from turing_jax.runtime.storage import local_path, replacing

if TYPE_CHECKING:
    from turing_jax.deploy.journal import Chunk, Journal
    from turing_jax.deploy.model import Model
    from turing_jax.deploy.ray_predict import Workers

_FEW = 8  # pictures, for which starting up takes longer than scoring
_CHANGE_NO_ROW = ("model", "output", "batch_size", "ray", "ray_address", "workers")
_FORMATS = (*WRITERS, "parquet")


def _parse(arguments: list[str]) -> argparse.Namespace:
    parser = Parser("turing predict", __doc__)
    parser.add_argument("inputs", nargs="+", help="pictures, folders, and .npy or .npz arrays")
    parser.add_model()
    parser.add_argument("--output", help="a .csv, .jsonl or .parquet file (default: print)")
    parser.add_argument(
        "--format", choices=_FORMATS, help="default: by --output's ending, or table"
    )
    parser.add_rates()
    parser.add_argument(
        "--top", type=int, metavar="K", help="add the K likeliest classes, and their probabilities"
    )
    parser.add_argument(
        "--explain", action="store_true", help="add the `reason`, and the `nearest` training images"
    )
    parser.add_argument(
        "--maps",
        type=local_path,
        metavar="FOLDER",
        help="for inspection: draw each picture under its heat map, and add `map` and `boxes`",
    )
    parser.add_argument(
        "--early-exit",
        type=share,
        metavar="SHARE",
        help="stop at the first exit that is this confident; then no image gets a verdict",
    )
    parser.add_argument("--embed", action="store_true", help="add each image's `embedding`")
    parser.add_argument("--batch-size", type=int, default=32, help="default: 32")
    spread = parser.add_argument_group("many machines")
    spread.add_argument("--ray", action="store_true", help="spread the work with Ray Data")
    spread.add_argument(
        "--ray-address",
        metavar="ADDRESS",
        help="of a running cluster, or auto (default: $RAY_ADDRESS, or else start a local one)",
    )
    spread.add_argument(
        "--workers", type=int, help="default: one for each GPU or TPU chip, or else each CPU"
    )
    flags = parser.parse_intermixed_args(arguments)
    flags.output = flags.output and local_path(flags.output)
    flags.format = flags.format or (flags.output.suffix.lower()[1:] if flags.output else "table")
    if flags.format not in _FORMATS:
        parser.error("--output must end in .csv or .jsonl or .parquet, or come with --format")
    if flags.format == "parquet" and not flags.output:
        parser.error("--format=parquet needs --output")
    for name in ("top", "workers"):
        if vars(flags)[name] is not None and vars(flags)[name] < 1:
            parser.error(f"--{name} must be at least 1")
    if (flags.workers or flags.ray_address) and not flags.ray:
        parser.error("--workers and --ray-address need --ray")
    if flags.ray and flags.maps or flags.early_exit is not None and (flags.ray or flags.embed):
        parser.error("--ray takes neither --maps nor --early-exit, and --early-exit no --embed")
    of_a_verdict = [vars(flags)[name] for name in (*RATES, "top", "maps")]
    if flags.early_exit is not None and (flags.explain or set(of_a_verdict) != {None}):
        parser.error(
            "--early-exit gives no verdict, so it takes no rate, --top, --explain or --maps"
        )
    return flags


class _Chunks(NamedTuple):
    chunks: Iterator["Chunk"]
    rows: Callable[[Iterator["Chunk"]], Iterator[Columns]]  # of these, and of an earlier try's
    summary: Callable[[], str]


def _judged(model: "Model", flags: argparse.Namespace, stream: Any, inputs: Any) -> _Chunks:
    from turing_jax.calibration.drift import cautious
    from turing_jax.report.pictures import MapFiles

    drawn = flags.maps and MapFiles(flags.maps, flags.inputs, inputs, model.description.reader)
    options = {name: vars(flags)[name] for name in (*RATES, "explain", "embed")}
    predictions = stream(drawn.inputs if drawn else inputs, maps=bool(drawn), **options)
    for_misses = flags.miss_rate and model.scorer.verdict.rate_for_misses(flags.miss_rate)
    summary, accepted = model.batch_summary(for_misses or flags.false_alarm_rate), 0
    reason = flags.explain or flags.format == "table"

    def chunk_of(found: Any) -> "Chunk":
        columns = columns_of(found, model.class_names, reason, flags.top or 0)
        columns |= drawn.write(found) if drawn else {}
        return {"columns": columns, "tally": summary.tally(found)}

    def tallied(chunks: Iterator["Chunk"]) -> Iterator[Columns]:
        for chunk in chunks:
            summary.add(chunk["tally"])
            if drawn:
                drawn.keep(chunk["columns"]["map"])
            yield chunk["columns"]

    def decided(chunks: Iterator["Chunk"]) -> Iterator[Columns]:
        """Drift is judged on the whole batch, so that the order of the files decides nothing."""
        nonlocal accepted
        with tempfile.TemporaryFile("w+") as waiting:
            waiting.writelines(json.dumps(columns) + "\n" for columns in tallied(chunks))
            waiting.seek(0)
            for columns in map(json.loads, waiting):
                if summary.drifted():
                    columns["decision"] = cautious(columns["decision"], columns["p_value"]).tolist()
                accepted += columns["decision"].count("accept")
                yield columns

    if flags.error_rate is None:
        return _Chunks(map(chunk_of, predictions), tallied, summary.text)
    return _Chunks(map(chunk_of, predictions), decided, lambda: summary.text(accepted))


def _left_early(model: "Model", flags: argparse.Namespace, inputs: Any) -> _Chunks:
    chunks = ({"columns": early_columns(c)} for c in model.stream_early(inputs, flags.early_exit))
    unchecked = "With --early-exit, no image was checked for being unfamiliar."
    return _Chunks(chunks, lambda some: (each["columns"] for each in some), lambda: unchecked)


@contextlib.contextmanager
def _writer(model: "Model", form: str, path: Path | None) -> Iterator[Callable[[Columns], None]]:
    if path and form == "parquet":
        with parquet_writer(path, named=isinstance(model.answers[0], str)) as write:
            yield write
        return
    opened = path.open("w", encoding="utf-8", newline="") if path else None
    with opened or contextlib.nullcontext(sys.stdout) as file:
        file.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
        first = iter([True])
        yield lambda columns: WRITERS[form](file, columns, next(first, False))
        file.flush()


def _journal(model: "Model", flags: argparse.Namespace) -> AbstractContextManager["Journal | None"]:
    """Rows that are printed cannot be taken up again, and embeddings take no time."""
    from turing_jax.data.readers import Pictures
    from turing_jax.deploy.journal import journal_for

    reader, output = model.description.reader, flags.output
    to_a_file = output and (output.is_file() or not output.exists())
    if not (to_a_file and isinstance(reader, Pictures)):
        return contextlib.nullcontext()
    asked = {name: value for name, value in vars(flags).items() if name not in _CHANGE_NO_ROW}
    return journal_for(output, (model.id, asked), reader.inputs(flags.inputs))


def _loaded(flags: argparse.Namespace, few: bool) -> "Model":
    """Its files are read and checked on another core, while Flax is imported."""
    from turing_jax.serialization.model_files import read_files

    with ThreadPoolExecutor(1) as thread:
        files = thread.submit(read_files, local_path(flags.model))
        import_without("flax.nnx", "IPython")
        from turing_jax.deploy.model import Model
        from turing_jax.serialization.saved_model import state_of

    return Model(**vars(state_of(files.result())), batch_size=flags.batch_size, quick_start=few)


def _predict(flags: argparse.Namespace, workers: "Workers | None") -> None:
    with collector_paused():
        from tqdm import tqdm

        from turing_jax.data.discovery.manifest import count_inputs, files_in

        total = count_inputs(flags.inputs)
        few = total is not None and total <= _FEW
        tune(device_per_core=not few, cpu_only=flags.ray)
        model = _loaded(flags, few)
    if flags.output:
        check_output(flags.output, model.home, files_in(flags.inputs))
    stream: Callable[..., Any] = model.stream
    if workers:
        from turing_jax.deploy.ray_predict import stream_on_ray

        stream = partial(stream_on_ray, model, total=total, workers=workers)
    count, failures, first_failure = 0, 0, ""
    with contextlib.ExitStack() as stack:
        journal = stack.enter_context(_journal(model, flags))
        inputs = journal.remaining if journal else flags.inputs
        early = flags.early_exit is not None
        work = _left_early(model, flags, inputs) if early else _judged(model, flags, stream, inputs)
        within = journal.path.parent if journal else None
        scratch = flags.output and stack.enter_context(replacing(flags.output, within))
        write = stack.enter_context(_writer(model, flags.format, scratch))
        bar = stack.enter_context(
            tqdm(total=total, unit=" images", delay=2, mininterval=1, disable=few or flags.ray)
        )

        def with_progress(chunks: Iterator["Chunk"]) -> Iterator["Chunk"]:
            for chunk in chunks:
                yield chunk
                bar.update(len(chunk["columns"]["path"]))

        chunks = journal.completed(work.chunks) if journal else work.chunks
        for columns in work.rows(with_progress(chunks)):
            write(columns)
            errors = list(filter(None, columns["error"]))
            failures, first_failure = failures + len(errors), first_failure or "".join(errors[:1])
            count += len(columns["path"])
    if text := work.summary():
        note(text)
    if failures:
        raise TuringError(
            f"{failures} of {count} inputs were not scored; the first: {first_failure}"
        )


def main(arguments: list[str]) -> None:
    flags = _parse(arguments)
    if not flags.ray:
        return _predict(flags, None)
    from turing_jax.deploy.ray_predict import LOCAL, cluster

    # A local cluster forks, so it starts before JAX has threads.
    with cluster(flags.ray_address or os.getenv("RAY_ADDRESS") or LOCAL, flags.workers) as workers:
        _predict(flags, workers)
