"""The rows of a CSV or JSON Lines file, one at a time, numbered as a spreadsheet shows them."""

import contextlib
import csv
import json
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from turing_jax.data.images.rules import LONGEST_ROW, MOST_ROWS
from turing_jax.errors import TuringError

Row = tuple[int, list[str]]

ENDINGS = (".csv", ".tsv", ".jsonl")
_SEPARATORS = "\t;,|"
_SAMPLED = 200


class _LongRow(ValueError):
    pass


def _lines(table: Path) -> Iterator[str]:
    try:
        with table.open(encoding="utf-8-sig", newline="") as file:
            for line in iter(partial(file.readline, LONGEST_ROW + 2), ""):
                if len(line.rstrip("\r\n")) > LONGEST_ROW:
                    raise _LongRow(f"it is longer than the limit of {LONGEST_ROW:,} characters")
                yield line
    except UnicodeDecodeError as error:
        raise TuringError(f"{table} is not CSV in UTF-8 ({error}); save it as that") from error


def check_length(table: Path) -> None:
    if not table.is_file():
        raise TuringError(f"{table} does not exist, or is no file")
    ends = {b"\n": 0, b"\r": 0}
    with table.open("rb") as file:
        # A block without a line's end is part of a row that is too long, and is refused as such.
        while (block := file.read(2**20)) and any(end in block for end in ends):
            ends = {end: count + block.count(end) for end, count in ends.items()}
            if max(ends.values()) > MOST_ROWS + 1:
                raise TuringError(f"{table} has more than the limit of {MOST_ROWS:,} rows")


def _cell(value: Any) -> str:
    if isinstance(value, list) and len(value) < 2:
        return _cell(value[0]) if value else ""
    return value if isinstance(value, str) else "" if value is None else json.dumps(value)


def _json_records(table: Path) -> Iterator[list[str]]:
    """The keys of the first lines, and then each line's values."""

    def parsed(line: str) -> dict[str, Any]:
        if not isinstance(record := json.loads(line.strip() or "{}"), dict):
            raise ValueError("it is no JSON object")
        return record

    keys: dict[str, Any] = {}
    with contextlib.suppress(ValueError, RecursionError):  # named below, with its line
        for line in islice(_lines(table), _SAMPLED):
            keys |= parsed(line)
    yield list(keys)
    for record in map(parsed, _lines(table)):
        yield [_cell(record.get(key)) for key in keys]


def rows_of(table: Path, separator: str) -> Iterator[Row]:
    """Those that are not empty. JSON Lines have no separator, and their keys are row 0."""
    options: dict[str, Any] = {"delimiter": separator, "strict": True, "skipinitialspace": True}
    records = csv.reader(_lines(table), **options) if separator else _json_records(table)
    number = 0 if separator else -1
    try:
        for record in records:
            number += 1
            if any(cells := [cell.strip() for cell in record]):
                yield number, cells
    except csv.Error as error:
        raise TuringError(
            f"{table}, row {number + 1}: a quote that opens a cell there does not close it; "
            "delete the quote, or save the table from a spreadsheet"
        ) from error
    except (ValueError, RecursionError) as error:
        raise TuringError(f"{table}, row {number + 1}: {error}") from error


def first_rows(table: Path) -> list[tuple[str, list[Row]]]:
    """Each separator with the rows that it gives, the likeliest first. Faults are named later."""
    samples = {}
    for separator in [""] if table.suffix.lower() == ".jsonl" else _SEPARATORS:
        samples[separator] = rows = list[Row]()
        with contextlib.suppress(TuringError):
            for row in islice(rows_of(table, separator), _SAMPLED):
                rows.append(row)  # one by one, to keep those before a fault
    return sorted(samples.items(), key=lambda each: -sum(len(cells) > 1 for _, cells in each[1]))
