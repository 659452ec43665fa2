"""The in-distribution data of a run: classes, training images, hold-out and test set."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from turing_jax.config import Config, needs_of
from turing_jax.data import earlier, identity, splits
from turing_jax.data.images import ClassName
from turing_jax.data.ledger import Ledger
from turing_jax.data.listing import Listing
from turing_jax.data.opening import read_parts
from turing_jax.data.readers import Reader
from turing_jax.data.rules import LATEST, RULES, Rules
from turing_jax.data.samples import Samples, Source
from turing_jax.data.seen import Seen
from turing_jax.data.sources import is_listed, is_published
from turing_jax.errors import TuringError
from turing_jax.runtime.storage import digest

_TEST_SHARE = 0.2


@dataclass(frozen=True)
class Dataset:
    class_names: list[ClassName]
    reader: Reader
    train: Samples
    holdout: Samples  # in random order. Solved exits need none, and train on these too
    test: Samples  # empty if solved exits are to be judged on their left-out values
    unseen: Samples  # the test images of the classes that are left out
    ordinary: Samples  # a validation split without labels
    contradicted: Samples  # each there under two labels, and so in no other part
    seen: Seen  # all that fits or calibrates. The test images hold none of it
    ledger: Ledger
    source_digest: str = ""  # identifies the images whatever the seed
    new_classes: tuple[int, ...] = ()  # those that only `data.add` has, and so no fair sample

    @cached_property
    def digest(self) -> str:
        """Identifies all that is trained or fitted on."""
        parts = [(p.images.digest(), p.labels.tolist()) for p in (self.train, self.holdout)]
        ordinary = [self.ordinary.images.digest()] if self.ordinary else []
        return digest((self.class_names, parts, *ordinary))


def _identify(
    parts: dict[str, Samples], classes: list[str], reader: Reader, rules: Rules, ledger: Ledger
) -> None:
    """Find each part's copies and groups, in place. The test split has no say in the others'."""
    train = parts["train"]
    given = train + parts["val"] if "val" in parts else train
    grouper = identity.choose_grouper(given, classes)
    fitted, alike = identity.identified(given, reader, grouper)
    identity.list_copies(fitted, ledger, "training")
    twice = identity.contradicted(fitted, alike) & rules.apart
    if not rules.apart:
        fitted = earlier.regrouped(fitted, [p for r, p in parts.items() if r != "ordinary"], rules)
    ledger.add(fitted.names[twice], "training", "two labels")
    parts["contradicted"] = fitted.select(twice)
    for role, rows in {"train": slice(len(train)), "val": slice(len(train), None)}.items():
        if role in parts:
            columns = {name: vars(fitted)[name][rows] for name in ("copies", "groups", "sketches")}
            parts[role] = parts[role].but(**columns).select(~twice[rows])
    if "test" in parts:
        shared = identity.shares_a_group(parts["test"], given, grouper)
        parts["test"] = ledger.without(parts["test"], shared, "test", "same group")
    for role in parts.keys() & {"test", "ordinary"}:
        own = identity.identified(parts[role], reader, grouper)[0]
        parts[role] = own.but(copies=own.copies + len(given), groups=own.groups + len(given))


def _cut(
    part: Samples, split: Callable[[np.ndarray], tuple[np.ndarray, ...]]
) -> tuple[Samples, ...]:
    """Apply a split of labels to whole groups. What is no fair sample stays on the first side."""
    free = np.flatnonzero(~np.isin(part.groups, part.groups[part.picked]))
    taken = free[splits.by_group(part.labels[free], part.groups[free], split)[1]]
    return part.select(np.setdiff1d(np.arange(len(part)), taken)), part.select(taken)


def _new_classes(train: Samples) -> tuple[Samples, tuple[int, ...]]:
    """A class that was only added must calibrate on what it has, or it would often be flagged."""
    if unused := np.sum(train.picked & (train.labels < 0)):
        message = f"{unused} added images are not trained on, since data.classes lacks their class"
        warnings.warn(message, stacklevel=3)
    new = np.setdiff1d(train.labels[train.picked], np.r_[train.labels[~train.picked], -1])
    return train.but(picked=train.picked & ~np.isin(train.labels, new)), tuple(new.tolist())


def load_dataset(
    config: Config, source: Source | Listing | None = None, version: int = LATEST
) -> Dataset:
    """Read `data.name`, or `source` if given, and split it, by this version of the rules."""
    data, holds_out, rules, ledger = config.data, needs_of(config).holdout, RULES[version], Ledger()
    seed = data.split_seed if data.split_seed >= 0 else config.seed
    stratified = source is not None or is_listed(data.name)
    own_images = source is not None or not is_published(data.name)
    parts, names, reader = read_parts(config, source, version, ledger)
    parts["train"], new_classes = _new_classes(parts["train"])
    labelled = [part for role, part in parts.items() if role != "ordinary" and own_images]
    source_digest = digest([(part.images.digest(), part.labels.tolist()) for part in labelled])
    if own_images:
        _identify(parts, list(map(str, names)), reader, rules, ledger)
    else:
        for role, part in parts.items():
            alone = np.arange(len(part)) + len(parts["train"]) * (role != "train")
            parts[role] = part.but(copies=alone, groups=alone)

    nothing = parts["train"].select(slice(0))
    ordinary, contradicted = (parts.pop(role, nothing) for role in ("ordinary", "contradicted"))
    if "test" not in parts and holds_out:
        parts["train"], parts["test"] = _cut(
            parts["train"], lambda labels: splits.stratified_split(labels, _TEST_SHARE, seed, 3)
        )
    tested = parts.get("test", parts["train"])
    unseen = tested.select(tested.labels < 0)
    shares = splits.imbalance_shares(len(names), data.imbalance)
    for role, part in parts.items():
        part = part.select(
            splits.thin(part.labels, shares[role == "test"] * (1 - data.removal), seed)
        )
        most = data.test_limit if role == "test" else data.train_limit
        # Every seed is tested on the same images.
        subset = seed if rules.seeded_limit and role != "test" else 0
        parts[role] = part.select(splits.limit(len(part), most, subset))

    train, holdout, test = parts["train"], parts.get("val", nothing), parts.get("test", nothing)
    if holds_out and "val" not in parts:
        by_class = partial(splits.stratified_split, fraction=data.holdout, seed=seed, stream=4)
        blind = partial(splits.holdout_split, fraction=data.holdout, seed=seed)
        train, holdout = _cut(train, by_class if stratified else lambda labels: blind(len(labels)))
    if own_images and rules.copies or stratified or "val" in parts:
        holdout = holdout.select(np.random.default_rng([seed, 6]).permutation(len(holdout)))
    if len(train) < (1 if needs_of(config).patchwise else 2):
        raise TuringError(f"{data.name} has too few distinct images to train on")
    if own_images and holds_out and rules.apart:
        held = np.isin(holdout.groups, train.groups)
        holdout = ledger.without(holdout, held, "validation", "same group")
    seen = Seen.of(train + holdout)
    if rules.apart:
        ordinary = ledger.without(ordinary, seen.holds(ordinary, reader), "validation", "seen")
    seen = seen.joined(Seen.of(ordinary))
    test = ledger.without(test, seen.holds(test, reader), "test", "seen")
    if holds_out and not len(test):
        raise TuringError(
            f"{data.name} has too few distinct images or groups to train, calibrate and test on"
        )
    others = unseen, ordinary, contradicted, seen, ledger, source_digest, new_classes
    return Dataset(names, reader, train, holdout, test, *others)
