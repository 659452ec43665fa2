"""Decoding many pictures, and what training keeps for next time: their pixels and embeddings.

The cache is private, checked and bounded.
"""

import contextlib
import json
import math
import os
import shutil
import sqlite3
import tempfile
import zlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from tqdm.auto import tqdm

from turing_jax.data.images.decode import file_of
from turing_jax.data.images.preprocess import Item, Preprocessing
from turing_jax.errors import TuringError
from turing_jax.runtime.process import usable_cores
from turing_jax.runtime.storage import (
    check_room,
    clear_scratch,
    digest,
    private_cache,
    replacing,
    sha256,
    write_json,
)
from turing_jax.runtime.tables import DiskTable

_AT_ONCE, _BYTES_AT_ONCE = 256, 2**26

# Raise it whenever the same file or weights would give other numbers. Older entries are dropped.
VERSION = 4
MOST_BYTES = 20 * 10**9
_KINDS = ("pictures", "embeddings", "compiled")


def at_once(shape: Sequence[int]) -> int:
    """How many decoded samples of this shape to hold in memory."""
    return max(1, min(_AT_ONCE, _BYTES_AT_ONCE // math.prod(shape)))


def try_decoding(items: Sequence[Item], preprocessing: Preprocessing) -> list[Any]:
    """Return each item's pixels and own size, or its error."""

    def attempt(item: Item) -> Any:
        try:
            return preprocessing.decode(item)
        except TuringError as error:
            return TuringError(str(error))  # without the frames, which hold the picture
        except MemoryError:
            return TuringError(f"cannot read {item}: there is not enough memory to resize it")

    with ThreadPoolExecutor(usable_cores()) as pool:
        results = list(pool.map(attempt, items))
    # Tried again alone, since it may have been a neighbour that took all the memory.
    pairs = zip(items, results, strict=True)
    return [attempt(item) if isinstance(result, TuringError) else result for item, result in pairs]


def decode_all(items: Sequence[Item], preprocessing: Preprocessing) -> Iterator[Any]:
    """Yield what each decodes to; or, once all were tried, name the first that failed."""
    faults, remaining = [], iter(tqdm(items, "decoding", delay=2))
    while chunk := list(islice(remaining, at_once(preprocessing.shape))):
        results = try_decoding(chunk, preprocessing)
        faults += [result for result in results if isinstance(result, TuringError)]
        if not faults:
            yield from results
    if faults:
        others = f"; {len(faults) - 1} more files cannot be read either" if faults[1:] else ""
        raise TuringError(f"{faults[0]}{others}")


def decoded(items: Sequence[Item], preprocessing: Preprocessing) -> tuple[DiskTable, np.ndarray]:
    """Return their pixels, in a file that goes when they do, and their own sizes."""
    sizes = []
    check_room(private_cache(), len(items) * math.prod(preprocessing.shape))
    # Not in the system's temporary folder, which may itself be memory.
    with tempfile.TemporaryFile(dir=private_cache()) as file:
        for pixels, size in decode_all(items, preprocessing):
            file.write(pixels.tobytes())
            sizes.append(size)
        file.flush()
        return DiskTable(file, (len(items), *preprocessing.shape)), np.array(sizes)


def _entry(kind: str, key: object) -> Path | None:
    if not (cache := private_cache()):
        return None
    folder = cache / kind / f"{VERSION}-{digest(key)[:24]}"
    folder.mkdir(0o700, parents=True, exist_ok=True)
    folder.touch()
    return folder


def stamp(path: str) -> str:
    """It changes whenever the file does."""
    found = os.stat(file_of(path))
    return digest((path, found.st_size, found.st_mtime_ns, found.st_ctime_ns))


def _index(folder: Path, checked: bool) -> list[list]:
    """Each cached row's file, its stamp, and its size; nothing if they are absent or damaged."""
    try:
        rows, seal = json.loads((folder / "index.json").read_bytes())
        return rows if not checked or seal == digest((rows, sha256(folder / "pixels.npy"))) else []
    except (OSError, ValueError):
        return []


def _rows_in(path: Path, count: int, rule: Preprocessing) -> DiskTable:
    with path.open("rb") as file:
        return DiskTable(file, (count, *rule.shape))


def pictures(key: object, paths: list[str], rule: Preprocessing) -> tuple[DiskTable, np.ndarray]:
    """Like `decoded`, but only files that are new or changed since the last time are decoded."""
    if not (folder := _entry("pictures", (key, rule))):
        return decoded(paths, rule)
    pixels, stamps = folder / "pixels.npy", [stamp(os.path.abspath(path)) for path in paths]
    with FileLock(folder / "lock"):
        known = _index(folder, checked=True)
        if [each for _, each, _ in known] != stamps:
            clear_scratch(folder)
            check_room(folder, len(paths) * math.prod(rule.shape))
            old = _rows_in(pixels, len(known), rule) if known else np.empty(0)
            kept = {state: (row, size) for row, (_, state, size) in enumerate(known)}
            files, known = list(zip(paths, stamps, strict=True)), []
            fresh = decode_all([path for path, state in files if state not in kept], rule)
            # Written in sequence: a full disk is then an error, where a memory map would crash.
            with replacing(pixels) as scratch, scratch.open("wb") as file:
                scratch.chmod(0o600)
                form = {"descr": "|u1", "fortran_order": False, "shape": (len(paths), *rule.shape)}
                np.lib.format.write_array_header_1_0(file, form)
                for path, state in files:
                    row, size = kept.get(state) or next(fresh)
                    file.write(np.asarray(old[row] if state in kept else row).tobytes())
                    known.append([os.path.abspath(path), state, list(size)])
            fresh.close()  # type: ignore[attr-defined]
            write_json(folder / "index.json", [known, digest((known, sha256(pixels)))])
        return _rows_in(pixels, len(known), rule), np.array([size for *_, size in known])


class Embeddings:
    """Rows of float32 by their sample's hash. Each goes when the path that owns it is gone."""

    def __init__(self, path: Path | None) -> None:
        if path:
            path.touch(0o600)
        self.table = sqlite3.connect(path or ":memory:", timeout=60)
        # It does not wait for the disk: what a power cut damages is noticed, and computed again.
        self.table.executescript(
            "PRAGMA synchronous = OFF; "
            "PRAGMA auto_vacuum = FULL; PRAGMA secure_delete = ON; CREATE TABLE IF NOT EXISTS "
            "rows (key INTEGER PRIMARY KEY, owner BLOB, checksum INTEGER, value BLOB)"
        )

    def get(self, key: int, owner: Path) -> np.ndarray | None:
        found = "SELECT checksum, CAST(value AS BLOB), CAST(owner AS BLOB) FROM rows WHERE key = ?"
        checksum, value, before = self.table.execute(found, [key]).fetchone() or (None, b"", b"")
        if checksum != zlib.crc32(value or b"", key % 2**32):
            return None
        if before != bytes(owner):
            self.table.execute("UPDATE rows SET owner = ? WHERE key = ?", [bytes(owner), key])
        return np.frombuffer(value, np.float32)

    def put(self, key: int, owner: Path, value: np.ndarray) -> None:
        row = key, bytes(owner), zlib.crc32(value.tobytes(), key % 2**32), value.tobytes()
        self.table.execute("INSERT OR REPLACE INTO rows VALUES (?, ?, ?, ?)", row)

    def drop_orphans(self) -> None:
        self.table.create_function("is_there", 1, lambda b: os.path.exists(file_of(os.fsdecode(b))))
        self.table.execute("DELETE FROM rows WHERE NOT is_there(CAST(owner AS BLOB))")


@contextlib.contextmanager
def _opened(folder: Path | None) -> Iterator[Embeddings]:
    """A file that is damaged is dropped, and the error goes on to whoever can start again."""
    try:
        store = Embeddings(folder and folder / "rows.db")
        with contextlib.closing(store.table), store.table:
            yield store
    except sqlite3.DatabaseError as error:
        if folder and "locked" not in str(error):
            shutil.rmtree(folder, ignore_errors=True)
        raise


def embeddings(encoder_key: str) -> contextlib.AbstractContextManager[Embeddings]:
    return _opened(_entry("embeddings", encoder_key))


def _is_stale(entry: Path) -> bool:
    if entry.parent.name == "compiled":
        return False
    if not entry.name.startswith(f"{VERSION}-"):
        return True
    if entry.parent.name == "embeddings":
        with contextlib.suppress(sqlite3.DatabaseError), _opened(entry) as store:
            store.drop_orphans()
    return not all(os.path.exists(file_of(path)) for path, *_ in _index(entry, checked=False))


def tidy() -> None:
    """Drop what is gone or of an older version, and then the longest unused past `MOST_BYTES`."""
    cache, total = private_cache(), 0
    entries = [entry for kind in _KINDS if cache for entry in cache.glob(f"{kind}/*")]
    with contextlib.suppress(OSError):  # another process may be tidying too
        for entry in sorted(entries, key=os.path.getmtime, reverse=True):
            size = sum(path.stat().st_size for path in (entry, *entry.glob("*")))
            if _is_stale(entry) or total + size > MOST_BYTES:
                shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
            else:
                total += size
