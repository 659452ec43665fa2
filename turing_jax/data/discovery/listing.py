"""A folder or a table as other tools export it, as one listing of labelled pictures."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from turing_jax.data.classes import AS_THEY_ARE, folded, one_spelling
from turing_jax.data.discovery import reviews
from turing_jax.data.discovery.decision_log import latest_rows
from turing_jax.data.discovery.files import SPLITS, role_of
from turing_jax.data.discovery.folders import read_folder
from turing_jax.data.discovery.manifest import Entry, Hints, Listing
from turing_jax.data.discovery.tables import NoLabelTable, NoSuchColumn, first_rows, read_table
from turing_jax.data.samples import ClassName
from turing_jax.errors import TuringError, counted, some, warn

_MOST_TABLES = 20  # more are measurements, one beside each picture
_HEADINGS_OF_OURS = (
    {"p_value"},
    {"same_as"},
    {"prediction", "margin"},
    {"other", "this"},
)
_NO_CLASS = re.compile("(?i)_?(no_label|unlabell?ed)")  # CVAT's, FiftyOne's and Roboflow's


class _Row(NamedTuple):
    table: Path
    role: str = ""
    label: ClassName | None = None
    group: str = ""


def _with_roles(listing: Listing) -> Iterator[tuple[str, Entry]]:
    return ((role, entry) for role, entries in listing.splits.items() for entry in entries)


def _has_class_folders(folder: Listing) -> bool:
    return any(len({entry.label for entry in each}) > 1 for each in folder.splits.values())


def _may_hold_labels(table: Path) -> bool:
    """Kaggle's sample of a submission has made-up labels, and our own tables are no source's."""
    headings = {cell for _, rows in first_rows(table) for _, cells in rows[:1] for cell in cells}
    ours = any(own <= headings for own in _HEADINGS_OF_OURS) or reviews.is_review_table(table)
    return not ours and "submission" not in table.name.lower()


def _tables_in(folder: Listing, hints: Hints) -> dict[Path, Listing]:
    found, faults = {}, []
    tables = folder.tables if len(folder.tables) <= _MOST_TABLES else []
    for path in filter(_may_hold_labels, tables):
        try:
            found[path] = read_table(path, hints)
        except NoLabelTable:
            continue
        except TuringError as error:
            faults.append(error)
    faults = [error for error in faults if not (found and isinstance(error, NoSuchColumn))]
    if faults and not _has_class_folders(folder):
        raise TuringError(f"{faults[0]}; without its labels, use data.layout=classes")
    return found


def _rows_by_file(tables: dict[Path, Listing]) -> dict[str, _Row]:
    """Of several tables, one that is called test.csv says what its pictures are for."""
    rows: dict[str, _Row] = {}
    for path, table in tables.items():
        named = role_of(path.stem, loosely=True) if len(tables) > 1 else ""
        for role, entry in _with_roles(table):
            row = _Row(path, role or (named if named in SPLITS else ""), entry.label, entry.group)
            other = rows.setdefault(str(entry.item), row)
            if other.label is None:
                rows[str(entry.item)] = row
            elif row.label is not None and folded(str(row.label)) != folded(str(other.label)):
                both = " and ".join(map(str, dict.fromkeys((other.table, path))))
                raise TuringError(f"{entry.name} has two labels in {both}; keep one of them")
    return rows


def _check_agreement(folder: Listing, rows: dict[str, _Row]) -> None:
    """A table may call the folders' classes by other names, but must not mix them."""
    names: dict[object, str] = {}
    for role, entry in _with_roles(folder):
        row = rows.get(os.path.normpath(str(entry.item)))
        if not row or row.label is None or entry.label is None:
            continue
        if names.setdefault((role, entry.label), folded(str(row.label))) != folded(str(row.label)):
            raise TuringError(
                f"{row.table} labels {entry.name} otherwise than its folder does; give the table "
                "as the source to use its labels, or move it away, or set data.layout=classes"
            )


def _labelled_by_folders(folder: Listing, hints: Hints) -> Listing:
    """Labelling tools write folders that are no classes."""
    labels = {str(entry.label) for _, entry in _with_roles(folder) if entry.label is not None}
    for path in folder.passed_over if labels == {"data"} else ():
        if path.name == "labels.json":
            raise TuringError(
                f"the labels seem to be in {path}, which is not read; export class folders or a "
                "CSV table, or if all is one class, set data.layout=classes"
            )
    blank = set(filter(_NO_CLASS.fullmatch, labels)) - set(hints.classes)
    if not blank or blank == labels:
        return folder
    if len(labels - blank) == 1 and not hints.classes:
        raise TuringError(
            f"{min(blank)} in {folder.root} may be a class, or hold pictures without a label; move "
            f"it away, or keep it: {AS_THEY_ARE}"
        )
    splits = {
        role: [entry._replace(label=None) if entry.label in blank else entry for entry in entries]
        for role, entries in folder.splits.items()
    }
    return without_blanks(replace(folder, splits=splits))


def _labelled_by_tables(folder: Listing, hints: Hints) -> Listing:
    tables = _tables_in(folder, hints)
    rows, splits = _rows_by_file(tables), defaultdict(list)
    trained = (os.path.normpath(str(entry.item)) for entry in folder.splits.get("train", ()))
    only_of_tests = "train" in folder.splits and rows.keys().isdisjoint(trained)
    if not tables or only_of_tests or _has_class_folders(folder):
        _check_agreement(folder, rows)
        return _labelled_by_folders(folder, hints)
    for role, entry in _with_roles(folder):
        row = rows.get(os.path.normpath(str(entry.item)), _Row(Path()))
        splits[row.role or role].append(entry._replace(label=row.label, group=row.group))
    remarks = [*folder.remarks, f"the labels are in {some(list(tables))}"]
    remarks += dict.fromkeys(remark for table in tables.values() for remark in table.remarks)
    passed = [path for path in folder.passed_over if path not in tables]
    return without_blanks(replace(folder, splits=splits, remarks=remarks, passed_over=passed))


def without_blanks(listing: Listing) -> Listing:
    """A validation or test split that has no label at all stays, as unlabelled pictures."""
    splits = {}
    for role in SPLITS:
        entries = listing.splits.get("" if role == "train" and "" in listing.splits else role, [])
        labelled = [entry for entry in entries if entry.label is not None]
        if entries and not labelled and len(listing.splits) > 1 and role != "train":
            splits[role] = entries
        elif blank := [entry.name for entry in entries if entry.label is None]:
            count = counted(len(blank), "picture[s] [has|have] no label, and [is|are] left out")
            warn(f"{count}: {some(blank)}")
        if labelled:
            splits[role] = labelled
    if not splits:
        raise TuringError(f"no picture in {listing.root} has a label")
    return replace(listing, splits=splits)


def _spelt_alike(listing: Listing, hints: Hints) -> Listing:
    labels = [
        [str(e.label) for e in each if e.label is not None] for each in listing.splits.values()
    ]
    names = one_spelling(labels, hints.classes)
    changed = [f"{label!r} as {name!r}" for label, name in sorted(names.items()) if label != name]
    splits = {
        role: [entry._replace(label=entry.label and names[str(entry.label)]) for entry in each]
        for role, each in listing.splits.items()
    }
    remarks = [f"other spellings are taken so: {some(changed)}"] if changed else []
    return replace(listing, splits=splits, remarks=listing.remarks + remarks)


def read_listing(path: Path, hints: Hints, survey: bool = False) -> Listing:
    if path.is_dir():
        listing = read_folder(path, hints)
        listing = listing if hints.layout == "classes" else _labelled_by_tables(listing, hints)
    elif reviews.is_review_table(path):
        listing = reviews.listing_of(path, latest_rows(path))
    else:
        listing = without_blanks(read_table(path, hints))
    listing = _spelt_alike(listing, hints) if hints.layout == "auto" else listing
    return (listing.surveyed() if survey else listing).frame_by_frame()
