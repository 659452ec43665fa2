"""The `model/` folder: JSON and safetensors, so that loading it runs no code from it."""

import contextlib
import hashlib
import json
import re
import shutil
import time
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from flax import nnx
from safetensors import SafetensorError
from safetensors.numpy import load, save_file

from turing_jax.data.groups import Fingerprints
from turing_jax.data.samples import ExclusionLog, Images
from turing_jax.errors import TuringError
from turing_jax.heads.forward import Batch, BatchedForward
from turing_jax.heads.scorer import Description, Encode, Scorer
from turing_jax.kinds import Kind, build_scorer, kind_of
from turing_jax.models.backbones import check_probe, probe
from turing_jax.models.state import arrays_digest, get_arrays, restore, stored_as
from turing_jax.posthoc.detectors import DETECTORS
from turing_jax.runtime import storage
from turing_jax.runtime.devices import local_mesh
from turing_jax.runtime.outputs import may_replace
from turing_jax.serialization.legacy.models import OTHER_FILES, upgraded_arrays, upgraded_record
from turing_jax.serialization.spec import description_from, spec_of

FORMAT_VERSION = 8
RECORD, NAMES = "model.json", "names.json"  # the second lies beside a run's model/
_PARTS = ("weights", "calibration", "seen")
# The second holds all that `calibrate` changes, and all that the hold-out's labels reach.
_REFITTED = ("verdict/", "head/scaling/")
_FILES = (*(f"{part}.safetensors" for part in _PARTS), *OTHER_FILES, RECORD)
_SEEN = stored_as("hashes", "sketches", "labels", "groups")
_INCOMING = "incoming-"  # and a checksum: a part's name until the record that lists it is in place
_TRIES = 20  # to read a model, since a save may be replacing its files


@dataclass(eq=False)
class ModelState:
    """What a model consists of."""

    description: Description
    scorer: Scorer
    seen: Fingerprints
    provenance: dict[str, Any] = field(default_factory=dict)  # its config; shown, and never obeyed
    origin: dict[str, str] = field(default_factory=dict)  # digests of what it was made from
    fingerprinted: bool = True  # false if it was trained before `seen` was kept
    saved_id: str = ""  # kept, since a later release may write its specification otherwise
    # These three are not saved.
    nearest: list[str] = field(default_factory=list)  # the names behind the output `nearest`
    set_aside: ExclusionLog = field(default_factory=ExclusionLog)  # by the call that made it
    home: Path | None = None  # where it was loaded from

    @property
    def kind(self) -> Kind:
        return kind_of(self.description.config)

    @property
    def path(self) -> str:
        """As a command that is given here would name it; empty if it was not loaded."""
        return storage.from_here(self.home) if self.home else ""

    @property
    def task(self) -> str:
        """`classification`, `one_class` or `inspection`."""
        return self.kind.task(self.description.class_names)

    def inference(self) -> dict[str, Any]:
        own = {"detectors": self.scorer.detectors.names, "fingerprinted": self.fingerprinted}
        return spec_of(self.description) | own

    def encoding(self, owner: Path | None = None) -> Encode:
        return self.scorer.encoder.for_samples(self.description.config.eval.batch_size, owner)

    def outputs_of(self, names: tuple[str, ...], encoded: Images, label: str = "") -> Batch:
        size = self.description.config.eval.batch_size
        return BatchedForward(self.scorer.of_encoded(), names, size, local_mesh())(encoded, label)

    @cached_property
    def id(self) -> str:
        """From all that decides its answers, so the same wherever it is saved."""
        if self.saved_id:
            return self.saved_id
        arrays = arrays_digest(self.scorer), hashlib.sha256(self.seen.hashes.tobytes()).hexdigest()
        return _seal(self.inference() | {"preferences": None, "arrays": arrays})[:16]


def _seal(record: dict[str, Any]) -> str:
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


def _write_arrays(arrays: dict[str, np.ndarray], path: Path) -> None:
    """Straight to the file: going through bytes would hold two more copies of them."""
    path.touch()
    usual_mode = path.stat().st_mode
    try:
        save_file({name: np.asarray(value, order="C") for name, value in arrays.items()}, path)
    except SafetensorError as error:
        raise OSError(f"could not write {path.name}: {error}") from error
    path.chmod(usual_mode)  # safetensors leaves a file that only its owner can read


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
def _filling(folder: Path) -> Iterator[Path]:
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


def _keep_as_previous(folder: Path) -> None:
    """A damaged model must not take the place of a whole one."""
    try:
        _, contents = _read(folder)
    except TuringError as error:
        warnings.warn(f"{error}; it is replaced, and not kept", stacklevel=4)
        return
    with _filling(_previous(folder)) as kept:
        for name, content in contents.items():
            (kept / name).write_bytes(content)
        for path in (folder / name for name in (RECORD, *OTHER_FILES) if (folder / name).exists()):
            shutil.copy(path, kept)


def _holds(folder: Path, model: ModelState) -> bool:
    return f'"id": "{model.id}"'.encode() in (folder / RECORD).read_bytes()


def is_saved(model: ModelState, folder: Path) -> bool:
    """Whether it is there, with the same account of what it was made from."""
    record, settled = storage.read_json(folder / RECORD), not any(folder.glob(f"{_INCOMING}*"))
    return settled and record.get("id") == model.id and record.get("origin") == model.origin


def save_model(model: ModelState, folder: Path) -> None:
    """Another model that is there moves to FOLDER.previous."""
    check_target(folder, None if model.saved_id else model.home)
    weights = get_arrays(model.scorer)
    calibration = {name: weights.pop(name) for name in list(weights) if name.startswith(_REFITTED)}
    seen = {key: getattr(model.seen, name) for name, key in _SEEN.items()}
    parts = {"weights": weights, "calibration": calibration, "seen": seen}
    anonymous = [
        name if re.fullmatch(r"(val )?row \d+", name) else f"training image {number}"
        for number, name in enumerate(model.nearest)
    ]
    record = {"format_version": FORMAT_VERSION, "id": model.id, "inference": model.inference()}
    record |= {"origin": model.origin, "config": model.provenance, "nearest": anonymous}
    with storage.exclusive(folder.resolve().parent), _filling(folder) as new:
        storage.check_room(new, sum(a.nbytes for part in parts.values() for a in part.values()))
        for part, arrays in parts.items():
            _write_arrays(arrays, new / f"{part}.safetensors")
            record[f"{part}_sha256"] = storage.sha256(new / f"{part}.safetensors")
        storage.write_json(new / RECORD, record | {"sha256": _seal(record)})
        if (folder / RECORD).exists() and not _holds(folder, model):
            _keep_as_previous(folder)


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


def _read(folder: Path) -> tuple[dict[str, Any], dict[str, bytes]]:
    """A model of any format, checked against its record."""
    record = storage.read_json(folder / RECORD)
    if record.get("sha256") != _seal(record):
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
    return record, contents


def _read_whole(folder: Path) -> tuple[dict[str, Any], dict[str, bytes]]:
    """Return a model's record and the bytes of its files. During a save, the old or the new."""
    storage.read_versioned(folder / RECORD, FORMAT_VERSION, ("sha256",))
    for _ in range(_TRIES):
        with contextlib.suppress(TuringError):
            return _read(folder)
        time.sleep(0.02)
    return _read(folder)


def read_record(folder: Path) -> dict[str, Any]:
    """model.json in the present format, after checking all the model's files."""
    record, _ = _read_whole(folder)
    return record if record["format_version"] == FORMAT_VERSION else upgraded_record(record)


def load_state(path: Path, backbone: nnx.Module | None = None) -> ModelState:
    folder = model_folder(path)
    record, parts = _read_whole(folder)
    prints = load(parts.pop("seen.safetensors")) if "seen.safetensors" in parts else {}
    seen = Fingerprints(**{name: prints[key] for name, key in _SEEN.items() if key in prints})
    arrays = {name: array for part in list(parts) for name, array in load(parts.pop(part)).items()}
    if record["format_version"] < FORMAT_VERSION:
        record, arrays = upgraded_record(record), upgraded_arrays(record, arrays)
    spec = record["inference"]
    detectors = [name for name in spec["detectors"] if name in DETECTORS]
    for name in sorted(set(spec["detectors"]) - set(detectors)):
        warnings.warn(f"the model's detector {name} is not installed; it is left out", stacklevel=2)
        arrays = {k: v for k, v in arrays.items() if not k.startswith(f"detectors/{name}/")}
    description = description_from(spec)
    scorer = build_scorer(description, backbone, detectors)
    restore(scorer, arrays)
    if backbone is not None and description.probe:
        check_probe(description.probe, probe(backbone, description.reader.shape), folder)
    nearest = record["nearest"]
    with contextlib.suppress(OSError, TuringError):
        names = storage.read_json(folder.absolute().parent / NAMES)
        if names.get("model") == record["id"]:
            nearest = names["nearest"]
    return ModelState(
        description,
        scorer,
        seen,
        provenance=record["config"],
        origin=record["origin"],
        fingerprinted=spec["fingerprinted"],
        saved_id=record["id"],
        nearest=nearest,
        home=folder.absolute(),
    )
