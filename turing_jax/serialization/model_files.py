"""The files of `model/`: checked as they are read, and replaced in one step. It needs no JAX."""

import contextlib
import hashlib
import json
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from turing_jax.errors import TuringError, warn
from turing_jax.runtime import storage
from turing_jax.runtime.outputs import may_replace
from turing_jax.serialization.legacy.models import OTHER_FILES

FORMAT_VERSION = 8
RECORD, NAMES = "model.json", "names.json"  # the second lies beside a run's model/
_PARTS = ("weights", "calibration", "seen")
_FILES = (*(f"{part}.safetensors" for part in _PARTS), *OTHER_FILES, RECORD)
_INCOMING = "incoming-"  # and a checksum: a part's name until the record that lists it is in place
_TRIES = 20  # to read a model, since a save may be replacing its files


class ModelFiles(NamedTuple):
    folder: Path
    record: dict[str, Any]  # model.json, of any format
    contents: dict[str, bytes]  # of the files that it lists


def seal(record: dict[str, Any]) -> str:
    content = {key: value for key, value in record.items() if key != "sha256"}
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def _previous(folder: Path) -> Path:
    return Path(f"{folder.resolve()}.previous")


def check_target(folder: Path, source: Path | None = None) -> None:
    """A model goes into a new folder, over a model of ours, or beside hidden files.

    `source` is the folder of the model that the new one is made from.
    """
    for path in (folder, _previous(folder)):
        if not path.exists():
            continue
        names = {each.name for each in path.glob("[!.]*")} if path.is_dir() else {"a file"}
        others = {name for name in names if not name.startswith(_INCOMING)} - set(_FILES)
        if others or not may_replace(path / RECORD, '"format_version"'):
            raise TuringError(
                f"{path} exists and holds something other than a model; choose another"
            )
    if source and source.resolve() == _previous(folder) and (folder / RECORD).exists():
        raise TuringError(
            f"{folder} would move to {source}, over the model that this one is made from; "
            "give that one another name first, or choose another output"
        )


def _switch(new: Path, folder: Path) -> None:
    """Move a model in. The old one is whole until its record is replaced, and the new one after."""
    record = storage.read_json(new / RECORD)
    incoming = {
        name: folder / f"{_INCOMING}{sha256}" for name, sha256 in _checksums(record).items()
    }
    folder.mkdir(exist_ok=True)
    for name, path in incoming.items():
        (new / name).replace(path)
    storage.flush_folder(folder)
    (new / RECORD).replace(folder / RECORD)
    storage.flush_folder(folder)
    for name, path in incoming.items():
        path.replace(folder / name)
    for name in set(_FILES) - {RECORD, *incoming}:
        (folder / name).unlink(missing_ok=True)
    for path in new.iterdir():
        path.replace(folder / path.name)
    for path in folder.glob(f"{_INCOMING}*"):
        path.unlink()


@contextlib.contextmanager
def filling(folder: Path) -> Iterator[Path]:
    """Yield an empty folder. The model that is written there becomes `folder`, in one step."""
    folder = folder.resolve()
    scratch = storage.own_scratch(folder / RECORD if folder.exists() else folder)
    shutil.rmtree(scratch, ignore_errors=True)  # a killed save's
    scratch.mkdir()
    try:
        yield scratch
        storage.flush(scratch)
        if not folder.exists():
            with contextlib.suppress(OSError):  # a flat bucket cannot rename a folder
                scratch.rename(folder)
        if scratch.exists():
            _switch(scratch, folder)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def keep_as_previous(folder: Path) -> None:
    """A damaged model must not take the place of a whole one."""
    try:
        contents = _read(folder).contents
    except TuringError as error:
        warn(f"{error}; it is replaced, and not kept")
        return
    with filling(_previous(folder)) as kept:
        for name, content in contents.items():
            (kept / name).write_bytes(content)
        for path in (folder / name for name in (RECORD, *OTHER_FILES) if (folder / name).exists()):
            shutil.copy(path, kept)


def is_settled(folder: Path) -> bool:
    """False after a save that was killed while it moved its files in."""
    return not any(folder.glob(f"{_INCOMING}*"))


def model_folder(path: Path) -> Path:
    """Accept a run's folder, or its `model/` wherever that has been copied."""
    for folder in (path, path / "model"):
        if (folder / RECORD).is_file():
            return folder
    raise TuringError(f"{path} holds no saved model (no {RECORD}); has its run finished?")


def _checksums(record: dict[str, Any]) -> dict[str, str]:
    """Of the files that a record lists, by their names."""
    listed = [part for part in _PARTS if f"{part}_sha256" in record]
    return {f"{part}.safetensors": record[f"{part}_sha256"] for part in listed}


def _read(folder: Path) -> ModelFiles:
    """A model of any format, checked against its record."""
    record = storage.read_json(folder / RECORD)
    if record.get("sha256") != seal(record):
        raise TuringError(f"{folder / RECORD} is damaged: it does not match its checksum")
    checksums, files = _checksums(record), {}
    with contextlib.ExitStack() as stack:
        # All are opened first, so that a save cannot come between them.
        for name, sha256 in checksums.items():
            for path in (folder / name, folder / f"{_INCOMING}{sha256}"):
                with contextlib.suppress(FileNotFoundError):
                    files[name] = stack.enter_context(path.open("rb"))
        contents = {name: file.read() for name, file in files.items()}
    for name, sha256 in checksums.items():
        if hashlib.sha256(contents.get(name, b"")).hexdigest() != sha256:
            raise TuringError(
                f"{folder / name} is damaged or missing: it does not match its checksum"
            )
    return ModelFiles(folder, record, contents)


def read_files(path: Path) -> ModelFiles:
    """During a save, those of the old model or of the new."""
    folder = model_folder(path)
    storage.read_versioned(folder / RECORD, FORMAT_VERSION, ("sha256",))
    for _ in range(_TRIES):
        with contextlib.suppress(TuringError):
            return _read(folder)
        time.sleep(0.02)
    return _read(folder)
