"""Assembling an ensemble from finished `dnn` runs."""

import dataclasses
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np
from flax import nnx

from turing_jax.config import Config, flatten, items, override, public
from turing_jax.data.discovery.manifest import Listing
from turing_jax.data.samples import Source
from turing_jax.data.splits import Dataset
from turing_jax.errors import TuringError
from turing_jax.experiment.run_folder import RunFolder, read_run
from turing_jax.heads.scorer import Description
from turing_jax.methods.baselines import Ensemble
from turing_jax.models.state import arrays_digest
from turing_jax.runtime.storage import digest, local_path
from turing_jax.serialization.saved_model import ModelState, load_state

# The members may differ in their split and their augmentation, but not in their images.
_SHARED = (
    "data.classes",
    "data.image_size",
    "data.resize",
    "data.train_limit",
    "data.imbalance",
    "data.removal",
)


class Member(NamedTuple):
    name: str
    folder: RunFolder
    config: Config
    model: ModelState


def _member(name: str) -> Member:
    model = load_state(local_path(name))
    folder = RunFolder(cast(Path, model.home).parent)
    if not folder.config.is_file():
        raise TuringError(f"ensemble.members: {name} is a model without its run; give the run")
    return Member(name, folder, public(read_run(folder.path)[0]), model)


def load_members(config: Config) -> tuple[Config, list[Member]]:
    """Return the members, and the config with their number and their network."""
    if not (paths := items(config.ensemble.members)):
        return config, []
    if len({local_path(path).resolve() for path in paths}) < max(2, len(paths)):
        raise TuringError("ensemble.members needs two or more different runs")
    members = list(map(_member, paths))
    adopted = flatten(members[0].config.model, "model.")
    config = override(config, adopted | {"ensemble.size": len(members)})
    for path, _, theirs, model in members:
        if theirs.method != "dnn":
            raise TuringError(f"ensemble.members: {path} is a {theirs.method} run, not a dnn run")
        for name in (*adopted, *_SHARED):
            if theirs[name] != config[name]:
                raise TuringError(
                    f"ensemble.members: {path} has {name}={theirs[name]!r}, not {config[name]!r}"
                )
        if model.description.reader != members[0].model.description.reader:
            raise TuringError(
                f"ensemble.members: {path} reads its images otherwise than {paths[0]}"
            )
    return config, members


def members_digest(members: list[ModelState]) -> str:
    """Changes when a member is trained again."""
    return digest([arrays_digest(member.scorer.head) for member in members]) if members else ""


def unseen_by_members(
    config: Config, source: Source | Listing | None, members: list[Member]
) -> Dataset:
    """The data as the first member reads it, with no held-out image that a member trained on."""
    dataset, _ = members[0].folder.dataset(config, source)
    where = {name: config[name] for name in ("data.name", "data.add", "data.layout")}
    for path, folder, settings, model in members:
        theirs, their_digest = folder.dataset(override(settings, where))
        if their_digest != model.origin["data_sha256"]:
            raise TuringError(f"ensemble.members: {path} was not trained on {config.data.name}")
        unseen = {}
        for role in ("holdout", "test"):
            part = getattr(dataset, role)
            same_store = part.images.pixels is dataset.train.images.pixels
            seen = np.isin(part.images.rows, theirs.train.images.rows) & same_store
            unseen[role] = part.select(np.flatnonzero(~seen))
        dataset = dataclasses.replace(dataset, seen=dataset.seen.joined(theirs.seen), **unseen)
    if not len(dataset.test):
        raise TuringError("the members trained on every test image; give them one data.split_seed")
    return dataset


def assemble(description: Description, members: list[ModelState]) -> Ensemble:
    ensemble = description.build_method()
    assert isinstance(ensemble, Ensemble)
    ensemble.members = nnx.List([member.scorer.head.method for member in members])  # type: ignore[attr-defined]
    means = np.array([member.description.mean for member in members], np.float32)
    stds = np.array([member.description.std for member in members], np.float32)
    ensemble.input_scale.set_value(np.array(description.std, np.float32) / stds)
    ensemble.input_shift.set_value((np.array(description.mean, np.float32) - means) / stds)
    return ensemble
