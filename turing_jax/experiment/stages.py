"""The order of the stages: train, fit, evaluate, report. Each is skipped if it is up to date."""

import os
from dataclasses import replace
from functools import partial
from typing import Any

from flax import nnx

from turing_jax.config import SOLVED, Config, stored_config, validate
from turing_jax.data.dataset import Dataset, load_dataset
from turing_jax.data.images import Source, channel_moments
from turing_jax.data.listing import Listing
from turing_jax.data.ood import OodPart, load_ood
from turing_jax.deploy.saved_model import SPLIT, read_record, save_model
from turing_jax.errors import TuringError
from turing_jax.experiment import results, solving
from turing_jax.experiment.job import Job
from turing_jax.experiment.members import load_members, members_digest, unseen_by_members
from turing_jax.experiment.run_folder import (
    RunFolder,
    evaluation_settings,
    fitting_settings,
    training_settings,
    trains,
)
from turing_jax.methods import method_class
from turing_jax.methods.base import stage_shapes
from turing_jax.models import own_backbone
from turing_jax.models.backbones import backbone_of, weights_name
from turing_jax.models.pretrained import find_weights
from turing_jax.posthoc import detectors
from turing_jax.runtime.devices import barrier, is_writer, mesh_for
from turing_jax.runtime.storage import digest, read_json
from turing_jax.scoring.description import Description


def _check_shape(config: Config, shape: tuple[int, ...]) -> None:
    for name in ("data.crop", "data.cutout"):
        if config[name] >= min(shape[:2]):
            raise TuringError(
                f"{name}={config[name]} is too large for {shape[0]}x{shape[1]} images"
            )
    if shape[0] % (patch := backbone_of(config).patch) or shape[1] % patch:
        raise TuringError(
            f"{shape[0]}x{shape[1]} images do not divide into patches of {patch}; "
            f"set data.image_size to a multiple of {patch}"
        )


def _describe(
    config: Config, dataset: Dataset, folder: RunFolder, backbone: nnx.Module | None
) -> Description:
    row, pixels = backbone_of(config), dataset.preprocessing
    assert pixels is not None
    own_moments = folder.released or not config.model.pretrained
    mean, std = channel_moments(dataset.train.images) if own_moments else (row.mean, row.std)
    description = Description(
        config, dataset.class_names, pixels.shape, mean, std, pixels.levels, pixels.shrink
    )
    if backbone is None or row.build:
        return description
    stage_shapes(backbone, pixels.shape)
    if not folder.released:
        own_backbone.check_order(backbone, pixels.shape)
    return replace(description, probe=own_backbone.probe(backbone, pixels.shape))


def _inputs_digest(config: Config, dataset: Dataset, ood: dict[str, list[OodPart]]) -> str:
    images = [dataset.test.images, *(part.images for parts in ood.values() for part in parts)]
    pixels = [each.digest() for each in images]
    return digest((evaluation_settings(config), dataset.test.labels.tolist(), pixels))


def _stored_model(job: Job) -> tuple[bool, bool]:
    """Whether `model/` has this run's network, and whether all that is fitted on it is current."""
    if not job.folder.has_model:
        return False, False
    record = read_record(job.folder.model)
    saved = stored_config(record["settings"], record["format_version"])
    ours = (
        training_settings(saved) == training_settings(job.config)
        and record["data_sha256"] == job.data_digest
        and record.get("members_sha256", "") == job.members_digest
    )
    split = job.folder.model / SPLIT
    same_files = (read_json(split) if split.exists() else {}).get("train") == job.split.get("train")
    return ours, ours and same_files and fitting_settings(saved) == fitting_settings(job.config)


def run(
    config: Config,
    workdir: str | os.PathLike[str],
    *,
    source: Source | Listing | None = None,
    backbone: nnx.Module | None = None,
) -> dict[str, Any]:
    """Bring the run in `workdir` up to date with `config`, and return its metrics."""
    validate(config)
    backbone_of(config)
    detectors.named(config.posthoc.detectors)
    if config.method != SOLVED:
        method_class(config.method)
        mesh_for(config.train.batch_size)
    folder = RunFolder(workdir)
    config, members = load_members(config)
    folder.check(config)
    if config.model.pretrained and not (members or folder.has_model or folder.checkpoints.exists()):
        find_weights(weights_name(config))
    read = partial(load_dataset, config, source, released=folder.released)
    dataset = read(check=partial(_check_shape, config))
    if members:
        dataset = unseen_by_members(dataset, config, members)
    data_digest = dataset.digest
    if folder.released and trains(config) and data_digest != folder.stored()["data_sha256"]:
        data_digest = read(faithful=False).digest
    ood = load_ood(config, dataset)
    inputs_digest = _inputs_digest(config, dataset, ood)
    description = _describe(config, dataset, folder, backbone)
    job = Job(description, dataset, data_digest, folder, backbone, members, members_digest(members))

    with folder.locked():
        folder.check(config, data_digest)
        own_backbone.check_probe(folder.stored().get("probe"), description.probe, folder.path)
        has_network, current = _stored_model(job)
        if current and (figures := folder.results_for(inputs_digest)):
            return figures
        # No result is touched until the new ones are in hand.
        if config.method == SOLVED:
            outcome = solving.solve(job)
        else:
            # Imported here, since the training libraries take seconds to load.
            from turing_jax.experiment import trained

            outcome = trained.bring_up_to_date(job, has_network, current)
        figures, scores = results.evaluate(job, outcome, ood)
        barrier()
        if is_writer():
            folder.metrics.unlink(missing_ok=True)
            folder.record(config, job.facts, training=not (trains(config) or current))
            if not current:
                save_model(outcome.model, folder.model)
            figures = results.write(
                job, outcome, figures | {"inputs_sha256": inputs_digest}, scores
            )
        barrier()
        return figures
