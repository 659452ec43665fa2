"""A review's decisions: every change in SQLite, and their present state in the CSV table beside it.

Each row of the table carries the number of the last change that the table had then. So whatever
copy is saved over it, its edits can be told from what it merely lacks.
"""

import contextlib
import functools
import itertools
import json
import re
import sqlite3
import threading
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from turing_jax.data.discovery import reviews
from turing_jax.data.discovery.reviews import COLUMNS, SAMPLED, VERSION, Row, decision_of
from turing_jax.errors import TuringError, warn
from turing_jax.runtime.spreadsheets import as_csv
from turing_jax.runtime.storage import digest, flush_folder, write_text

_SCHEMA = """
CREATE TABLE IF NOT EXISTS changes (
    number INTEGER PRIMARY KEY,
    time TEXT DEFAULT CURRENT_TIMESTAMP,
    author TEXT,     -- a page; empty for an edit of the table
    action INTEGER,  -- equal for those that are undone together; NULL once they cannot be
    key TEXT, row TEXT, replaced TEXT
);
CREATE INDEX IF NOT EXISTS by_author ON changes (author, action);
CREATE TABLE IF NOT EXISTS lists (name TEXT PRIMARY KEY, items TEXT);
"""
_THE_TABLE = ""  # as an author
SETTLE_SECONDS = 0.1  # a file that is younger may still be being saved


class Change(NamedTuple):
    number: int
    author: str
    row: Row | None


@functools.lru_cache(2**16)
def _line(cells: tuple[str, ...]) -> str:
    return as_csv([list(cells)]).removesuffix("\n")


def store_of(table: Path) -> Path:
    return Path(f"{table.resolve()}.sqlite")


class DecisionLog:
    """Use it within `current()`. Any number of threads and processes may share a table."""

    def __init__(self, table: Path, writes: bool = True) -> None:
        self.table, self.writes, self._lock = table, writes, threading.Lock()
        self.conflicts: list[str] = []  # edits of the table that came too late
        self.respelt: dict[str, str] = {}  # labels that a spreadsheet may have changed by itself
        if writes:
            if table.suffix.lower() != ".csv":
                raise TuringError(f"--output must end in .csv, and {table} does not")
            if self._stamp():
                reviews.read_rows(table)  # so that no store is made beside some other table
            table.parent.mkdir(parents=True, exist_ok=True)
        with self._faults_named():
            path = store_of(table) if writes else ":memory:"
            self._db = sqlite3.connect(path, 30, isolation_level=None, check_same_thread=False)
            if not writes:
                with contextlib.closing(sqlite3.connect(store_of(table))) as stored:
                    stored.backup(self._db)
            self._db.executescript(_SCHEMA)
        self._forget()

    def close(self) -> None:
        self._db.close()

    @contextlib.contextmanager
    def _faults_named(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            raise OSError(f"{store_of(self.table)}: {error}") from error

    def _forget(self) -> None:
        self.version, self.rows = 0, dict[str, Row]()
        self._history = defaultdict[str, list[Change]](list)
        self._read_at: tuple[int, ...] | None = None

    def _stamp(self) -> tuple[int, ...]:
        """Empty where there is no table, or an empty file."""
        found = self.table.stat() if self.table.exists() else None
        return (found.st_mtime_ns, found.st_ino, found.st_size) if found and found.st_size else ()

    @contextlib.contextmanager
    def current(self) -> Iterator["DecisionLog"]:
        """A transaction, with all that others did. It ends with the table written, or is undone."""
        with self._lock, self._faults_named():
            self._db.execute("BEGIN IMMEDIATE")
            try:
                query = "SELECT key, number, author, row FROM changes WHERE number > ?"
                for key, number, author, row in self._db.execute(query, [self.version]):
                    self._remember(key, Change(number, author, json.loads(row)))
                if edited := self._stamp() != self._read_at:
                    self._take_in_the_table()
                written = self._db.total_changes
                yield self
                if self.writes and self._history and (edited or self._db.total_changes > written):
                    self._write_the_table()
                self._db.commit()
            except BaseException:
                self._db.rollback()
                self._forget()
                raise

    def listed(self, name: str) -> list[str]:
        found = self._db.execute("SELECT items FROM lists WHERE name = ?", [name]).fetchone()
        return json.loads(found[0]) if found else []

    def put_list(self, name: str, items: list[str]) -> None:
        if items != self.listed(name):
            self._db.execute("REPLACE INTO lists VALUES (?, ?)", [name, json.dumps(items)])

    def _remember(self, key: str, change: Change) -> None:
        self._history[key].append(change)
        self.version = change.number
        if change.row:
            self.rows[key] = change.row
        else:
            self.rows.pop(key, None)

    def _record(self, key: str, row: Row | None, author: str, action: int | None = None) -> None:
        row = row and {name: cell for name, cell in row.items() if cell or name in COLUMNS}
        if row != (before := self.rows.get(key)):
            self._db.execute(
                "INSERT INTO changes (number, author, action, key, row, replaced) "
                "VALUES (?, ?, ?, ?, ?, ?)",
                [self.version + 1, author, action, key, json.dumps(row), json.dumps(before)],
            )
            self._remember(key, Change(self.version + 1, author, row))

    def changed_since(self, version: int) -> list[str]:
        """The oldest first."""
        latest = {key: changes[-1].number for key, changes in self._history.items()}
        return sorted((key for key in latest if latest[key] > version), key=latest.__getitem__)

    # What pages do.

    def change(self, author: str, changes: dict[str, Row | None]) -> None:
        """One action, which `undo` takes back. None undecides. Other cells of a row stay."""
        action = self.version + 1
        for key, row in changes.items():
            self._record(key, row and self.rows.get(key, {}) | row, author, action)

    def last_action(self, author: str) -> list[tuple[str, Row | None, Row | None]]:
        """Each picture of this author's, with its row after and before."""
        found = self._db.execute(
            "SELECT key, row, replaced FROM changes WHERE author = ?1 AND action = "
            "(SELECT max(action) FROM changes WHERE author = ?1)",
            [author],
        )
        return [(key, json.loads(row), json.loads(replaced)) for key, row, replaced in found]

    def undo(self, author: str) -> list[str]:
        """Return the pictures that were restored. What others have changed since stays."""
        restored = []
        for key, row, before in self.last_action(author):
            if decision_of(now := self.rows.get(key)) == decision_of(row):
                theirs = {n: c for n, c in (now or {}).items() if c != (row or {}).get(n)}
                self._record(key, before and before | theirs, author)
                restored.append(key)
        self._db.execute(
            "UPDATE changes SET action = NULL WHERE author = ?1 AND action = "
            "(SELECT max(action) FROM changes WHERE author = ?1)",
            [author],
        )
        return restored

    # The random sample.

    def sampled(self) -> list[str]:
        """The unbroken run of decided pictures from the start of its order."""
        return list(itertools.takewhile(self.rows.__contains__, self.listed(SAMPLED)))

    def order_the_sample(self, keys: Iterable[str]) -> list[str]:
        """The rest follow that run, in an order that their content alone decides."""
        run = self.sampled()
        self.put_list(SAMPLED, order := run + sorted(set(keys) - set(run), key=digest))
        return order

    # The table.

    def _row_at(self, key: str, version: int) -> Row:
        past = (each for each in reversed(self._history.get(key, ())) if each.number <= version)
        return next((each.row for each in past), None) or {}

    def _decided_since(self, key: str, version: int) -> bool:
        return any(each.author and each.number > version for each in self._history.get(key, ()))

    def _merged(self, key: str, row: Row, version: int | None, labels: set[str]) -> Row | None:
        """The present row, with what this copy of it has changed."""
        if version is None:  # typed by hand, or saved by an earlier release
            past = self._history.get(key, ())
            alike = [each.number for each in past if decision_of(each.row) == decision_of(row)]
            version = max(alike, default=self.version)
        base, now = self._row_at(key, version), self.rows.get(key)
        edits = {n: row.get(n, "") for n in {*base, *row} if row.get(n, "") != base.get(n, "")}
        notes = {name: cell for name, cell in edits.items() if name not in ("decision", "label")}
        if self._decided_since(key, version):
            if decision_of(row) not in (decision_of(base), decision_of(now)):
                self.conflicts.append(row["path"])
            return now and now | notes
        old, new = base.get("label", ""), edits.get("label", "")
        if now and new not in labels and all(re.search(r"\d", each) for each in (old, new)):
            self.respelt[old] = new  # as 007 becomes 7, and 3/4 a date
            return now | notes
        return (now or row) | edits

    def _take_in_the_table(self) -> None:
        while self._stamp() and 0 <= time.time() - self._stamp()[0] / 1e9 < SETTLE_SECONDS:
            time.sleep(SETTLE_SECONDS)
        self._read_at = self._stamp()
        if not self._read_at:
            return
        header, copy = reviews.read_rows(self.table)
        self.put_list("header", [name for name in header if name != VERSION])
        stated = {key: row.pop(VERSION, "") for key, row in copy.items()}
        versions = {
            key: int(text) for key, text in stated.items() if re.fullmatch(r"\d{1,15}", text)
        }
        marked = [key for key, row in copy.items() if reviews.is_true(row.pop(SAMPLED, ""))]
        if not self._history:  # a table without its store
            self.version = max(versions.values(), default=0)
            self.put_list(SAMPLED, sorted(marked, key=digest))
        labels = {row["label"] for row in self.rows.values()}
        age = min(versions.values(), default=0)
        for key in [key for key in self.rows if key not in copy]:
            if self._row_at(key, age) and not self._decided_since(key, age):
                self._record(key, None, _THE_TABLE)
        for key, row in copy.items():
            self._record(key, self._merged(key, row, versions.get(key), labels), _THE_TABLE)

    def _write_the_table(self) -> None:
        sampled, used = set(self.sampled()), set().union(*self.rows.values())
        header = [*dict.fromkeys([*self.listed("header"), *COLUMNS, SAMPLED, *sorted(used)])]

        def line(key: str, row: Row) -> str:
            row = row | {SAMPLED: "true" if key in sampled else "false"}
            return f"{_line(tuple(row.get(name, '') for name in header))},{self.version}\n"

        text = as_csv([[*map(reviews.heading_of, header), VERSION]])
        text += "".join(itertools.starmap(line, self.rows.items()))
        if not self._read_at or self.table.read_bytes() != text.encode(errors="backslashreplace"):
            write_text(self.table, text)
            flush_folder(self.table.resolve().parent)
            self._read_at = self._stamp()


def latest_rows(table: Path) -> dict[str, Any]:
    """The table's rows, with whatever its store knows better. Nothing is written."""
    if not store_of(table).exists():
        return reviews.read_rows(table)[1]
    with contextlib.closing(DecisionLog(table, writes=False)) as log, log.current():
        for old, new in log.respelt.items():
            raise TuringError(
                f"{table} says {new!r} where the review saved {old!r}, as a spreadsheet would; "
                "start `turing review` on it, which asks which is meant"
            )
        if log.conflicts:
            message = f"{len(log.conflicts)} edits in {table} are older than the review's own"
            warn(f"{message} decisions, which hold: {log.conflicts[0]}")
        sampled = set(log.sampled())
        return {key: row | {SAMPLED: str(key in sampled)} for key, row in log.rows.items()}
