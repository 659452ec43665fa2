"""Tables that are too large to hold: on disk, or computed as they are read.

Each has `shape`, `dtype` and `table[rows]`, as an array has. A memory map would not do, since the
pages that it touches count as the process's memory.
"""

import errno
import math
import os
import tempfile
import weakref
from collections.abc import Callable, Iterator
from typing import IO, Any

import numpy as np

from turing_jax.runtime.storage import check_room, private_cache

_MOST_BYTES_IN_MEMORY = 2**26
_NUMBERS_AT_ONCE, _ROWS_AT_ONCE = 2**22, 1024


class DiskTable:
    """Arrays of one shape, end to end in a file."""

    def __init__(self, file: IO[bytes], shape: tuple[int, ...], dtype: type = np.uint8) -> None:
        """The rows are the last thing in `file`, which may be closed or deleted afterwards."""
        self.shape, self.dtype, self.rows = shape, np.dtype(dtype), np.arange(shape[0])
        self.row_bytes = math.prod(shape[1:]) * self.dtype.itemsize
        self.descriptor = os.dup(file.fileno())
        self.start = os.fstat(self.descriptor).st_size - len(self) * self.row_bytes
        weakref.finalize(self, os.close, self.descriptor)

    def __len__(self) -> int:
        return self.shape[0]

    def _offsets(self, index: Any) -> np.ndarray:
        return np.asarray(self.start + self.rows[index] * self.row_bytes)

    def __getitem__(self, index: Any) -> np.ndarray:
        offsets = self._offsets(index)
        found = np.empty((offsets.size, self.row_bytes), np.uint8)
        for offset, into in zip(offsets.ravel().tolist(), found, strict=True):
            os.preadv(self.descriptor, [into.data], offset)
        return found.view(self.dtype).reshape(*offsets.shape, *self.shape[1:])

    def __setitem__(self, index: Any, values: Any) -> None:
        for offset, row in zip(self._offsets(index).tolist(), values, strict=True):
            written = os.pwrite(self.descriptor, row.astype(self.dtype).tobytes(), offset)
            if written < self.row_bytes:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


class LazyTable:
    """`read` computes the rows whose numbers it is given."""

    def __init__(self, read: Callable[[np.ndarray], np.ndarray], count: int) -> None:
        self.read, self.rows = read, np.arange(count)
        first = read(self.rows[:1])
        self.shape, self.dtype = (count, *first.shape[1:]), first.dtype

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> np.ndarray:
        rows = np.asarray(self.rows[index])
        return self.read(rows.ravel()).reshape(*rows.shape, *self.shape[1:])


def _fits_in_memory(shape: tuple[int, ...]) -> bool:
    return 4 * math.prod(shape) <= _MOST_BYTES_IN_MEMORY


def empty_table(rows: int, columns: int) -> Any:
    """Of float32, in memory if it is small."""
    if _fits_in_memory((rows, columns)):
        return np.empty((rows, columns), np.float32)
    check_room(private_cache(), 4 * rows * columns)
    # Not in the system's temporary folder, which may itself be memory.
    with tempfile.TemporaryFile(dir=private_cache()) as file:
        file.truncate(4 * rows * columns)
        return DiskTable(file, (rows, columns), np.float32)


def derived(function: Callable[..., np.ndarray], *tables: Any) -> Any:
    """A function of the tables' rows. A small result is computed once, and kept."""
    table = LazyTable(lambda rows: function(*(each[rows] for each in tables)), len(tables[0]))
    return function(*(each[:] for each in tables)) if _fits_in_memory(table.shape) else table


def selected(table: Any, index: Any) -> LazyTable:
    """Like `table[index]`, but nothing is read yet."""
    chosen = np.arange(len(table))[index]
    return LazyTable(lambda rows: table[chosen[rows]], len(chosen))


def concatenated(first: Any, second: Any) -> LazyTable:
    def read(rows: np.ndarray) -> np.ndarray:
        in_first = rows < len(first)
        upper, lower = first[rows[in_first]], second[rows[~in_first] - len(first)]
        found = np.empty((len(rows), *upper.shape[1:]), upper.dtype)
        found[in_first], found[~in_first] = upper, lower
        return found

    return LazyTable(read, len(first) + len(second))


def in_pieces(table: Any) -> Iterator[tuple[slice, np.ndarray]]:
    """Read a table from top to bottom, a few megabytes at a time."""
    step = max(1, min(_ROWS_AT_ONCE, _NUMBERS_AT_ONCE // math.prod(table.shape[1:])))
    for start in range(0, len(table), step):
        rows = slice(start, start + step)
        yield rows, table[rows]
