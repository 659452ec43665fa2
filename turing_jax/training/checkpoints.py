"""Training state on disk. The only module that knows Orbax."""

import shutil
import tempfile
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp

from turing_jax.errors import TuringError
from turing_jax.runtime.devices import barrier, is_writer
from turing_jax.runtime.storage import flush

_KEPT = 2  # so that there is one to fall back on if the last is damaged
_OVERHEAD_PER_ARRAY = 4096


def _checkpointer() -> Any:
    """One that involves no other process: the state is replicated, so each has all of it."""
    this = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(
        primary_host=this, active_processes={this}, barrier_sync_key_prefix=f"process{this}"
    )
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=alone)
    return ocp.Checkpointer(handler, multiprocessing_options=alone)


def _off_thread(work: Callable[[], Any]) -> Any:
    """Orbax starts an asyncio loop, and a notebook's thread is already running one."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(work).result()


def _check_room(folder: Path, arrays: dict[str, np.ndarray]) -> None:
    """On a full disk this raises one error, where Orbax's threads would print dozens."""
    with tempfile.TemporaryFile(dir=folder) as probe:
        for array in arrays.values():
            probe.write(bytes(array.nbytes + _OVERHEAD_PER_ARRAY))


class Checkpoints:
    """Folders named by step. A folder gets its name only once it is complete.

    The steps in `keep` are never pruned. A file STEP.keep says so to later runs of other settings.
    """

    def __init__(self, folder: Path, keep: Collection[int] = ()) -> None:
        self.folder, self.keep = folder.resolve(), keep

    def steps(self) -> list[int]:
        return sorted(int(path.name) for path in self.folder.glob("*") if path.name.isdigit())

    def save(self, step: int, arrays: dict[str, np.ndarray]) -> None:
        if is_writer():
            try:
                self._write(step, arrays)
            except (OSError, ValueError) as error:
                cause = str(error).splitlines()[0][:300]
                raise TuringError(
                    f"could not save step {step} in {self.folder}: {cause}"
                ) from error
        barrier()

    def _write(self, step: int, arrays: dict[str, np.ndarray]) -> None:
        scratch = self.folder / "incomplete"
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir(parents=True)
        _check_room(scratch, arrays)
        _off_thread(lambda: _checkpointer().save(scratch / "new", arrays))
        flush(scratch)
        if step in self.keep:
            (self.folder / f"{step}.keep").touch()
        (scratch / "new").rename(self.folder / str(step))
        for old in self.steps()[:-_KEPT]:
            if not (self.folder / f"{old}.keep").exists():
                (self.folder / str(old)).rename(scratch / str(old))
        shutil.rmtree(scratch)

    def latest(self) -> dict[str, np.ndarray] | None:
        steps = self.steps()
        return self.read(steps[-1]) if steps else None

    def read(self, step: int) -> dict[str, np.ndarray]:
        path = self.folder / str(step)
        try:
            return _off_thread(lambda: _checkpointer().restore(path))
        except Exception as error:  # Orbax raises many kinds, bare Exception among them.
            if not path.exists():
                raise TuringError(f"training pruned {path} as it was read; try again") from error
            raise TuringError(f"{path} is damaged; delete it to train on from before it") from error
