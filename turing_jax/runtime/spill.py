"""Tables that are too large to hold: on disk, or computed as they are read.

A memory map would not do, since the pages that it touches count as the process's memory.
"""

import copy
import io
import math
import os
import tempfile
import weakref
from collections.abc import Callable, Iterator
from typing import IO, Any

import numpy as np

from turing_jax.runtime.storage import private_cache

_MOST_BYTES_IN_MEMORY = 2**26
_NUMBERS_AT_ONCE, _ROWS_AT_ONCE = 2**22, 1024


class Spilled:
    """Rows of float32. `table[rows]` is a view of those rows, and `np.asarray` reads a view."""

    dtype = np.dtype(np.float32)

    def __init__(self, rows: int, columns: int) -> None:
        self.rows, self.columns = np.arange(rows), columns
        self.file: io.BufferedIOBase = io.BytesIO()
        if 4 * rows * columns > _MOST_BYTES_IN_MEMORY:
            # Not in the system's temporary folder, which may itself be memory.
            self.file = tempfile.TemporaryFile(dir=private_cache())  # noqa: SIM115
        self.whole: Spilled | None = None
        weakref.finalize(self, self.file.close)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), self.columns

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, rows: slice | np.ndarray) -> "Spilled":
        view = copy.copy(self)
        view.rows, view.whole = self.rows[rows], self  # which keeps the file open
        return view

    def __setitem__(self, rows: slice | np.ndarray, values: Any) -> None:
        for row, numbers in zip(self.rows[rows], values, strict=True):
            self.file.seek(4 * self.columns * int(row))
            self.file.write(numbers.astype(np.float32).tobytes())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        values = np.empty(self.shape, np.float32)
        for row, numbers in zip(self.rows, values, strict=True):
            self.file.seek(4 * self.columns * int(row))
            self.file.readinto(numbers.data)
        return values.astype(dtype or np.float32, copy=False)


class FileRows:
    """uint8 arrays of one shape, end to end in a file. `table[rows]` reads those."""

    dtype = np.dtype(np.uint8)

    def __init__(self, file: IO[bytes], shape: tuple[int, ...]) -> None:
        """The rows are the last thing in `file`, which may be closed or deleted afterwards."""
        self.shape, self.rows, self.row_bytes = shape, np.arange(shape[0]), math.prod(shape[1:])
        self.descriptor = os.dup(file.fileno())
        self.start = os.fstat(self.descriptor).st_size - math.prod(shape)
        weakref.finalize(self, os.close, self.descriptor)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: Any) -> np.ndarray:
        rows = np.asarray(self.rows[rows])
        found = np.empty((rows.size, self.row_bytes), np.uint8)
        for row, into in zip(rows.ravel().tolist(), found, strict=True):
            os.preadv(self.descriptor, [into], self.start + row * self.row_bytes)
        return found.reshape(*rows.shape, *self.shape[1:])


class Derived:
    """A function of the rows of some tables, which is applied to the rows that are read."""

    def __init__(self, function: Callable[..., np.ndarray], *tables: Any) -> None:
        self.function, self.tables = function, tables
        self.shape = (len(tables[0]), *self[:1].shape[1:])

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice | np.ndarray) -> np.ndarray:
        return self.function(*(np.asarray(table[rows]) for table in self.tables))


def derived(function: Callable[..., np.ndarray], *tables: Any) -> Any:
    """A small result is computed once, and kept."""
    table = Derived(function, *tables)
    return table if 4 * math.prod(table.shape) > _MOST_BYTES_IN_MEMORY else table[:]


def in_pieces(table: Any) -> Iterator[tuple[slice, np.ndarray]]:
    """Read a table from top to bottom, a few megabytes at a time."""
    step = max(1, min(_ROWS_AT_ONCE, _NUMBERS_AT_ONCE // math.prod(table.shape[1:])))
    for start in range(0, len(table), step):
        rows = slice(start, start + step)
        yield rows, np.asarray(table[rows])
