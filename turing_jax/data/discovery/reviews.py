"""The label table that `turing review` writes. A row is about a file's content, wherever it is."""

import functools
import os
import re
from collections import Counter
from pathlib import Path

from turing_jax.data.classes import DISCARDED, NONE_OF_THESE, composed
from turing_jax.data.discovery.files import find_pictures
from turing_jax.data.discovery.manifest import Entry, Listing
from turing_jax.data.discovery.tables import check_length, first_rows, plain_heading, table_rows
from turing_jax.data.images.decode import file_and_frame
from turing_jax.errors import TuringError, some, warn
from turing_jax.runtime.spreadsheets import as_typed
from turing_jax.runtime.storage import sha256

COLUMNS = ("path", "label", "decision", "sha256")
CONFIRM, RELABEL, OTHER, DISCARD = "confirm", "relabel", "other", "discard"
WITHOUT_A_CLASS = {OTHER: NONE_OF_THESE, DISCARD: DISCARDED}
SAMPLED, SAMPLE_FOLDER = "sampled", "sample"  # the column; and where an inbox has that sample
RECHECKED = "rechecked"  # true where a doubted label was looked at again
VERSION = "review_version"

Row = dict[str, str]


def is_true(cell: str) -> bool:
    return cell.lower() == "true"


def decision_of(row: Row | None) -> tuple[str, str] | None:
    """With its label, if it has one."""
    if not row:
        return None
    return row["decision"], "" if row["decision"] in WITHOUT_A_CLASS else row["label"]


def _column_names(headings: list[str]) -> list[str]:
    """A heading that is blank or repeated gets a tab and a number, so that its cells are kept."""
    ours = {plain_heading(name): name for name in (*COLUMNS, SAMPLED, RECHECKED, VERSION)}
    names, seen = [], Counter[str]({"": 1})
    for name in (ours.get(plain_heading(heading), heading) for heading in headings):
        names.append(f"{name}\t{seen[name]}" if seen[name] else name)
        seen[name] += 1
    return names


def heading_of(column: str) -> str:
    return column.partition("\t")[0]


def key_of(checksum: str, path: str) -> str:
    """A file's checksum, and the frame if its path names one."""
    frame = file_and_frame(path)[1]
    return checksum if frame is None else f"{checksum}[{frame}]"


def _header(table: Path) -> tuple[str, int] | None:
    """The separator, and the number of the header's row."""
    for separator, rows in first_rows(table):
        for number, cells in rows:
            if {*COLUMNS} <= set(map(plain_heading, cells)):
                return separator, number
    return None


def is_review_table(path: Path) -> bool:
    return path.is_file() and _header(path) is not None


def read_rows(table: Path) -> tuple[list[str], dict[str, Row]]:
    """Return the header, and each picture's last row by its key. Users may have added columns."""
    check_length(table)
    separator, start = _header(table) or (",", -1)
    found = [row for row in table_rows(table, separator) if row[0] >= start]
    if start < 0:  # only now, since a fault in reading is the better cause
        raise TuringError(f"{table} is no table of a review: it lacks {', '.join(COLUMNS)}")
    (_, headings), *body = found
    width = max(len(cells) for _, cells in found)
    header = _column_names(headings + [""] * (width - len(headings)))
    rows = {}
    for number, cells in body:
        row = dict(zip(header, map(as_typed, cells + [""] * len(header)), strict=False))
        row["decision"] = row["decision"].lower()
        labelled = row["decision"] in (CONFIRM, RELABEL) and row["label"]
        if not (labelled or row["decision"] in WITHOUT_A_CLASS):
            raise TuringError(
                f"{table}, row {number}: it needs the decision {DISCARD} or {OTHER}, or else a "
                f"label and {CONFIRM} or {RELABEL}"
            )
        if not re.fullmatch("[0-9a-f]{64}", row["sha256"]):
            raise TuringError(f"{table}, row {number}: its sha256 is damaged; delete the row")
        rows[key_of(row["sha256"], row["path"])] = row
    return header, rows


def listing_of(table: Path, rows: dict[str, Row]) -> Listing:
    """A file that has moved or been renamed is found below the table's folder."""
    root = table.parent.resolve()

    @functools.cache
    def by_checksum() -> dict[str, str]:
        files = filter(os.path.isfile, find_pictures(root, faults={}))
        return {sha256(Path(file)): file for file in files}

    entries, gone = [], []
    for key, row in rows.items():
        file = file_and_frame(os.path.normpath(root / row["path"]))[0]
        if not (os.path.isfile(file) and sha256(Path(file)) == row["sha256"]):
            file = by_checksum().get(row["sha256"], "")
        if file:
            item = file + key.removeprefix(row["sha256"])
            label = WITHOUT_A_CLASS.get(row["decision"]) or composed(row["label"])
            sampled, rechecked = (is_true(row.get(name, "")) for name in (SAMPLED, RECHECKED))
            name = os.path.relpath(item, root)
            entries.append(Entry(item, name, label, sampled=sampled, rechecked=rechecked))
        elif row["decision"] != DISCARD:
            gone.append(row["path"])
    if gone:
        warn(
            f"{table} labels files that are gone or have changed, and are left out until they are "
            f"put back below its folder: {some(gone, len(gone))}"
        )
    if count := sum(entry.sampled for entry in entries):
        remark = f"{count} of them are a random sample of the traffic"
    else:
        remark = "they were chosen for review, so figures on them do not hold for ordinary pictures"
    entries.sort(key=lambda entry: entry.name.split("/"))
    labelled = [entry for entry in entries if entry.label != DISCARDED]
    discarded = [entry for entry in entries if entry.label == DISCARDED]
    return Listing({"train": labelled}, root / table.name, [remark], discarded=discarded)
