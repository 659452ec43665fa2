"""The order of the stages: train, fit, evaluate, report. Each is skipped if it is up to date."""

import os
import warnings
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from flax import nnx

from turing_jax import config as settings
from turing_jax.config import Config, needs_of
from turing_jax.data import cache
from turing_jax.data.dataset import Dataset, load_dataset
from turing_jax.data.images import channel_moments
from turing_jax.data.ledger import Remark
from turing_jax.data.listing import Listing
from turing_jax.data.ood import load_ood
from turing_jax.data.readers import Reader
from turing_jax.data.rules import RULES, Rules
from turing_jax.data.samples import Source
from turing_jax.data.vectors import holds_features
from turing_jax.deploy import saved_model
from turing_jax.deploy.migrations import stored_config
from turing_jax.errors import TuringError
from turing_jax.experiment import results
from turing_jax.experiment.job import Job, Pretrained
from turing_jax.experiment.members import load_members, members_digest, unseen_by_members
from turing_jax.experiment.provenance import code_digest, code_record
from turing_jax.experiment.run_folder import RunFolder, trains
from turing_jax.methods import method_class
from turing_jax.methods.base import stage_shapes
from turing_jax.models import own_backbone
from turing_jax.models.backbones import backbone_of, moments_of, weights_name
from turing_jax.models.state import arrays_digest
from turing_jax.models.weight_files import Moments, find_weights, revision_of
from turing_jax.posthoc import detectors
from turing_jax.runtime import heap
from turing_jax.runtime.devices import barrier, is_writer, mesh_for
from turing_jax.runtime.storage import digest, local_path, read_json, sha256
from turing_jax.scoring.description import Description
from turing_jax.scoring.encoder import Encode, Encoder
from turing_jax.scoring.scorer import build_scorer

WITHOUT_A_BACKBONE = {"model.backbone": "custom", "model.pretrained": ""}


def _checked(config: Config) -> Config:
    if holds_features(config.data.name):
        if needs_of(config).holdout:
            raise TuringError(f"{config.data.name} holds embeddings, which need --config=photos")
        config = settings.override(config, WITHOUT_A_BACKBONE)
    settings.validate(config)
    backbone_of(config)
    detectors.named(config.posthoc.detectors)
    if needs_of(config).holdout:
        method_class(config.method)
    if trains(config):
        mesh_for(config.train.batch_size)
    return config


def _pretrained(
    config: Config, folder: RunFolder, backbone: nnx.Module | None, rules: Rules
) -> Pretrained:
    """Of a backbone that is given. A run that has trained on one no longer needs to find it."""
    row, stored = backbone_of(config), folder.stored()
    moments = (row.mean, row.std) if config.model.pretrained and rules.published_moments else None
    if config.ensemble.members or not config.model.pretrained:
        checksum = arrays_digest(backbone) if backbone is not None and config.model.freeze else ""
        return Pretrained(checksum, "", moments)
    begun = trains(config) and (folder.has_model or folder.checkpoints.exists())
    if begun and stored.get("backbone_moments"):
        moments = tuple(map(tuple, stored["backbone_moments"]))  # type: ignore[assignment]
    if begun and not Path(config.model.pretrained).expanduser().exists():
        checksum, revision = (stored.get(f"backbone_{key}", "") for key in ("sha256", "revision"))
        return Pretrained(checksum, revision, moments)
    name = weights_name(config)
    checksum = sha256(find_weights(name))
    if rules.own_moments and not begun:
        moments = moments_of(config, checksum)
    return Pretrained(checksum, revision_of(name), moments)


def _describe(
    config: Config,
    dataset: Dataset,
    rules: Rules,
    backbone: nnx.Module | None,
    moments: Moments | None,
) -> Description:
    row, shape = backbone_of(config), dataset.reader.shape
    dtype = config.model.dtype if row.build and not needs_of(config).holdout else "float32"
    description = Description(config, dataset.class_names, dataset.reader, dtype=dtype)
    if moments:
        description = replace(description, mean=moments[0], std=moments[1])
    elif row.build or backbone is not None:
        mean, std = channel_moments(dataset.train.images)
        description = replace(description, mean=mean, std=std)
    if backbone is None or row.build:
        return description
    stage_shapes(backbone, shape)
    if rules.published_moments:
        own_backbone.check_order(backbone, shape)
    return replace(description, probe=own_backbone.probe(backbone, shape))


def _inputs_digest(job: Job) -> str:
    """Of all that the results depend on."""
    dataset, test = job.dataset, job.dataset.test
    sets = [test, *(part.samples for parts in job.ood.values() for part in parts)]
    names = [each.names.tolist() for each in (dataset.train, dataset.holdout, test)]
    tested = test.labels.tolist(), test.groups.tolist(), [each.images.digest() for each in sets]
    made_from = saved_model.FORMAT_VERSION, job.origin, job.weights.moments, list(dataset.ledger)
    return digest((settings.evaluation_settings(job.config), made_from, names, tested))


def _stored_model(job: Job) -> tuple[bool, bool]:
    """Whether `model/` has this run's network, and whether all that is fitted on it is current."""
    try:
        record = saved_model.read_checked(job.folder.model)[0] if job.folder.has_model else {}
    except TuringError:
        if job.folder.finished:
            raise
        record = {}  # its save was killed
    if record.get("data_sha256") != job.origin["data_sha256"]:
        return False, False
    saved = settings.public(stored_config(record["settings"], record["format_version"]))
    wanted = settings.public(job.config)
    ours = settings.training_settings(saved) == settings.training_settings(wanted)
    as_wanted = settings.fitting_settings(saved) == settings.fitting_settings(wanted)
    # A model without a digest of its code is trusted only where none of that is the user's.
    record.setdefault(
        "code_sha256", "" if job.code["outside_sha256"] else job.origin["code_sha256"]
    )
    return ours, ours and as_wanted and all(record.get(k, v) == v for k, v in job.origin.items())


def fitted(
    job: Job,
    has_network: bool = False,
    current: bool = False,
    encoding: Callable[[Encoder, Reader], Encode] | None = None,
) -> results.Outcome:
    """A network's model is reused if it is current. Solving is quick, and gives left-out values.

    `encoding` makes another way to run the encoder.
    """
    config, dataset, description = job.config, job.dataset, job.description
    method, left_out, saved_id = None, None, ""
    if reused := current and needs_of(config).holdout:
        stored = saved_model.load_contents(job.folder.model, job.backbone)
        description, scorer, fitted_on = stored.description, stored.scorer, dataset.train
        saved_id = stored.saved_id if stored.fingerprinted else ""
        names = read_json(job.folder.names) if job.folder.names.exists() else {}
        dataset.ledger.extend(Remark(*remark) for remark in names.get("outliers", ()))
    else:
        if needs_of(config).holdout:
            # Imported here, since the training libraries take seconds to load.
            from turing_jax.experiment import trained

            method, description = trained.network(job, has_network)
        scorer = build_scorer(description, job.backbone, method)
        scorer.encoder.load_weights(config)
    if encoding:
        encode = encoding(scorer.encoder, description.reader)
    else:
        encode = scorer.encoder.for_samples(config.eval.batch_size, owner=job.folder.path)
    if not reused:
        fitted_on, left_out = scorer.fit(dataset, config, encode)
    heap.release()
    nearest = scorer.banked(fitted_on, config).names.tolist()
    model = saved_model.Contents(
        description, scorer, dataset.seen, job.origin, saved_id=saved_id, nearest=nearest
    )
    return results.Outcome(model, encode, fitted_on, left_out)


def prepare(
    config: Config, folder: RunFolder, source: Source | Listing | None, backbone: nnx.Module | None
) -> Job:
    """Read and check all that a run needs. Nothing is written."""
    config, members = load_members(folder.with_its_flips(_checked(config)))
    folder.check(config)
    version = folder.rules_version(config)
    version = members[0].description.reader.record()["version"] if members else version
    weights = _pretrained(config, folder, backbone, RULES[version])
    dataset = load_dataset(config, source, version)
    if members:
        dataset = unseen_by_members(dataset, config, members)
    data_digest = dataset.digest
    if version == 2 and trains(config) and data_digest != folder.stored()["data_sha256"]:
        data_digest = load_dataset(config, source, version=1).digest
    if members and weights.moments:
        first = members[0].description
        weights = weights._replace(moments=(first.mean, first.std))
    description = _describe(config, dataset, RULES[version], backbone, weights.moments)
    groups = [each.groups.tolist() for each in (dataset.train, dataset.holdout, dataset.ordinary)]
    if config.data.add:
        groups += [dataset.train.picked.tolist(), dataset.train.vouched.tolist()]
        groups.append(dataset.new_classes)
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
        warnings.warn(
            f"the code of {method} has changed since {job.folder.path} was trained; its weights "
            "are kept. To train with the new code, use another --workdir",
            stacklevel=4,
        )


def _warn_if_less_is_added(job: Job) -> None:
    before = job.folder.stored().get("data", {}).get("add", "")
    if before not in job.config.data.add:
        warnings.warn(
            f"{job.folder.path} was last trained with --add={before}; what is not named again "
            "is not trained on",
            stacklevel=4,
        )


def bring_up_to_date(job: Job) -> dict[str, Any]:
    config, folder, inputs_digest = job.config, job.folder, _inputs_digest(job)
    with folder.locked(trains(config)):
        folder.check(config, job.facts)
        own_backbone.check_probe(folder.stored().get("probe"), job.description.probe, folder.path)
        _warn_if_edited(job)
        _warn_if_less_is_added(job)
        has_network, current = _stored_model(job)
        if not (current and (figures := folder.results_for(inputs_digest))):
            # No result is touched until the new ones are in hand.
            outcome = fitted(job, has_network, current)
            figures, scores, tested = results.evaluate(job, outcome)
            barrier()
            if is_writer():
                folder.metrics.unlink(missing_ok=True)
                folder.record(config, job.facts, training=not (trains(config) or current))
                if not (current and saved_model.is_saved(outcome.model, folder.model)):
                    saved_model.save_model(outcome.model, folder.model)
                figures = results.write(
                    job, outcome, figures | {"inputs_sha256": inputs_digest}, scores, tested
                )
            barrier()
    cache.tidy()
    return figures


def run(
    config: Config,
    workdir: str | os.PathLike[str],
    *,
    source: Source | Listing | None = None,
    backbone: nnx.Module | None = None,
) -> dict[str, Any]:
    """Bring the run in `workdir` up to date with `config`, and return its metrics."""
    return bring_up_to_date(prepare(config, RunFolder(workdir), source, backbone))
