"""Where files are kept, and writing them so that a reader sees all of one or none."""

import contextlib
import csv
import errno
import fcntl
import hashlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from importlib import resources
from pathlib import Path
from typing import Any

import platformdirs

from turing_jax.errors import TuringError, stop_if_signalled

_SCRATCH = ".turing-incomplete-"


def cache_folder() -> Path:
    return platformdirs.user_cache_path("turing_jax")


def private_cache() -> Path | None:
    """The cache, closed to other users; None where it cannot be written."""
    folder = cache_folder()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        folder.chmod(folder.stat().st_mode & 0o700)
    except OSError:
        return None
    return folder if os.access(folder, os.W_OK) else None


def data_folder() -> Path:
    return Path(os.environ.get("TURING_DATA_DIR") or cache_folder()).expanduser()


def local_path(path: str | os.PathLike[str]) -> Path:
    """A path as a user means it: `~` is the home folder, and an address is no folder."""
    if re.match(r"[A-Za-z][\w+.-]+:/", os.fspath(path)):
        raise TuringError(
            f"{path} is an address, not a path; mount it (a hierarchical bucket: with gcsfuse) "
            "and give the mounted folder"
        )
    return Path(path).expanduser()


def from_here(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def flush(path: Path) -> None:
    """Put a file, or a folder's files, on the disk, so that a power cut cannot empty them."""
    for file in path.rglob("*") if path.is_dir() else [path]:
        if file.is_file():
            with file.open("rb+") as handle:
                os.fsync(handle.fileno())
    stop_if_signalled()  # the last moment before it replaces anything


def flush_folder(folder: Path) -> None:
    """Put its list of names on the disk, so that a power cut cannot undo a replacement."""
    handle = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(handle)
    finally:
        os.close(handle)


def check_room(folder: Path | None, needed: int) -> None:
    """Before the work that would fill the disk. None stands for the system's temporary folder."""
    folder = (folder or Path(tempfile.gettempdir())).absolute()
    folder = next(each for each in (folder, *folder.parents) if each.exists())
    usage = shutil.disk_usage(folder)
    if usage.total and usage.free < needed:  # some mounts state no size
        raise TuringError(
            f"the disk of {folder} has {usage.free / 1e6:,.1f} MB free, and "
            f"{needed / 1e6:,.1f} MB are needed; make room there"
            + ", or set XDG_CACHE_HOME to another folder"
            * folder.is_relative_to(cache_folder())
        )


@contextlib.contextmanager
def exclusive(folder: Path) -> Iterator[None]:
    """Wait for whoever else holds this folder. It leaves no file, and a kill releases it."""
    folder.mkdir(parents=True, exist_ok=True)
    handle = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # NFS locks no folders
            fcntl.flock(handle, fcntl.LOCK_EX)
        yield
    finally:
        os.close(handle)


def own_scratch(path: Path) -> Path:
    """Beside it, and the same every time, so that the next writer finds what a killed one left."""
    return path.with_name(_SCRATCH + digest(path.name)[:16])


@contextlib.contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    """A folder of this writer's own, on the same file system as its target."""
    try:
        parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=_SCRATCH, dir=parent) as name:
            yield Path(name)
    except OSError as error:
        if error.errno == errno.ENOSPC:  # which by itself names no place
            raise OSError(error.errno, error.strerror, str(parent)) from error
        raise


@contextlib.contextmanager
def replacing(path: Path, within: Path | None = None) -> Iterator[Path]:
    """Yield a scratch path for a file or a new folder, which becomes `path` on success.

    A link is written through, a file keeps its mode, and a pipe or a device is yielded itself.
    The scratch lies beside it, or `within` a folder on the same file system.
    """
    if path.is_dir():
        raise TuringError(f"{path} is a folder; give a file's name")
    if path.exists() and not path.is_file():
        yield path
        return
    path = path.resolve()
    with scratch_folder(within or path.parent) as folder:
        scratch = folder / path.name
        yield scratch
        flush(scratch)
        if path.exists():
            shutil.copymode(path, scratch)
        scratch.replace(path)


def clear_scratch(folder: Path) -> None:
    """Remove what killed writers left. Call it only under a lock that all writers there take."""
    for path in folder.glob(f"{_SCRATCH}*"):
        shutil.rmtree(path, ignore_errors=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8", errors="backslashreplace")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=1, allow_nan=False) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except ValueError as error:
        raise TuringError(f"{path} is damaged: {error}") from error
    if not isinstance(value, dict):
        raise TuringError(f"{path} is damaged: it holds no JSON object")
    return value


def read_versioned(path: Path, newest: int, keys: tuple[str, ...]) -> dict[str, Any]:
    """Read a JSON file that must have a `format_version` that we know, and these keys."""
    record = read_json(path)
    version = record.get("format_version")
    if isinstance(version, int) and version > newest:
        raise TuringError(
            f"{path} has format version {version}, newer than this release's {newest}; "
            "upgrade turing_jax"
        )
    if not isinstance(version, int) or version < 1:
        raise TuringError(f"{path} is damaged: it has no valid format_version")
    if missing := [key for key in keys if key not in record]:
        raise TuringError(f"{path} is damaged: it has no {missing[0]}")
    return record


def sha256(path: Path) -> str:
    with path.open("rb") as handle:
        return hashlib.file_digest(handle, "sha256").hexdigest()


def digest(value: object) -> str:
    """Identifies plain values: numbers, text, and lists, tuples and dicts of them."""
    return hashlib.sha256(ascii(value).encode()).hexdigest()


def packaged_table(package: str, name: str) -> list[dict[str, str]]:
    """The rows of a CSV file that ships with the code."""
    text = resources.files(package).joinpath(name).read_text(encoding="utf-8")
    return list(csv.DictReader(text.splitlines()))
