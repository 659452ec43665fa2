"""The table that a review writes. A change is on the disk, whole, before anyone is told of it."""

import contextlib
import functools
import os
import threading
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from turing_jax.data.discovery import reviews
from turing_jax.data.images.decode import file_and_frame
from turing_jax.errors import TuringError
from turing_jax.report.tables import as_csv
from turing_jax.runtime.storage import flush_folder, write_text


@functools.lru_cache(2**16)
def _line(cells: tuple[str, ...]) -> str:
    return as_csv([list(cells)])


class DecisionLog:
    """Rows of other pictures stay, and so do columns and edits that were made by hand."""

    def __init__(self, table: Path) -> None:
        self.table, self._lock = table, threading.Lock()
        self._header, self._rows = list(reviews.COLUMNS), dict[str, reviews.Row]()
        self._read_at: tuple[int, ...] = ()
        self.rows()

    def _stamp(self) -> tuple[int, ...]:
        found = self.table.stat()
        return found.st_ino, found.st_mtime_ns, found.st_size

    def _refresh(self) -> None:
        """If the file has been taken away, what was decided comes back with the next change."""
        if self.table.exists() and (stamp := self._stamp()) != self._read_at:
            if stamp[-1]:
                self._header, self._rows = reviews.read_rows(self.table)
            self._read_at = stamp

    def rows(self) -> dict[str, reviews.Row]:
        with self._lock:
            self._refresh()
            return self._rows

    def path_for(self, path: str) -> str:
        """From the table's folder, so that the two can move together."""
        file, frame = file_and_frame(path)
        found = Path(file).parent.resolve() / Path(file).name
        relative = Path(os.path.relpath(found, self.table.parent.resolve())).as_posix()
        return relative if frame is None else f"{relative}[{frame}]"

    def change(self, changes: dict[str, reviews.Row | None]) -> None:
        """All of them or none. None takes a decision back."""
        with self._lock:
            self._refresh()
            rows = dict(self._rows)
            for key, row in changes.items():
                if row is None:
                    rows.pop(key, None)
                else:
                    rows[key] = rows.get(key, {}) | row
            cells = (tuple(row.get(name, "") for name in self._header) for row in rows.values())
            write_text(self.table, "".join(map(_line, (tuple(self._header), *cells))))
            flush_folder(self.table.resolve().parent)
            self._rows, self._read_at = rows, self._stamp()


@contextlib.contextmanager
def opened(table: Path) -> Iterator[DecisionLog]:
    """For one review at a time."""
    if table.suffix.lower() != ".csv":
        raise TuringError(f"--output must end in .csv, and {table} does not")
    real = table.resolve()
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(FileLock(real.with_name(f".{real.name}.lock"), timeout=0))
        except Timeout:
            raise TuringError(f"another review is writing to {table}") from None
        yield DecisionLog(table)
