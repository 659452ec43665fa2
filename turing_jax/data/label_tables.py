"""Labels in a table: a path and a label in each row, and perhaps a split and a group."""

import os
import re
from collections import defaultdict
from pathlib import Path

from turing_jax.data.listing import Entry, Hints, Listing
from turing_jax.data.locating import Locator, has_a_pictures_ending
from turing_jax.data.roles import SPLITS, role_of
from turing_jax.data.spellings import AS_THEY_ARE, composed, folded, holds_several
from turing_jax.data.table_columns import NO, YES, Columns, columns_of
from turing_jax.data.table_rows import check_length, rows_of
from turing_jax.errors import TuringError, some

_MISSING = ("", "nan", "na", "n/a", "#n/a", "null", "<na>")
_SEVERAL = "several labels for one picture are not supported"
_OR_ONE = "data.label_column can name one column of labels instead"
_MOST_FAULTS = 100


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
    for number, cells in rows_of(table, columns.separator):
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
