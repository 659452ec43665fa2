"""Writers that stream predictions as a table, CSV or JSON Lines."""

import json
from collections.abc import Callable, Iterator
from typing import Any, TextIO

from turing_jax.report.tables import as_csv, as_text

COLUMNS = ("path", "prediction", "confidence", "uncertainty", "p_value", "flagged", "error")

Chunk = dict[str, Any]  # an array for each column
Writer = Callable[[Chunk], object]


def _rows(chunk: Chunk) -> Iterator[dict[str, Any]]:
    for values in zip(*(column.tolist() for column in chunk.values()), strict=True):
        row = dict(zip(chunk, values, strict=True))
        if row["error"]:
            row |= dict.fromkeys(("prediction", "confidence", "uncertainty", "p_value"))
        yield {name: float(f"{v:.7g}") if isinstance(v, float) else v for name, v in row.items()}


def _csv(file: TextIO, columns: tuple[str, ...]) -> Writer:
    file.write(as_csv([list(columns)]))
    return lambda chunk: file.write(as_csv([list(row.values()) for row in _rows(chunk)]))


def _json_lines(file: TextIO, _columns: tuple[str, ...]) -> Writer:
    return lambda chunk: file.writelines(json.dumps(row) + "\n" for row in _rows(chunk))


def _table(file: TextIO, columns: tuple[str, ...]) -> Writer:
    """Each chunk is aligned by itself, under its own header."""

    def cell(value: Any) -> str:
        return "" if value is None else f"{value:.3f}" if isinstance(value, float) else str(value)

    def write(chunk: Chunk) -> None:
        body = [[cell(value) for value in row.values()] for row in _rows(chunk)]
        print(as_text([list(columns), *body]), file=file)

    return write


WRITERS = {"table": _table, "csv": _csv, "jsonl": _json_lines}
