"""Who may write where: one process in a run's folder, and nobody onto a file that is not ours."""

import contextlib
import errno
import os
import socket
import threading
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from turing_jax.errors import TuringError
from turing_jax.runtime.storage import flush, read_json, scratch_folder, sha256, write_json

_WRITTEN = ".turing-written.json"  # the checksums of what we wrote in a folder of results
_MARK_WITHIN = 200  # bytes
_OF_A_MODEL = ("model.json", "weights.safetensors")
_OF_A_RUN = ("config.json", "metrics.json", "names.json", "split.json", "scores.npz", "history.npz")

_HEARTBEAT, _DEAD_AFTER = 20, 180  # seconds


def _identity(path: str | Path) -> tuple[int, int] | None:
    """The same under any spelling, and through any link."""
    with contextlib.suppress(OSError):
        found = os.stat(path)
        return found.st_dev, found.st_ino
    return None


def may_replace(path: Path, mark: str) -> bool:
    """Whether nothing is there, or a file that we wrote, and that has this mark near its start."""
    if not path.is_file():
        return not path.exists()
    with path.open("rb") as file:
        return mark.encode() in file.read(_MARK_WITHIN)


def check_output(output: Path, model: Path | None, inputs: Iterable[str] = ()) -> None:
    """Refuse a file in any model's folder, a link to one of this model's, or one of the inputs."""
    output, own = output.resolve(), list(model.glob("*")) if model else []
    if model and (model.parent / "config.json").exists():
        own += [model.parent / name for name in _OF_A_RUN]
    in_a_model = all((output.parent / name).exists() for name in _OF_A_MODEL)
    if in_a_model or output.is_file() and _identity(output) in map(_identity, own):
        raise TuringError(f"{output} is in a model, or a file of one; choose another output")
    if output.is_file() and _identity(output) in map(_identity, inputs):
        raise TuringError(f"{output} is one of the inputs; choose another output")


def _ours(folder: Path) -> list[str]:
    return read_json(folder / _WRITTEN)["sha256"] if (folder / _WRITTEN).exists() else []


def check_results(folder: Path, names: Iterable[str]) -> None:
    for path in (folder / name for name in names):
        check_output(path, None)
        if path.exists() and not (path.is_file() and sha256(path) in _ours(folder)):
            raise TuringError(
                f"{folder} holds other results, or a {path.name} that was changed; "
                "move that away, or choose another output folder"
            )


@contextlib.contextmanager
def results_in(folder: Path) -> Iterator[Path]:
    """Yield a scratch folder, whose files then replace only those that an earlier call wrote."""
    with scratch_folder(folder) as scratch:
        yield scratch
        flush(scratch)
        files = sorted(scratch.iterdir())
        check_results(folder, (path.name for path in files))
        write_json(folder / _WRITTEN, {"sha256": sorted({*_ours(folder), *map(sha256, files)})})
        for path in files:
            path.replace(folder / path.name)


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
    """One process at a time, also where hosts do not see each other's locks."""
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
