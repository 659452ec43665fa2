"""One process at a time in a folder, also where hosts do not see each other's locks."""

import contextlib
import errno
import os
import socket
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from turing_jax.errors import TuringError
from turing_jax.runtime.storage import scratch_folder

_HEARTBEAT, _DEAD_AFTER = 20, 180  # seconds


def _this_owner() -> list[str]:
    """A Slurm job that is requeued on another host is still the same owner."""
    return [socket.gethostname(), *filter(None, [os.getenv("SLURM_JOB_ID")])]


def _claim(owner: Path) -> None:
    """Under this host's lock, so a file from this host is a dead process's."""
    with contextlib.suppress(FileNotFoundError):
        same = set(owner.read_text().splitlines()) & set(_this_owner())
        if same or time.time() - owner.stat().st_mtime > _DEAD_AFTER:
            owner.unlink()
    try:
        with owner.open("x") as file:
            file.write("\n".join(_this_owner()))
    except OSError as error:
        if error.errno not in (errno.EEXIST, errno.ESTALE):  # gcsfuse says the second, on closing
            raise
        raise TuringError(
            f"{owner.parent} is in use by another host; if its process is dead, wait "
            f"{_DEAD_AFTER // 60} minutes or delete {owner}"
        ) from error


@contextlib.contextmanager
def owning(folder: Path) -> Iterator[None]:
    lock, owner, done = folder / ".lock", folder / ".owner", threading.Event()

    def show_life() -> None:
        while not done.wait(_HEARTBEAT):
            with contextlib.suppress(OSError):
                os.utime(owner)

    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(FileLock(lock, timeout=0))
        except Timeout:
            raise TuringError(
                f"{folder} is in use by another process; if that one is dead, delete {lock}"
            ) from None
        _claim(owner)
        stack.callback(owner.unlink, missing_ok=True)
        stack.callback(done.set)
        threading.Thread(target=show_life, daemon=True).start()
        yield


def check_renaming(folder: Path) -> None:
    """Checkpoints are folders that get their names once complete, which a flat bucket refuses."""
    with scratch_folder(folder) as scratch:
        (scratch / "old").mkdir()
        (scratch / "old" / "file").touch()
        try:
            (scratch / "old").rename(scratch / "new")
        except OSError as error:
            raise TuringError(
                f"folders in {folder} cannot be renamed ({error.strerror}), which checkpoints "
                "need; a bucket must have a hierarchical namespace"
            ) from error
