"""A run's model with 8-bit weights: solved and calibrated anew, through the exported graph."""

import os
import warnings
from typing import Any

from turing_jax.calibration.verdict import thresholds
from turing_jax.deploy.model import load
from turing_jax.errors import TuringError
from turing_jax.experiment import results, stages
from turing_jax.experiment.run_folder import RunFolder, read_run
from turing_jax.export.onnx_model import export_onnx, int8_encoding
from turing_jax.heads.encoders import FrozenBackbone
from turing_jax.models.backbones import backbone_of
from turing_jax.runtime.outputs import check_output
from turing_jax.runtime.storage import local_path, read_json


def export_int8(
    run: str | os.PathLike[str],
    path: str | os.PathLike[str],
    false_alarm_rate: float | None = None,
    *,
    error_rate: float | None = None,
    coverage: float | None = None,
    any_size: bool = False,
    portable: bool = False,
) -> dict[str, Any]:
    """Write the file, and return its metrics on the run's test images. The run is only read."""
    folder, model, rates = RunFolder(run), load(run), (false_alarm_rate, error_rate, coverage)
    frozen = isinstance(model.scorer.encoder, FrozenBackbone)
    if not frozen or backbone_of(model.description.config).patch == 1:
        raise TuringError("--int8 is for a frozen ViT, as in photos, photos_large and inspect")
    if not folder.finished or read_json(folder.metrics).get("model") != model.id:
        raise TuringError(
            "--int8 reads the training images again, so it needs a run's folder, with the model "
            "that the run made"
        )
    check_output(local_path(path), model.home)
    thresholds(model.scorer.verdict, len(model.class_names), *rates)
    job = stages.prepare(read_run(folder.path)[0], folder, None, None)
    if job.origin["data_sha256"] != model.origin["data_sha256"]:
        raise TuringError(f"the training images of {folder.path} have changed; train it again")
    outcome = stages.fitted(job, encoding=int8_encoding)
    limits = thresholds(outcome.model.scorer.verdict, len(model.class_names), *rates)
    for text in limits.notes:
        warnings.warn(text, stacklevel=2)
    export_onnx(outcome.model, local_path(path), limits, any_size, portable, int8=True)
    return results.evaluate(job, outcome)[0]
