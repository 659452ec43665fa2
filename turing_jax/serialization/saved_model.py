"""A model as JSON and safetensors, so that loading it runs no code from its files."""

import contextlib
import hashlib
import re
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
from turing_jax.errors import TuringError, warn
from turing_jax.heads.forward import Batch, BatchedForward
from turing_jax.heads.scorer import Description, Encode, Scorer
from turing_jax.kinds import Kind, build_scorer, kind_of
from turing_jax.models.backbones import check_probe, probe
from turing_jax.models.state import arrays_digest, get_arrays, restore, stored_as
from turing_jax.posthoc.detectors import DETECTORS
from turing_jax.runtime import storage
from turing_jax.runtime.devices import local_mesh
from turing_jax.serialization import model_files
from turing_jax.serialization.legacy.models import upgraded_arrays, upgraded_record
from turing_jax.serialization.model_files import FORMAT_VERSION, NAMES, RECORD, ModelFiles
from turing_jax.serialization.spec import description_from, spec_of

# All that `calibrate` changes and that the hold-out's labels reach: calibration.safetensors.
_REFITTED = ("verdict/", "head/scaling/")
_SEEN = stored_as("hashes", "sketches", "labels", "groups")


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
        return model_files.seal(self.inference() | {"preferences": None, "arrays": arrays})[:16]


def _write_arrays(arrays: dict[str, np.ndarray], path: Path) -> None:
    """Straight to the file: going through bytes would hold two more copies of them."""
    path.touch()
    usual_mode = path.stat().st_mode
    try:
        save_file({name: np.asarray(value, order="C") for name, value in arrays.items()}, path)
    except SafetensorError as error:
        raise OSError(f"could not write {path.name}: {error}") from error
    path.chmod(usual_mode)  # safetensors leaves a file that only its owner can read


def _holds(folder: Path, model: ModelState) -> bool:
    return f'"id": "{model.id}"'.encode() in (folder / RECORD).read_bytes()


def is_saved(model: ModelState, folder: Path) -> bool:
    """Whether it is there, with the same account of what it was made from."""
    record, settled = storage.read_json(folder / RECORD), model_files.is_settled(folder)
    return settled and record.get("id") == model.id and record.get("origin") == model.origin


def save_model(model: ModelState, folder: Path) -> None:
    """Another model that is there moves to FOLDER.previous."""
    model_files.check_target(folder, None if model.saved_id else model.home)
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
    with storage.exclusive(folder.resolve().parent), model_files.filling(folder) as new:
        storage.check_room(new, sum(a.nbytes for part in parts.values() for a in part.values()))
        for part, arrays in parts.items():
            _write_arrays(arrays, new / f"{part}.safetensors")
            record[f"{part}_sha256"] = storage.sha256(new / f"{part}.safetensors")
        storage.write_json(new / RECORD, record | {"sha256": model_files.seal(record)})
        if (folder / RECORD).exists() and not _holds(folder, model):
            model_files.keep_as_previous(folder)


def read_record(folder: Path) -> dict[str, Any]:
    """model.json in the present format, after checking all the model's files."""
    record = model_files.read_files(folder).record
    return record if record["format_version"] == FORMAT_VERSION else upgraded_record(record)


def load_state(path: Path, backbone: nnx.Module | None = None) -> ModelState:
    return state_of(model_files.read_files(path), backbone)


def state_of(files: ModelFiles, backbone: nnx.Module | None = None) -> ModelState:
    """It empties the files' contents as it goes, so that the weights are not held twice."""
    folder, record, parts = files
    prints = load(parts.pop("seen.safetensors")) if "seen.safetensors" in parts else {}
    seen = Fingerprints(**{name: prints[key] for name, key in _SEEN.items() if key in prints})
    arrays = {name: array for part in list(parts) for name, array in load(parts.pop(part)).items()}
    if record["format_version"] < FORMAT_VERSION:
        record, arrays = upgraded_record(record), upgraded_arrays(record, arrays)
    spec = record["inference"]
    detectors = [name for name in spec["detectors"] if name in DETECTORS]
    for name in sorted(set(spec["detectors"]) - set(detectors)):
        warn(f"the model's detector {name} is not installed; it is left out")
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
