"""A run's folder: who may write to it, what it was started with, and whether it is finished."""

import contextlib
import os
import platform
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

import jax

from turing_jax.config import Config, base_config, needs_of, override, training_settings
from turing_jax.data.rules import LATEST
from turing_jax.deploy.migrations import stored_config
from turing_jax.deploy.saved_model import FORMAT_VERSION, NAMES, RECORD
from turing_jax.errors import TuringError
from turing_jax.runtime.devices import is_writer, largest_over_processes
from turing_jax.runtime.ownership import check_renaming, owning
from turing_jax.runtime.process import note
from turing_jax.runtime.storage import (
    clear_scratch,
    local_path,
    read_json,
    read_versioned,
    sha256,
    write_json,
)

_LIBRARIES = "turing-jax jax jaxlib flax optax orbax-checkpoint numpy scikit-learn".split()
_LOGS = (".log", ".out", ".err", "lost+found")  # which a folder for a run may already hold


def trains(config: Config) -> bool:
    """Solved exits, published classifiers and ensembles of finished runs are simply fitted anew."""
    needs = needs_of(config)
    return needs.holdout and not (needs.published or config.ensemble.members)


def read_run(folder: Path) -> tuple[Config, dict[str, Any]]:
    """Return a run's settings, and all of its config.json."""
    keys = ("data_sha256", "method", "model", "data", "train")
    record = read_versioned(folder / "config.json", FORMAT_VERSION, keys)
    settings = {key: record[key] for key in base_config() if key in record}
    return stored_config(settings, record["format_version"]), record


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = local_path(path).resolve()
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

    def rules_version(self, config: Config) -> int:
        """A network goes on by the rules that it began with. Whatever is solved takes today's."""
        record = self.stored() if trains(config) else {}
        return max(2, record.get("started_with_format", record.get("format_version", LATEST)))

    def with_its_flips(self, config: Config) -> Config:
        """Recipes that flipped before format 4 no longer do, and their runs still go on."""
        began_flipping = self.rules_version(config) < 4 and self.stored()["data"]["flip"]
        if config.data.flip or not began_flipping:
            return config
        note(f"{self.path} was started with data.flip=true, and goes on with it")
        return override(config, {"data.flip": True})

    def checksums(self) -> dict[str, str]:
        results: tuple[Path, ...] = (
            self.history,
            self.scores,
            self.report,
            self.doubtful,
            self.set_aside,
        )
        results += self.split, self.names, self.model / RECORD
        return {path.name: sha256(path) for path in results if path.is_file()}

    def results_for(self, inputs_digest: str) -> dict[str, Any] | None:
        """Return the metrics, if they are of these inputs and every other result is theirs."""
        figures = read_json(self.metrics) if self.finished else {}
        current = figures.get("inputs_sha256") == inputs_digest
        return figures if current and figures.get("files_sha256") == self.checksums() else None

    @contextlib.contextmanager
    def locked(self, for_checkpoints: bool = False) -> Iterator[None]:
        self.path.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as stack:
            refusal = None
            if is_writer():
                try:
                    stack.enter_context(owning(self.path))
                    clear_scratch(self.path)
                    clear_scratch(self.model)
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
        changed = [name for name in training_settings(config) if before[name] != config[name]]
        other_data = facts and facts["data_sha256"] != record["data_sha256"]
        if other_data and Path(before.data.name).resolve() != Path(config.data.name).resolve():
            changed.append("data.name")
        if changed:
            listed = ", ".join(f"{n}={before[n]!r} (now {config[n]!r})" for n in changed)
            raise TuringError(f"{self.path} was trained with {listed}; use another --workdir")
        if other_data and trains(config):
            raise TuringError(
                f"the training images or labels of {config.data.name} have changed since "
                f"{self.path} was started; use another --workdir"
            )
        weights = (facts or record).get("backbone_sha256")
        if trains(config) and record.get("backbone_sha256", weights) != weights:
            raise TuringError(
                f"the backbone's weights have changed since {self.path} was started; "
                "use another --workdir"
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
        started = before.get("started_with_format", before.get("format_version", FORMAT_VERSION))
        formats = {"format_version": FORMAT_VERSION, "started_with_format": started}
        write_json(self.config, formats | config.to_dict() | facts | made_by)
