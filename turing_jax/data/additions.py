"""Further sources of a run, from `data.add`. docs/review.md says what they may change."""

import os
from dataclasses import replace
from typing import Any

import numpy as np

from turing_jax.config import Config, sources
from turing_jax.data.classes import (
    DEFECTIVE,
    DISCARDED,
    GOOD,
    NONE_OF_THESE,
    among,
    by_product,
    is_good,
    spelt_any_way,
)
from turing_jax.data.datasets import is_listed, open_listing
from turing_jax.data.discovery.manifest import Hints, Listing
from turing_jax.data.discovery.reviews import is_review_table
from turing_jax.data.images.preprocess import Preprocessing
from turing_jax.data.samples import ExclusionLog, Samples
from turing_jax.errors import TuringError
from turing_jax.runtime.process import note
from turing_jax.runtime.storage import local_path

Splits = dict[str, Samples]


def _labelled_by_its_name(listing: Listing, classes: list[str], hints: Hints) -> Listing:
    """A flat folder's name must not become a class by chance, nor its defects be learnt as good."""
    label = listing.root.resolve().name  # type: ignore[union-attr]
    if hints.inspects and not (among([label], [*classes, DEFECTIVE]) or is_good(label)):
        raise TuringError(
            f"are the pictures in {listing.root} good or defective? Put them in a subfolder "
            "good/ or defective/, or in one for each kind of defect"
        )
    label = label if classes[1:] or hints.inspects else classes[0]
    if not (hints.inspects or among([label], classes)):
        raise TuringError(
            f"the pictures in {listing.root} have no labels; put them in a subfolder for each "
            "class, or add the table that `turing review` wrote"
        )
    entries = [entry._replace(label=label) for entry in listing.splits["train"]]
    return Listing({"train": entries}, listing.root)


def _listing(name: str, classes: list[str], hints: Hints) -> Listing:
    if not is_listed(name):
        raise TuringError(f"--add takes a folder or a table, and {name} is neither")
    listing = open_listing(name, hints._replace(classes=set(classes)))
    if "train" not in listing.splits:
        raise TuringError(f"{name} has no training images, only a val or test split")
    others = len(listing.splits) > 1
    if listing.splits["train"] and listing.splits["train"][0].label is None:
        listing = _labelled_by_its_name(listing, classes, hints)
    note(listing.describe() + "\n  Only its train split is added" * others)
    return replace(listing, splits={"train": listing.splits["train"] + listing.discarded})


def _spelt_as(samples: Samples, classes: list[str]) -> Samples:
    labels = samples.labels.tolist()
    known = spelt_any_way(labels, classes)
    return samples.replace(labels=np.array([known.get(label, label) for label in labels], str))


def _relabelled(part: Samples, later: Samples) -> Samples:
    label_of = dict(zip(later.hashes.tolist(), later.labels.tolist(), strict=True))
    labels = list(map(label_of.get, part.hashes.tolist(), part.labels.tolist()))
    again = np.isin(part.hashes, later.hashes[later.reviewed])
    sampled = part.sampled | np.isin(part.hashes, later.hashes[later.sampled]) & part.train_only
    return part.replace(
        labels=np.array(labels, str),
        reviewed=part.reviewed | again,
        rechecked=part.rechecked | again,
        sampled=sampled,
    )


def _joined(parts: Splits, later: Samples) -> Splits:
    """A picture that is there already takes the later label, and stays in its split."""
    labelled = {role: part for role, part in parts.items() if part.labels is not None}
    new = ~np.isin(later.hashes, np.concatenate([part.hashes for part in labelled.values()]))
    parts = parts | {role: _relabelled(part, later) for role, part in labelled.items()}
    note(f"  new: {new.sum()}; there already, and now with these labels: {(~new).sum()}")
    root, home = parts["train"].root.resolve(), later.root.resolve()  # type: ignore[union-attr]
    names = np.array([os.path.relpath(home / name, root) for name in later.names])
    later = later.replace(names=names, train_only=np.ones(len(later), bool))
    return parts | {"train": parts["train"] + later.select(new)}


def without_strays(parts: Splits, exclusions: ExclusionLog) -> tuple[Splits, Samples]:
    """Take out what a review gave no class, and return those of them that teach or count."""
    where = {"train": "training", "val": "validation", "test": "test"}
    kept, strays = {}, parts["train"].select(slice(0)).completed()
    for role, part in parts.items():
        if part.labels is not None and part.labels.dtype.kind == "U":
            other, discarded = part.labels == NONE_OF_THESE, part.labels == DISCARDED
            whole = part.completed()
            exclusions.add(whole.names[discarded], where[role], "discarded")
            strays += whole.select(other | discarded & whole.sampled)
            part = part.select(~other & ~discarded) if (other | discarded).any() else part
        kept[role] = part
    if not kept["train"]:
        raise TuringError("no training image is left once those that were reviewed are left out")
    return {role: part for role, part in kept.items() if part}, strays


def with_additions(parts: Splits, config: Config, reader: Preprocessing, products: Any) -> Splits:
    """`parts` have their labels as names."""
    if (train := parts["train"]).root is None:
        raise TuringError("--add needs a first source that is a folder or a table")
    classes, hints = sorted(set(train.labels.tolist())), Hints.of(config)._replace(layout="auto")
    first = classes = [GOOD] if products else classes
    for role, part in parts.items():
        marks = np.zeros(len(part), bool)
        part = part.replace(reviewed=marks, rechecked=marks, train_only=marks, sampled=marks)
        parts[role] = part if part.labels is None else _spelt_as(part, classes)
    for name in sources(config.data.add):
        listing = _listing(name, [*classes, *products], hints)
        if later := listing.read("train", reader, cached=True):
            later = _spelt_as(_spelt_as(by_product(later, products), first), classes)
            reviewed = np.full(len(later), is_review_table(local_path(name)))
            # An inbox's folders are no groups.
            later = later.replace(reviewed=reviewed, folders=np.where(reviewed, "", later.folders))
            parts = _joined(parts, later)
            classes = sorted({*classes, *later.labels.tolist()} - {NONE_OF_THESE, DISCARDED})
    return parts
