"""The order of the stages: train, fit, evaluate, report. Each is skipped if it is up to date."""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from flax import nnx

from turing_jax import config as settings
from turing_jax.config import Config
from turing_jax.data import cache
from turing_jax.data.dataset import load_dataset, load_ood
from turing_jax.data.discovery.manifest import Listing
from turing_jax.data.readers import Reader, holds_features
from turing_jax.data.samples import Exclusion, Source, channel_moments
from turing_jax.data.splits import Dataset
from turing_jax.errors import TuringError, warn
from turing_jax.experiment import results
from turing_jax.experiment.members import load_members, members_digest, unseen_by_members
from turing_jax.experiment.provenance import code_digest, code_record
from turing_jax.experiment.run_folder import Job, Pretrained, RunFolder
from turing_jax.heads.scorer import Description, Encode, Encoder
from turing_jax.kinds import check_config, kind_of
from turing_jax.methods.base import Method, stage_shapes
from turing_jax.models import backbones
from turing_jax.models.state import arrays_digest
from turing_jax.models.weights import Normalisation, find_weights, revision_of
from turing_jax.runtime.devices import barrier, is_writer, mesh_for
from turing_jax.runtime.process import release_memory
from turing_jax.runtime.storage import digest, local_path, read_json, sha256
from turing_jax.serialization import saved_model

WITHOUT_A_BACKBONE = {"model.backbone": "custom", "model.pretrained": ""}


def _checked(config: Config) -> Config:
    if holds_features(config.data.name):
        config = settings.override(config, WITHOUT_A_BACKBONE)
    check_config(config)
    if kind_of(config).resumes:
        mesh_for(config.train.batch_size)
    return config


def _pretrained(config: Config, backbone: nnx.Module | None, begun: dict[str, Any]) -> Pretrained:
    """Of a backbone that is given. A run that has `begun` on one no longer needs to find it."""
    if config.ensemble.members or not config.model.pretrained:
        checksum = arrays_digest(backbone) if backbone is not None and config.model.freeze else ""
        return Pretrained(checksum, "", None)
    if begun and not Path(config.model.pretrained).expanduser().exists():
        checksum, revision = (begun.get(f"backbone_{key}", "") for key in ("sha256", "revision"))
    else:
        name = backbones.weights_name(config)
        checksum, revision = sha256(find_weights(name)), revision_of(name)
    stored: Any = begun.get("backbone_moments")
    moments: Any = stored if begun else backbones.moments_of(config, checksum)
    return Pretrained(checksum, revision, moments and tuple(map(tuple, moments)))


def _describe(
    config: Config,
    dataset: Dataset,
    backbone: nnx.Module | None,
    moments: Normalisation | None,
) -> Description:
    row, shape = backbones.backbone_of(config), dataset.reader.shape
    dtype = kind_of(config).dtype(config)
    description = Description(
        config, dataset.class_names, dataset.reader, dtype=dtype, products=dataset.products
    )
    if moments:
        description = replace(description, mean=moments[0], std=moments[1])
    elif row.build or backbone is not None:
        mean, std = channel_moments(dataset.train.images)
        description = replace(description, mean=mean, std=std)
    if backbone is None or row.build:
        return description
    stage_shapes(backbone, shape)
    return replace(description, probe=backbones.probe(backbone, shape))


def _inputs_digest(job: Job) -> str:
    """Of all that the results depend on."""
    dataset, test = job.dataset, job.dataset.test
    sets = [test, *(part.samples for parts in job.ood.values() for part in parts)]
    names = [each.names.tolist() for each in (dataset.train, dataset.holdout, test)]
    names.append(dataset.train.names[dataset.train.rechecked].tolist())
    tested = test.labels.tolist(), test.groups.tolist(), [each.images.digest() for each in sets]
    made_from = job.origin, job.weights.moments, list(dataset.exclusions)
    return digest((settings.evaluation_settings(job.config), made_from, names, tested))


def _stored_model(job: Job) -> tuple[bool, bool]:
    """Whether `model/` has this run's network, and whether all that is fitted on it is current."""
    try:
        record = saved_model.read_record(job.folder.model) if job.folder.has_model else {}
    except TuringError:
        if job.folder.finished:
            raise
        record = {}  # its save was killed
    origin, wanted = record.get("origin", {}), settings.public(job.config)
    if origin.get("data_sha256") != job.origin["data_sha256"]:
        return False, False

    def agrees(stored: dict[str, Any], ours: dict[str, Any]) -> bool:
        return all(stored.get(name, value) == value for name, value in ours.items())

    made_with = settings.flatten(record["config"])
    has_network = agrees(made_with, settings.training_settings(wanted))
    as_wanted = agrees(made_with, settings.fitting_settings(wanted)) and agrees(origin, job.origin)
    # A model without a digest of its code is trusted only where none of that is the user's.
    known_code = "code_sha256" in origin or not job.code["outside_sha256"]
    return has_network, has_network and as_wanted and known_code


def _network(job: Job, has_network: bool) -> tuple[Method, Description]:
    # Imported here, since the training libraries take seconds to load.
    from turing_jax.experiment.training import network

    return network(job, has_network)


def fitted(
    job: Job,
    has_network: bool = False,
    current: bool = False,
    encoding: Callable[[Encoder, Reader], Encode] | None = None,
) -> results.Outcome:
    """A network's model is reused if it is current. Solving is quick, and gives left-out values.

    `encoding` makes another way to run the encoder.
    """
    config, dataset, kind = job.config, job.dataset, kind_of(job.config)
    left_out, saved_id = None, ""
    if reused := current and kind.reuses_its_model:
        stored = saved_model.load_state(job.folder.model, job.backbone)
        description, scorer, fitted_on = stored.description, stored.scorer, dataset.train
        saved_id = stored.saved_id if stored.fingerprinted else ""
        names = read_json(job.folder.names) if job.folder.names.exists() else {}
        dataset.exclusions.extend(Exclusion(*remark) for remark in names.get("outliers", ()))
    else:
        train = partial(_network, job, has_network)
        scorer, description = kind.ready_to_fit(job.description, job.backbone, train)
    if encoding:
        encode = encoding(scorer.encoder, description.reader)
    else:
        encode = scorer.encoder.for_samples(config.eval.batch_size, owner=job.folder.path)
    if not reused:
        fitted_on, left_out = scorer.fit(dataset, config, encode)
    release_memory()
    nearest = scorer.banked(fitted_on, config).names.tolist()
    provenance = settings.public(config).to_dict()
    model = saved_model.ModelState(
        description,
        scorer,
        dataset.seen,
        provenance,
        job.origin,
        saved_id=saved_id,
        nearest=nearest,
    )
    return results.Outcome(model, encode, fitted_on, left_out)


def prepare(
    config: Config, folder: RunFolder, source: Source | Listing | None, backbone: nnx.Module | None
) -> Job:
    """Read and check all that a run needs. Nothing is written."""
    config, runs = load_members(folder.as_begun(_checked(config)))
    folder.check(config)
    resumes = kind_of(config).resumes
    has_weights = folder.has_model or folder.checkpoints.exists()
    begun = folder.stored() if resumes and has_weights else {}
    weights, members = _pretrained(config, backbone, begun), [run.model for run in runs]
    if resumes:
        dataset, data_digest = folder.dataset(config, source)
    else:
        dataset = unseen_by_members(config, source, runs) if runs else load_dataset(config, source)
        data_digest = dataset.digest
    if members and config.model.pretrained:
        first = members[0].description
        weights = weights._replace(moments=(first.mean, first.std))
    description = _describe(config, dataset, backbone, weights.moments)
    if backbone is not None and description.probe and not begun:
        backbones.check_order(backbone, dataset.reader.shape)
    groups = [each.groups.tolist() for each in (dataset.train, dataset.holdout, dataset.ordinary)]
    if config.data.add:
        groups += [dataset.train.train_only.tolist(), dataset.train.reviewed.tolist()]
        groups.append(dataset.new_classes)
    for each in filter(None, (dataset.strays, dataset.traffic)):
        groups += [each.hashes.tolist(), each.labels.tolist()]
    origin = {"data_sha256": data_digest, "groups_sha256": digest(groups)}
    origin |= {"members_sha256": members_digest(members), "backbone_sha256": weights.sha256}
    if config.inspect.ignore:
        origin["ignore_sha256"] = sha256(local_path(config.inspect.ignore))
    code = code_record(config)
    origin["code_sha256"] = code_digest(code)
    ood = load_ood(config, dataset)
    return Job(description, dataset, folder, backbone, members, origin, weights, ood, code)


def _warn_if_edited(job: Job) -> None:
    """Whether an edit would have changed the weights cannot be known, and training is dear."""
    method, trained_by = job.config.method, job.folder.stored().get("code") or job.code
    if trained_by["outside_sha256"].get(method) != job.code["outside_sha256"].get(method):
        warn(
            f"the code of {method} has changed since {job.folder.path} was trained; its weights "
            "are kept. To train with the new code, give the run another folder"
        )


def bring_up_to_date(job: Job) -> dict[str, Any]:
    config, folder, inputs_digest = job.config, job.folder, _inputs_digest(job)
    resumes = kind_of(config).resumes
    with folder.locked(resumes):
        folder.check(config, job.facts)
        backbones.check_probe(folder.stored().get("probe"), job.description.probe, folder.path)
        _warn_if_edited(job)
        has_network, current = _stored_model(job)
        if not (current and (metrics := folder.results_for(inputs_digest))):
            # No result is touched until the new ones are in hand.
            outcome = fitted(job, has_network, current)
            metrics = (evaluated := results.measure(job, outcome)).metrics
            if outcome.model.scorer.verdict.has_met_traffic and job.dataset.class_names[1:]:
                metrics["sample"] = results.of_the_sample(job, outcome.model)
            barrier()
            if is_writer():
                folder.metrics.unlink(missing_ok=True)
                folder.record(config, job.facts, training=not (resumes or current))
                if not (current and saved_model.is_saved(outcome.model, folder.model)):
                    saved_model.save_model(outcome.model, folder.model)
                metrics["inputs_sha256"] = inputs_digest
                metrics = results.write(job, outcome, evaluated)
            barrier()
    cache.tidy()
    return metrics


def run(
    config: Config,
    workdir: str | os.PathLike[str],
    *,
    source: Source | Listing | None = None,
    backbone: nnx.Module | None = None,
) -> dict[str, Any]:
    """Bring the run in `workdir` up to date with `config`, and return its metrics."""
    return bring_up_to_date(prepare(config, RunFolder(workdir), source, backbone))
