"""Writers that stream predictions as a table, CSV, JSON Lines or Parquet."""

import contextlib
import json
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TextIO

from turing_jax.errors import TuringError, missing_extra
from turing_jax.report.tables import as_text
from turing_jax.runtime.process import printable
from turing_jax.runtime.spreadsheets import as_csv

COLUMNS = ("path", "prediction", "confidence", "uncertainty", "p_value", "flagged", "error")
_KNOWN_WITHOUT_A_SCORE = ("path", "flagged", "error", "reason", "decision")

Columns = dict[str, list[Any]]

_BYTES_IN_A_GROUP = 2**26


def columns_of(chunk: Any, class_names: list[Any], reason: bool, top: int) -> Columns:
    """Return a `Prediction` as plain values. Lists of classes have the likeliest first."""
    names = [*COLUMNS, *["reason"] * reason, *["decision"] * (chunk.decision is not None)]
    columns = {name: getattr(chunk, name).tolist() for name in names}
    if top or chunk.candidates is not None:
        ranked = (-chunk.probabilities).argsort(axis=1, kind="stable")
    if chunk.candidates is not None:
        pairs = zip(ranked, chunk.candidates, strict=True)
        columns["candidates"] = [
            [class_names[c] for c in order[kept[order]]] for order, kept in pairs
        ]
    for rank in range(min(top, len(class_names))):
        chosen = ranked[:, rank]
        columns[f"top{rank + 1}"] = [class_names[index] for index in chosen]
        probabilities = chunk.probabilities[range(len(chosen)), chosen]
        columns[f"top{rank + 1}_probability"] = probabilities.tolist()
    if chunk.nearest is not None:
        columns["nearest"] = chunk.nearest.tolist()
    if chunk.embedding is not None:
        columns["embedding"] = chunk.embedding.tolist()
    if chunk.product is not None:
        columns["product"] = chunk.product.tolist()
    return columns


def map_columns(chunk: Any, maps: list[Any]) -> Columns:
    """`maps` says where each one's picture is."""
    return {"map": maps, "boxes": [[] if each is None else each.tolist() for each in chunk.boxes]}


def early_columns(chunk: Any) -> Columns:
    """The same for an `EarlyPrediction`. The verdict's columns stay, and are empty."""
    empty = [None] * len(chunk)
    return {
        name: getattr(chunk, name).tolist() if hasattr(chunk, name) else empty
        for name in (*COLUMNS, "exit", "exit_confidence")
    }


def rows_of(columns: Columns, flat: bool) -> Iterator[dict[str, Any]]:
    def plain(value: Any) -> Any:
        if flat and isinstance(value, list):
            return "|".join(" ".join(map(str, v)) if isinstance(v, list) else str(v) for v in value)
        if isinstance(value, float):
            return float(f"{value:.7g}") if math.isfinite(value) else None
        return value

    for values in zip(*columns.values(), strict=True):
        row = dict(zip(columns, map(plain, values), strict=True))
        if row["error"]:
            row |= {name: None for name in row if name not in _KNOWN_WITHOUT_A_SCORE}
        yield row


def _csv(file: TextIO, columns: Columns, first: bool) -> None:
    rows = [list(row.values()) for row in rows_of(columns, flat=True)]
    if file.isatty():
        rows = [[printable(c) if isinstance(c, str) else c for c in row] for row in rows]
    file.write(as_csv([list(columns), *rows] if first else rows))


def _json_lines(file: TextIO, columns: Columns, _first: bool) -> None:
    file.writelines(json.dumps(row) + "\n" for row in rows_of(columns, flat=False))


def _table(file: TextIO, columns: Columns, _first: bool) -> None:
    """Each chunk is aligned by itself, under its own header."""

    def cell(value: Any) -> str:
        return "" if value is None else f"{value:.3f}" if isinstance(value, float) else str(value)

    body = [[cell(value) for value in row.values()] for row in rows_of(columns, flat=True)]
    print(as_text([list(columns), *body]), file=file)


WRITERS = {"table": _table, "csv": _csv, "jsonl": _json_lines}


def _storable(value: Any) -> Any:
    """A file's name in another encoding is spelt out, as in CSV."""
    if isinstance(value, list) and value and isinstance(value[0], str):
        return list(map(_storable, value))
    return value.encode(errors="backslashreplace").decode() if isinstance(value, str) else value


def _schema(columns: Columns, named: bool) -> Any:
    """Its types do not depend on what the rows hold."""
    import pyarrow as pa

    of_a_class, number = pa.string() if named else pa.int64(), pa.float64()
    kinds = {
        "prediction": of_a_class,
        "flagged": pa.bool_(),
        "candidates": pa.list_(of_a_class),
        "nearest": pa.list_(pa.string()),
        "boxes": pa.list_(pa.list_(pa.int64())),
        "embedding": pa.list_(pa.float32()),
        **dict.fromkeys(("confidence", "uncertainty", "p_value", "exit_confidence"), number),
        **{n: number if "_" in n else of_a_class for n in columns if n.startswith("top")},
    }
    return pa.schema({name: kinds.get(name, pa.string()) for name in columns})


@contextlib.contextmanager
def parquet_writer(path: Path, named: bool) -> Iterator[Callable[[Columns], None]]:
    """`named` says whether the classes are texts."""
    try:
        import pyarrow as pa
        from pyarrow.parquet import ParquetWriter
    except ImportError as error:
        raise TuringError(missing_extra("writing Parquet", "ray")) from error

    with contextlib.ExitStack() as stack:
        file, waiting, size = None, list[Any](), 0

        def flush() -> None:
            nonlocal size
            if file and waiting:
                file.write_table(pa.concat_tables(waiting))
            waiting[:], size = [], 0

        def write(columns: Columns) -> None:
            nonlocal file, size
            file = file or stack.enter_context(ParquetWriter(path, _schema(columns, named)))
            rows = [{k: _storable(v) for k, v in row.items()} for row in rows_of(columns, False)]
            waiting.append(pa.Table.from_pylist(rows, file.schema))
            if (size := size + waiting[-1].nbytes) > _BYTES_IN_A_GROUP:
                flush()

        yield write
        flush()
