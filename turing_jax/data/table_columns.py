"""Where a table's header is, and which columns hold the files, the labels, splits and groups."""

import re
from collections import defaultdict
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from turing_jax.data.listing import Hints
from turing_jax.data.locating import Locator, has_a_pictures_ending
from turing_jax.data.spellings import folded
from turing_jax.data.table_rows import Row, first_rows, rows_of
from turing_jax.errors import TuringError, some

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


class NoLabelTable(TuringError):
    """It names no pictures."""


class NoSuchColumn(TuringError):
    """As in a table of test pictures, beside the one that has the labels."""


class Columns(NamedTuple):
    separator: str
    header: Row
    places: dict[str, int]  # of path, and perhaps of label, split and group
    classes: list[int]  # in place of a label: a column of 0 and 1 for each class


def _plain(heading: str) -> str:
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
    known = _KNOWN | {_plain(name) for name in hints.columns.values() if name}

    def likeness(row: Row) -> tuple[int, ...]:
        return len(known & set(map(_plain, row[1]))), sum(map(bool, row[1])), row[0]

    above = [row for row in rows if row[0] < first_file and len(row[1]) > 1]
    return max(above, key=likeness, default=None)


def _choose(role: str, header: list[str]) -> str:
    names = some([repr(name) for name in header if name], 20)
    return f"its columns are {names}; set data.{role}_column to one, or call that one {role}"


def _named_places(table: Path, header: list[str], hints: Hints) -> dict[str, int]:
    """By the settings, which a saved model only offers; or else by the usual headings."""
    plain, places = list(map(_plain, header)), {}
    for role, usual in _HEADINGS.items():
        wanted = _plain(hints.columns.get(role, ""))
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
    places = [at for at in places if "mask" not in _plain(header[at])] or places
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
    rows = list(islice(rows_of(table, separator), len(rows) + 1))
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
