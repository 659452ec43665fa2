"""Further models from a run, which is only read: of one checkpoint, and with 8-bit weights."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from flax import nnx

from turing_jax.calibration.thresholds import thresholds
from turing_jax.config import override
from turing_jax.data.discovery.manifest import Listing
from turing_jax.data.samples import Source
from turing_jax.deploy.model import Model, load
from turing_jax.errors import TuringError
from turing_jax.experiment import results, stages
from turing_jax.experiment.run_folder import Job, RunFolder, Snapshot, read_run
from turing_jax.export.onnx_model import check_room_for, export_onnx, int8_encoding
from turing_jax.heads.encoders import FrozenBackbone
from turing_jax.models.backbones import backbone_of
from turing_jax.runtime.outputs import check_output
from turing_jax.runtime.storage import digest, local_path, read_json
from turing_jax.training.checkpoints import Checkpoints
from turing_jax.training.feed import steps_in_an_epoch
from turing_jax.training.progress import read_lines


def _snapshot(job: Job, epoch: int | None, step: int | None) -> Snapshot:
    store = Checkpoints(job.folder.checkpoints)
    per_epoch = steps_in_an_epoch(len(job.dataset.train), job.config)
    steps, step = store.steps(), step if epoch is None else epoch * per_epoch
    if not steps:
        raise TuringError(f"{job.folder.path} has no checkpoint yet")
    if step is not None and step not in steps:
        there = ", ".join(f"step {each} (epoch {each / per_epoch:.4g})" for each in steps)
        raise TuringError(
            f"{job.folder.path} has no checkpoint of step {step} (epoch {step / per_epoch:.4g}), "
            f"but {there}; log.keep_epochs keeps chosen epochs"
        )
    step = steps[-1] if step is None else step
    lines = [line for line in read_lines(job.folder.progress) if line["step"] <= step]
    return Snapshot(step, step / per_epoch, store.read(step), lines)


def score_checkpoint(
    run: str | os.PathLike[str],
    output: str | os.PathLike[str] | None = None,
    settings: Mapping[str, Any] | None = None,
    *,
    epoch: int | None = None,
    step: int | None = None,
    source: Source | Listing | None = None,
    backbone: nnx.Module | None = None,
) -> tuple[dict[str, Any], Path]:
    """Make a run folder of the latest checkpoint, or the chosen one. Return its metrics and path.

    `settings` may change what needs no training. The run itself is only read.
    """
    folder = RunFolder(run)
    if not folder.config.is_file():
        raise TuringError(f"{folder.path} is no run's folder: it has no config.json")
    if not folder.checkpoints.is_dir():
        raise TuringError(f"{folder.path} has no checkpoints; only a network that trains has any")
    config = override(read_run(folder.path)[0], settings or {})
    job = stages.prepare(config, folder, source, backbone)
    folder.check(job.config, job.facts)
    snapshot = _snapshot(job, epoch, step)
    name = f"epoch{snapshot.epoch:.0f}" if snapshot.epoch % 1 == 0 else f"step{snapshot.step}"
    target = RunFolder(output or folder.path / "scored" / name)
    origin = job.origin | {"checkpoint_sha256": digest(snapshot.arrays["history"].tobytes())}
    scoring = replace(job, folder=target, origin=origin, snapshot=snapshot)
    return stages.bring_up_to_date(scoring), target.path


def export_int8(
    run: str | os.PathLike[str],
    path: str | os.PathLike[str],
    false_alarm_rate: float | None = None,
    *,
    error_rate: float | None = None,
    coverage: float | None = None,
    miss_rate: float | None = None,
    **form: bool,
) -> dict[str, Any]:
    """Solve and calibrate anew through the 8-bit graph, write it, and return its test metrics."""
    folder, model, path = RunFolder(run), load(run), local_path(path)
    rates = false_alarm_rate, error_rate, coverage, miss_rate
    frozen = isinstance(model.scorer.encoder, FrozenBackbone)
    if not frozen or backbone_of(model.description.config).patch == 1:
        raise TuringError("--int8 is for a frozen ViT, as in photos, photos_large and inspect")
    if not folder.finished or read_json(folder.metrics).get("model") != model.id:
        raise TuringError(
            "--int8 reads the training images again, so it needs a run's folder, with the model "
            "that the run made"
        )
    check_output(path, model.home)
    check_room_for(model, path, int8=True)
    thresholds(model.scorer.verdict, len(model.class_names), *rates)  # refuses before the work
    job = stages.prepare(read_run(folder.path)[0], folder, None, None)
    if job.origin["data_sha256"] != model.origin["data_sha256"]:
        raise TuringError(f"the training images of {folder.path} have changed; train it again")
    outcome = stages.fitted(job, encoding=int8_encoding)
    limits = Model(**vars(outcome.model)).limits(*rates)
    export_onnx(outcome.model, path, limits, int8=True, **form)
    return results.measure(job, outcome).metrics
