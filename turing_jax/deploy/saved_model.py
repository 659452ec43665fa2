"""The `model/` folder: JSON and safetensors, so that loading it runs no code from it."""

import hashlib
import json
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from flax import nnx
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from turing_jax.config import SOLVED, stored_config
from turing_jax.data.pictures import RESIZE_RULE
from turing_jax.deploy.migrations import to_version_3
from turing_jax.errors import TuringError
from turing_jax.models.own_backbone import check_probe, probe
from turing_jax.models.state import get_arrays, restore
from turing_jax.posthoc.detectors import DETECTORS
from turing_jax.runtime.storage import (
    flush,
    read_json,
    read_versioned,
    scratch_folder,
    sha256,
    write_json,
)
from turing_jax.scoring.description import Description
from turing_jax.scoring.scorer import Scorer
from turing_jax.scoring.solved import AnyScorer, SolvedScorer

FORMAT_VERSION = 3
RECORD, SPLIT = "model.json", "split.json"
# The second holds all that `calibrate` changes, and all that the hold-out's labels reach.
_WEIGHTS, _CALIBRATION = "weights", "calibration"
_FILES = (f"{_WEIGHTS}.safetensors", f"{_CALIBRATION}.safetensors", SPLIT, RECORD)


@dataclass(frozen=True)
class SavedModel:
    description: Description
    scorer: AnyScorer
    data_digest: str
    split: dict[str, list[str]] | None = None  # for a folder: which files played which part
    members_digest: str = ""  # for an ensemble of finished runs
    remembered: list[str] = field(default_factory=list)  # the names behind the output `nearest`
    training_root: str = ""  # where those names start, if they are files


def _seal(record: dict[str, Any]) -> str:
    content = {key: value for key, value in record.items() if key != "sha256"}
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def check_target(folder: Path) -> None:
    """A model goes into a new folder, over a model of ours, or beside hidden files."""
    if not folder.exists():
        return
    names = {path.name for path in folder.iterdir()} if folder.is_dir() else {"a file"}
    names = {name for name in names if name[0] != "."}
    foreign = RECORD in names and b'"format_version"' not in (folder / RECORD).read_bytes()[:200]
    if foreign or names - set(_FILES):
        raise TuringError(f"{folder} exists and holds something other than a model; choose another")


def _record(model: SavedModel) -> dict[str, Any]:
    description = model.description
    return {
        "format_version": FORMAT_VERSION,
        "class_names": description.class_names,
        "preprocessing": {
            "image_shape": description.image_shape,
            "resize": RESIZE_RULE.format(description.config.data.resize),
            "levels": description.levels,
            "shrink_jpeg": description.shrink,
            "mean": description.mean,
            "std": description.std,
        },
        "feature_sizes": description.feature_sizes,
        "dtype": description.dtype,
        "probe": description.probe,
        "detectors": model.scorer.detectors.names,
        "settings": description.config.to_dict(),
        "data_sha256": model.data_digest,
        "members_sha256": model.members_digest,
        "training_root": model.training_root,
        "remembered": model.remembered,
    }


def _write_arrays(arrays: dict[str, np.ndarray], path: Path) -> None:
    """Straight to the file: going through bytes would hold two more copies of them."""
    path.touch()
    usual_mode = path.stat().st_mode
    try:
        save_file(arrays, path)
    except SafetensorError as error:
        raise OSError(f"could not write {path.name}: {error}") from error
    path.chmod(usual_mode)  # safetensors leaves a file that only its owner can read


def save_model(model: SavedModel, folder: Path) -> None:
    """Only our own files are replaced, once all are written. The record comes last."""
    check_target(folder)
    parts: dict[str, dict[str, np.ndarray]] = {_WEIGHTS: {}, _CALIBRATION: {}}
    for name, value in get_arrays(model.scorer).items():
        part = _CALIBRATION if name.startswith(("verdict/", "scaling/")) else _WEIGHTS
        parts[part][name] = np.asarray(value, order="C")
    record = _record(model)
    with scratch_folder(folder if folder.exists() else folder.parent) as scratch:
        new = scratch / "model"
        new.mkdir()
        for part, arrays in parts.items():
            _write_arrays(arrays, new / f"{part}.safetensors")
            record[f"{part}_sha256"] = sha256(new / f"{part}.safetensors")
        write_json(new / RECORD, record | {"sha256": _seal(record)})
        if model.split:
            write_json(new / SPLIT, model.split)
        flush(new)
        if not folder.exists():
            new.rename(folder.resolve())
            return
        for name in (RECORD, SPLIT):
            (folder / name).unlink(missing_ok=True)
        for name in _FILES:
            if (new / name).exists():
                (new / name).replace(folder / name)


def model_folder(path: Path) -> Path:
    """Accept a run's folder, or its `model/` wherever that has been copied."""
    for folder in (path, path / "model"):
        if (folder / RECORD).is_file():
            return folder
    raise TuringError(f"{path} holds no saved model (no {RECORD}); has its run finished?")


def _array_files(folder: Path, record: dict[str, Any]) -> dict[Path, str]:
    parts = (part for part in (_WEIGHTS, _CALIBRATION) if f"{part}_sha256" in record)
    return {folder / f"{part}.safetensors": record[f"{part}_sha256"] for part in parts}


def read_record(folder: Path) -> dict[str, Any]:
    """Return a model's JSON, after checking both it and the arrays against their checksums."""
    record = read_versioned(folder / RECORD, FORMAT_VERSION, ("sha256",))
    if record["sha256"] != _seal(record):
        raise TuringError(f"{folder / RECORD} is damaged: it does not match its checksum")
    for path, checksum in _array_files(folder, record).items():
        if not path.is_file() or sha256(path) != checksum:
            raise TuringError(f"{path} is damaged or missing: it does not match its checksum")
    return record


def _description(record: dict[str, Any]) -> Description:
    pixels = record["preprocessing"]
    return Description(
        stored_config(record["settings"], record["format_version"]),
        record["class_names"],
        tuple(pixels["image_shape"]),
        tuple(pixels["mean"]),
        tuple(pixels["std"]),
        pixels["levels"] and tuple(pixels["levels"]),
        pixels["shrink_jpeg"],
        record["dtype"],
        tuple(record["feature_sizes"]),
        tuple(record["probe"]),
    )


def load_model(path: Path, backbone: nnx.Module | None = None) -> SavedModel:
    folder = model_folder(path)
    record = read_record(folder)
    arrays: dict[str, np.ndarray] = {}
    for file in _array_files(folder, record):
        arrays |= load_file(file)
    if record["format_version"] < 3:
        to_version_3(record, arrays)
    detectors = [name for name in record["detectors"] if name in DETECTORS]
    for name in sorted(set(record["detectors"]) - set(detectors)):
        warnings.warn(f"the model's detector {name} is not installed; it is left out", stacklevel=2)
        arrays = {k: v for k, v in arrays.items() if not k.startswith(f"detectors/{name}/")}
    description = _description(record)
    scorer: AnyScorer
    if description.config.method == SOLVED:
        scorer = SolvedScorer(description, backbone, detectors)
    else:
        scorer = Scorer(description.build_method(backbone), description, detectors)
    restore(scorer, arrays)
    if backbone is not None and description.probe:
        check_probe(description.probe, probe(backbone, description.image_shape), folder)
    split = read_json(folder / SPLIT) if (folder / SPLIT).exists() else None
    facts = (record[key] for key in ("members_sha256", "remembered", "training_root"))
    return SavedModel(description, scorer, record["data_sha256"], split, *facts)
