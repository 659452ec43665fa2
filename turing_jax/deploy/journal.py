"""The rows that `predict` has made so far, kept beside its output so that it can go on."""

import contextlib
import json
import shutil
from collections.abc import Iterator
from itertools import chain, islice, tee
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from turing_jax.data.cache import stamp
from turing_jax.data.discovery.manifest import Entry
from turing_jax.errors import TuringError
from turing_jax.runtime import storage
from turing_jax.runtime.process import note

Chunk = dict[str, Any]  # plain values, with the rows under "columns"


class Journal:
    """A line for each chunk. It counts while the command and the chunk's files are unchanged."""

    def __init__(self, path: Path, command: object, inputs: Iterator[Entry]) -> None:
        self.path, self.command = path, storage.digest(command)
        with path.open("a+b") as file:
            file.seek(0)
            end = kept = 0
            for line in file:
                if not line.endswith(b"\n"):  # a kill cut it short
                    break
                seal, count, _ = line.split(b" ", 2)
                entries = list(islice(inputs, int(count)))
                if seal.decode() != self._seal(entries):
                    inputs = chain(entries, inputs)
                    break
                end, kept = end + len(line), kept + len(entries)
            file.truncate(end)
        if kept:
            note(f"Going on after the {kept:,} images that were scored before")
        # The model reads one copy, and the other seals its rows.
        self.remaining, self._to_seal = tee(inputs)

    def _seal(self, entries: list[Entry]) -> str:
        def state(entry: Entry) -> str:
            with contextlib.suppress(OSError):
                return stamp(entry.name)
            return entry.name

        return storage.digest((self.command, list(map(state, entries))))

    def completed(self, chunks: Iterator[Chunk]) -> Iterator[Chunk]:
        """Those of earlier tries, and then `chunks`, which are of the `remaining` inputs."""
        with self.path.open() as file:
            yield from (json.loads(line.split(" ", 2)[2]) for line in file)
        with self.path.open("a") as file:
            for chunk in chunks:
                entries = list(islice(self._to_seal, len(chunk["columns"]["path"])))
                print(self._seal(entries), len(entries), json.dumps(chunk), file=file, flush=True)
                yield chunk


@contextlib.contextmanager
def journal_for(output: Path, command: object, inputs: Iterator[Entry]) -> Iterator[Journal]:
    """Its folder goes once the work is done, and outlasts a stop only if it holds any rows."""
    folder = storage.own_scratch(output.resolve())
    folder.mkdir(0o700, parents=True, exist_ok=True)
    path, lock = folder / "rows", FileLock(folder / "lock")
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise TuringError(f"another process is writing {output}") from None
    try:
        storage.clear_scratch(folder)
        yield Journal(path, command, inputs)
        path.unlink()
    finally:
        if not (path.exists() and path.stat().st_size):
            shutil.rmtree(folder, ignore_errors=True)
        lock.release()
