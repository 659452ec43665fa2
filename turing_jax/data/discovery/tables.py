"""Labels in a CSV or JSON Lines table: its rows, which columns hold what, and their pictures."""

import contextlib
import csv
import json
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from turing_jax.data.classes import AS_THEY_ARE, composed, folded, holds_several
from turing_jax.data.discovery.files import SPLITS, Locator, has_a_pictures_ending, role_of
from turing_jax.data.discovery.manifest import Entry, Hints, Listing
from turing_jax.data.images.rules import LONGEST_ROW, MOST_ROWS
from turing_jax.errors import TuringError, some

Row = tuple[int, list[str]]

_SEPARATORS = "\t;,|"
_SAMPLED = 200  # rows, which decide the separator and the columns

# Each column's headings, without spaces or underscores. The earliest that a table has is taken.
_HEADINGS = {
    "path": "path filepath imagepath filename file imagename image imageid id".split(),
    "label": "label class classname category target choice labels".split(),
    "split": "split subset set".split(),
    "group": ["group"],
}
_KNOWN = {heading for headings in _HEADINGS.values() for heading in headings}
_NO_COLUMN = "none"
YES, NO = ("1", "true"), ("0", "false", "")

_MISSING = ("", "nan", "na", "n/a", "#n/a", "null", "<na>")
_SEVERAL = "several labels for one picture are not supported"
_OR_ONE = "data.label_column can name one column of labels instead"
_MOST_FAULTS = 100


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


def table_rows(table: Path, separator: str) -> Iterator[Row]:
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
            for row in islice(table_rows(table, separator), _SAMPLED):
                rows.append(row)  # one by one, to keep those before a fault
    return sorted(samples.items(), key=lambda each: -sum(len(cells) > 1 for _, cells in each[1]))


class NoLabelTable(TuringError):
    """It names no pictures."""


class NoSuchColumn(TuringError):
    """As in a table of test pictures, beside the one that has the labels."""


class Columns(NamedTuple):
    separator: str
    header: Row
    places: dict[str, int]  # of path, and perhaps of label, split and group
    classes: list[int]  # in place of a label: a column of 0 and 1 for each class


def plain_heading(heading: str) -> str:
    return re.sub(r"[\s_-]", "", folded(heading))


def _naming_files(rows: list[Row], is_file: Callable[[str], object]) -> dict[int, int]:
    """For each column that mostly does, the first row in which it does."""
    hits = defaultdict[int, dict[str, int]](dict)
    for number, cells in rows:
        for place, cell in enumerate(cells):
            if cell and cell not in hits[place] and is_file(cell):
                hits[place][cell] = number
    most = max(map(len, hits.values()), default=0)
    return {place: min(each.values()) for place, each in hits.items() if 2 * len(each) > most}


def _header(rows: list[Row], first_file: int, hints: Hints) -> Row | None:
    """Of the rows above the first file, the one that is most like a header, and no title."""
    known = _KNOWN | {plain_heading(name) for name in hints.columns.values() if name}

    def likeness(row: Row) -> tuple[int, ...]:
        return len(known & set(map(plain_heading, row[1]))), sum(map(bool, row[1])), row[0]

    above = [row for row in rows if row[0] < first_file and len(row[1]) > 1]
    return max(above, key=likeness, default=None)


def _choose(role: str, header: list[str]) -> str:
    names = some([repr(name) for name in header if name], 20)
    return f"its columns are {names}; set data.{role}_column to one, or call that one {role}"


def _named_places(table: Path, header: list[str], hints: Hints) -> dict[str, int]:
    """By the settings, which a saved model only offers; or else by the usual headings."""
    plain, places = list(map(plain_heading, header)), {}
    for role, usual in _HEADINGS.items():
        wanted = plain_heading(hints.columns.get(role, ""))
        if wanted == _NO_COLUMN and role in ("split", "group"):
            continue
        if wanted and wanted not in plain and not hints.classes:
            raise NoSuchColumn(f"{table} has no column {wanted!r}; {_choose(role, header)}")
        # Any other heading of the files is too weak a sign, beside their values.
        headings = [wanted, *usual[: 1 if role == "path" else None]]
        if name := next((each for each in headings if each and each in plain), ""):
            if plain.count(name) > 1:
                raise TuringError(f"{table} has two columns called {name}")
            places[role] = plain.index(name)
    return places


def _path_place(
    table: Path, header: list[str], body: list[list[str]], places: list[int], locator: Locator
) -> int:
    """Of the columns that look like files, the one whose files are there."""
    places = [at for at in places if "mask" not in plain_heading(header[at])] or places
    if len(places) > 1:
        found = {at: [locator.find(cells[at]) for cells in body] for at in places}
        there = [at for at in places if 2 * sum(map(bool, found[at])) > len(body)] or places[:1]
        if any(found[at] != found[there[0]] for at in there):
            names = " and ".join(repr(header[at]) for at in there)
            raise TuringError(f"in {table}, {names} all name files; {_choose('path', header)}")
        return there[0]
    return places[0]


def _class_places(body: list[list[str]], places: list[int]) -> list[int]:
    """The columns of 0 and 1, if most rows have a 1 there. A stray value is named later."""
    marks = {at: [folded(cells[at]) for cells in body] for at in places}
    binary = {
        at: each
        for at, each in marks.items()
        if any(each) and 2 * sum(mark in (*YES, *NO) for mark in each) > len(each)
    }
    marked = sum(not set(YES).isdisjoint(row) for row in zip(*binary.values(), strict=True))
    return list(binary) if len(binary) > 1 and 2 * marked > len(body) else []


def _located(table: Path, locator: Locator) -> tuple[str, list[Row], dict[int, int]]:
    """Return the separator, the first rows, and the columns of files."""
    samples = first_rows(table)
    # An id that happens to be a file's stem counts only where no column has whole names.
    for is_file in (has_a_pictures_ending, locator.find):
        for separator, rows in samples:
            if files := _naming_files([row for row in rows if len(row[1]) > 1], is_file):
                return separator, rows, files
    separator, rows = samples[0]
    # A fault that cut the sample short is raised here, as the better cause.
    rows = list(islice(table_rows(table, separator), len(rows) + 1))
    found = f"its first row is {some(rows[0][1], 20)}" if rows else "it is empty"
    raise NoLabelTable(f"no column of {table} names pictures that are below its folder; {found}")


def columns_of(table: Path, locator: Locator, hints: Hints) -> Columns:
    separator, rows, files = _located(table, locator)
    if not (header := _header(rows, min(files.values()), hints)):
        raise TuringError(f"{table} needs a header with the columns path and label")
    names = header[1]
    body = [cells + [""] * len(names) for number, cells in rows if number > header[0]]
    places = _named_places(table, names, hints)
    free = [at for at, name in enumerate(names) if name and at not in places.values()]
    if "path" not in places:
        if not (candidates := [at for at in free if at in files]):
            raise TuringError(f"in {table}, no column names the files; {_choose('path', names)}")
        places["path"] = _path_place(table, names, body, candidates, locator)
    others = [at for at in free if at != places["path"]]
    classes = [] if "label" in places else _class_places(body, others)
    if "label" not in places and not classes:
        choice = _choose("label", names)
        raise NoSuchColumn(f"in {table}, no column is known as the label; {choice}")
    return Columns(separator, header, places, classes)


class _Fault(Exception):
    """Of one row."""


def _label(cells: list[str], columns: Columns) -> str | None:
    if not columns.classes:
        label = cells[columns.places["label"]]
    else:
        marks = {columns.header[1][at]: folded(cells[at]) for at in columns.classes}
        if odd := [name for name, mark in marks.items() if mark not in (*YES, *NO)]:
            raise _Fault(f"{odd[0]!r} seems a class's column, but holds no 0 or 1; {_OR_ONE}")
        if len(ones := [name for name, mark in marks.items() if mark in YES]) > 1:
            raise _Fault(f"it has a 1 under {some(ones)}, and {_SEVERAL}; {_OR_ONE}")
        label = "".join(name for name in ones if name != "Unlabeled")  # Roboflow's word for none
    if re.search(r"[\x00-\x1f\x7f-\x9f]", label):
        raise _Fault(f"the label {label!r} holds a control character")
    return None if label.lower() in _MISSING else composed(label)


def _padded(cells: list[str], columns: Columns) -> list[str]:
    width = len(columns.header[1])
    if any(cells[width:]):
        raise _Fault("it has more cells than the header")
    for line in (line for cell in cells for line in cell.splitlines()[1:]):
        inner = line.split(columns.separator or "\n")
        if len(inner) >= width and has_a_pictures_ending(inner[columns.places["path"]].strip()):
            raise _Fault("a quote that opens a cell there takes in the rows below; delete it")
    return cells + [""] * (width - len(cells))


def _entry(cells: list[str], columns: Columns, locator: Locator, hint: str) -> tuple[str, Entry]:
    """Return the row's split, or "" if the table has none, and its picture."""
    cells = _padded(cells, columns)
    row, label = {role: cells[at] for role, at in columns.places.items()}, _label(cells, columns)
    role = role_of(row["split"]) if "split" in row else ""
    if "split" in row and role not in SPLITS:
        raise _Fault(
            f"the split {row['split']!r} is not train, val or test; data.split_column chooses "
            "another column, or none"
        )
    matches = locator.find(row["path"], role or hint)
    if len(matches) != 1 and label is not None:
        raise _Fault(f"{len(matches) or 'no'} files are called {row['path']!r}")
    path = matches[0] if len(matches) == 1 else os.path.join(locator.root, row["path"])
    below = Path(os.path.relpath(path, locator.root)).as_posix()
    return role, Entry(os.path.normpath(path), below, label, row.get("group", ""))


def read_table(table: Path, hints: Hints) -> Listing:
    """Paths start at the table's folder, or end as a file's below it does.

    Without a column of splits, all is under "". A row without a label has None.
    """
    check_length(table)
    locator, hint = Locator(table.parent), role_of(table.stem, loosely=True)
    columns = columns_of(table, locator, hints)
    (start, header), splits, faults = columns.header, defaultdict(list), []
    first_row: dict[str, int] = {}
    claimed: dict[object, tuple[str, str | None]] = {}
    for number, cells in table_rows(table, columns.separator):
        if number <= start or cells == header:
            continue
        try:
            role, entry = _entry(cells, columns, locator, hint)
            if entry.label is not None:
                claim = cells[columns.places["path"]], str(entry.label)
                other = claimed.setdefault(entry.item, claim)
                if other[0] != claim[0] and other[1] != claim[1]:
                    raise _Fault(f"{claim[0]!r} and {other[0]!r} both lead to {entry.name}")
                first_row.setdefault(claim[1], number)
            splits[role].append(entry)
        except _Fault as fault:
            faults.append(f"{table}, row {number}: {fault}")
            if len(faults) > _MOST_FAULTS:
                raise TuringError(
                    f"{faults[0]}; {_MOST_FAULTS} or more other rows have faults"
                ) from None
    if faults:
        more = f"; {len(faults) - 1} more rows have faults" if faults[1:] else ""
        raise TuringError(faults[0] + more)
    known = set(map(folded, first_row))
    for label, number in first_row.items():
        if hints.layout == "auto" and label not in hints.classes and holds_several(label, known):
            raise TuringError(
                f"{table}, row {number}: {label!r} looks like a list, and {_SEVERAL}; if it is "
                f"one class, {AS_THEY_ARE}"
            )
    used = {*columns.places.values(), *columns.classes}
    remarks = [
        ", ".join(f"{role} is the column {header[at]}" for role, at in columns.places.items())
    ]
    if columns.classes:
        remarks.append(f"{len(columns.classes)} columns of 0 and 1 are the classes")
    if unused := [name for at, name in enumerate(header) if name and at not in used]:
        remarks.append(f"passed over, as not path, label, split or group: {some(unused)}")
    # In a folder's order, so that sorting the table changes no split.
    ordered = {role: sorted(each, key=lambda e: e.name.split("/")) for role, each in splits.items()}
    return Listing(ordered, table, remarks)
