"""A run's folder, what it was started with, and the job that its stages hand to each other."""

import contextlib
import os
import platform
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx

from turing_jax.config import (
    READING,
    Config,
    config_from,
    joined_sources,
    override,
    sources,
    training_settings,
)
from turing_jax.data.arrays import read_numpy
from turing_jax.data.dataset import dataset_of, read_parts
from turing_jax.data.datasets import is_listed
from turing_jax.data.discovery.manifest import Listing
from turing_jax.data.ood import OodPart
from turing_jax.data.samples import Source
from turing_jax.data.splits import Dataset, Split
from turing_jax.errors import TuringError, some
from turing_jax.heads.scorer import Description
from turing_jax.kinds import kind_of
from turing_jax.models.state import stored_as
from turing_jax.models.weights import Normalisation
from turing_jax.runtime import storage
from turing_jax.runtime.devices import is_writer, largest_over_processes
from turing_jax.runtime.outputs import check_renaming, owning
from turing_jax.runtime.process import note
from turing_jax.serialization.legacy.runs import (
    first_format,
    resumed_dataset,
    upgraded_run,
    with_its_recipe,
)
from turing_jax.serialization.model_files import FORMAT_VERSION, NAMES, RECORD
from turing_jax.serialization.saved_model import ModelState
from turing_jax.serialization.spec import reader_from, reader_spec

_LIBRARIES = "turing-jax jax jaxlib flax optax orbax-checkpoint numpy scikit-learn".split()
_SPLIT = stored_as(*"copies groups train holdout test two_labels same_group ordinary_seen".split())
_LOGS = (".log", ".out", ".err", "lost+found")  # which a folder for a run may already hold


def read_run(folder: Path) -> tuple[Config, dict[str, Any]]:
    """Return a run's settings, and all of its config.json."""
    keys = ("data_sha256", "method", "model", "data", "train")
    record = upgraded_run(storage.read_versioned(folder / "config.json", FORMAT_VERSION, keys))
    return config_from(record), record


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = storage.local_path(path).resolve()
        self.config = self.path / "config.json"
        self.checkpoints = self.path / "checkpoints"
        self.model = self.path / "model"
        self.history = self.path / "history.npz"
        self.progress = self.path / "progress.jsonl"
        self.metrics = self.path / "metrics.json"
        self.scores = self.path / "scores.npz"
        self.report = self.path / "report.html"
        self.doubtful = self.path / "doubtful_labels.csv"
        self.set_aside = self.path / "set_aside.csv"
        self.split, self.names = self.path / "split.json", self.path / NAMES
        self.split_rows = self.path / "split_rows.npz"
        self.events = self.path / "tensorboard"

    @property
    def finished(self) -> bool:
        """metrics.json is the mark: it goes before any result changes, and comes back last."""
        return self.metrics.is_file() and self.config.is_file()

    @property
    def has_model(self) -> bool:
        return (self.model / RECORD).is_file()

    def stored(self) -> dict[str, Any]:
        """config.json; empty for a new run."""
        return read_run(self.path)[1] if self.config.exists() else {}

    def _from_here(self, name: str) -> str:
        """A stored path, which may have been given in another folder than the present one."""
        there = self.stored().get("cwd", "")
        elsewhere = there != os.getcwd() and os.path.isdir(there)
        return os.path.join(there, os.path.expanduser(name)) if elsewhere else name

    def _with_its_sources(self, config: Config) -> Config:
        """Those that are named now come last, and so their labels win."""

        def place(name: str) -> Path:
            return storage.local_path(name).resolve()

        stored = self.stored().get("data", {})
        before = list(map(self._from_here, sources(stored.get("add", ""))))
        named, forgotten = sources(config.data.add), sources(config.data.forget)
        again = config.data.forget == stored.get("forget")
        for name in forgotten:
            if not (again or place(name) in map(place, before)):
                known = f"its added sources are {some(before, 20)}" if before else "none was added"
                raise TuringError(f"--forget: {self.path} has no source {name}; {known}")
        others = set(map(place, named + forgotten))
        kept = [name for name in before if place(name) not in others]
        for name in kept:
            if not place(name).exists():
                raise TuringError(
                    f"{self.path} was trained with {name}, which is gone; put it back, or train "
                    f"without it: {shlex.quote(f'--forget={name}')}"
                )
        if kept:
            note(f"The run keeps its sources {some(kept, 20)}; --forget drops one")
        return override(config, {"data.add": joined_sources(kept + named)})

    def as_begun(self, config: Config) -> Config:
        config = self._with_its_sources(config)
        if not kind_of(config).resumes:
            return config
        return with_its_recipe(config, self.stored(), self.path)

    def dataset(
        self, config: Config, source: Source | Listing | None = None
    ) -> tuple[Dataset, str]:
        """Read the data as this run did when it began, and return it with its digest.

        If the names, labels or groups have changed, it is split anew, and the digest tells.
        """
        record = self.stored()
        if first_format(record):
            return resumed_dataset(config, source, record)
        parts = read_parts(config, source, reader_from(record["reader"]) if record else None)
        dataset = dataset_of(parts, self._stored_split(parts.digest))
        return dataset, dataset.digest

    def _stored_split(self, of: str) -> Split | None:
        """If it is of the `Parts` with this digest."""
        keys = (*_SPLIT.values(), "of")
        stored = read_numpy(self.split_rows, keys) if self.split_rows.exists() else {}
        if stored.get("of") != of:
            return None
        return Split(**{name: stored[key] for name, key in _SPLIT.items()})

    def store_split(self, dataset: Dataset) -> None:
        if not self._stored_split(dataset.split_digest):
            rows = {key: getattr(dataset.split, name) for name, key in _SPLIT.items()}
            save_arrays(self.split_rows, rows | {"of": dataset.split_digest})

    def checksums(self) -> dict[str, str]:
        results = [self.history, self.scores, self.report, self.doubtful, self.set_aside]
        results += [self.split, self.names, self.model / RECORD]
        return {path.name: storage.sha256(path) for path in results if path.is_file()}

    def results_for(self, inputs_digest: str) -> dict[str, Any] | None:
        """Return the metrics, if they are of these inputs and every other result is theirs."""
        metrics = storage.read_json(self.metrics) if self.finished else {}
        current = metrics.get("inputs_sha256") == inputs_digest
        return metrics if current and metrics.get("files_sha256") == self.checksums() else None

    @contextlib.contextmanager
    def locked(self, for_checkpoints: bool = False) -> Iterator[None]:
        self.path.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as stack:
            refusal = None
            if is_writer():
                try:
                    stack.enter_context(owning(self.path))
                    storage.clear_scratch(self.path)
                    if for_checkpoints:
                        check_renaming(self.path)
                except TuringError as error:
                    refusal = error
            if largest_over_processes(refusal is not None)[0]:
                raise refusal or TuringError(f"process 0 cannot use {self.path}, and says why")
            yield

    def check(self, config: Config, facts: dict[str, Any] | None = None) -> None:
        """Refuse to mix two runs, or to write over files that are not a run's."""
        if not self.config.exists():
            for path in sorted(self.path.glob("[!.]*")):
                if not path.name.endswith(_LOGS):
                    raise TuringError(
                        f"{self.path} holds files that are not a run's: {path.name} exists "
                        "without a config.json; give the run a folder of its own"
                    )
            return
        before, record = read_run(self.path)
        if facts and facts["scored_epoch"] != record.get("scored_epoch"):
            epoch = record.get("scored_epoch")
            held = f"the scores of a checkpoint at epoch {epoch:.4g}" if epoch else "a run"
            raise TuringError(f"{self.path} holds {held}; choose another folder")
        fixed = training_settings(config).keys() - (() if kind_of(config).resumes else READING)
        changed = [name for name in sorted(fixed) if before[name] != config[name]]
        other_data = facts and facts["data_sha256"] != record["data_sha256"]
        was = self._from_here(before.data.name) if is_listed(config.data.name) else before.data.name
        if other_data and Path(was).resolve() != Path(config.data.name).resolve():
            changed.append("data.name")
        if changed:
            listed = ", ".join(f"{n}={before[n]!r} (now {config[n]!r})" for n in changed)
            raise TuringError(f"{self.path} was trained with {listed}; give the run another folder")
        if other_data and kind_of(config).resumes:
            raise TuringError(
                f"the training images or labels of {config.data.name} have changed since "
                f"{self.path} was started; give the run another folder"
            )
        weights = (facts or record).get("backbone_sha256")
        if kind_of(config).resumes and record.get("backbone_sha256", weights) != weights:
            raise TuringError(
                f"the backbone's weights have changed since {self.path} was started; "
                "give the run another folder"
            )

    def record(self, config: Config, facts: dict[str, Any], training: bool) -> None:
        """The code, versions and devices are those of the last process that was `training`."""
        if not is_writer():
            return
        before = self.stored()
        versions = {name: metadata.version(name) for name in _LIBRARIES}
        made_by = {
            "code": facts["code"],
            "versions": {"python": platform.python_version(), **versions},
            "devices": f"{jax.device_count()} x {jax.devices()[0].device_kind}",
        }
        made_by |= {} if training else {key: before.get(key) for key in made_by if before}
        started = before.get("started_with_format", FORMAT_VERSION)
        formats = {"format_version": FORMAT_VERSION, "started_with_format": started}
        storage.write_json(self.config, formats | config.to_dict() | facts | made_by)


def save_arrays(path: Path, arrays: dict[str, Any]) -> None:
    if is_writer():
        with storage.replacing(path) as scratch:
            np.savez(scratch, **arrays)


class Pretrained(NamedTuple):
    sha256: str
    revision: str  # on Hugging Face
    moments: Normalisation | None  # None where they are the training images'


class Snapshot(NamedTuple):
    """Another run's checkpoint, which stands in for training."""

    step: int
    epoch: float
    arrays: dict[str, np.ndarray]
    progress: list[dict[str, Any]]


@dataclass(frozen=True)
class Job:
    description: Description
    dataset: Dataset
    folder: RunFolder
    backbone: nnx.Module | None
    members: list[ModelState]
    origin: dict[str, str]  # digests of what the model is made from
    weights: Pretrained
    ood: dict[str, list[OodPart]]
    code: dict[str, Any]
    snapshot: Snapshot | None = None

    @property
    def config(self) -> Config:
        return self.description.config

    @property
    def facts(self) -> dict[str, Any]:
        """What config.json holds beside the settings."""
        return self.origin | {
            "source_sha256": self.dataset.source_digest,
            "backbone_revision": self.weights.revision,
            "backbone_moments": self.weights.moments,
            "reader": reader_spec(self.description.reader),
            "probe": self.description.probe,
            "scored_epoch": self.snapshot and self.snapshot.epoch,
            "code": self.code,
            "cwd": os.getcwd(),  # where the paths in the settings start
        }
