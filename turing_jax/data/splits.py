"""Which samples of a source train, calibrate and test."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np

from turing_jax.config import Config
from turing_jax.data.classes import NONE_OF_THESE
from turing_jax.data.discovery.masks import read_mask
from turing_jax.data.discovery.reviews import SAMPLE_FOLDER
from turing_jax.data.groups import (
    SUBFOLDERS,
    Fingerprints,
    contradicted,
    copied_from,
    identified,
    list_copies,
    shares_a_group,
)
from turing_jax.data.readers import Reader
from turing_jax.data.samples import ClassName, ExclusionLog, Samples
from turing_jax.errors import TuringError
from turing_jax.grouping import limit
from turing_jax.runtime.storage import digest

_TEST_SHARE = 0.2  # of a source that has no test split
_TEST_STREAM, _HOLDOUT_STREAM, _SHUFFLE_STREAM = 3, 4, 6  # each use of the seed has its own
# With the samples, these decide a split.
_SETTINGS = "holdout imbalance removal train_limit".split()


def holdout_split(count: int, fraction: float, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return training rows and hold-out rows, chosen without a look at the labels."""
    order = np.random.default_rng([seed, 1]).permutation(count)
    held = min(count - 1, round(fraction * count))
    return np.sort(order[held:]), order[:held]


def stratified_split(
    labels: np.ndarray, fraction: float, seed: int, stream: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return kept rows and taken rows. Every class keeps at least one image."""
    rng = np.random.default_rng([seed, stream])
    taken = np.zeros(len(labels), bool)
    for label in np.unique(labels):
        rows = rng.permutation(np.flatnonzero(labels == label))
        taken[rows[: min(len(rows) - 1, round(fraction * len(rows)))]] = True
    return np.flatnonzero(~taken), np.flatnonzero(taken)


def by_group(
    labels: np.ndarray,
    groups: np.ndarray | None,
    split: Callable[[np.ndarray], Sequence[np.ndarray]],
) -> Sequence[np.ndarray]:
    """Split the first rows of the groups, by their labels; the other rows follow them."""
    if groups is None or len(np.unique(groups)) == len(groups):
        return split(labels)
    first = np.sort(np.unique(groups, return_index=True)[1])
    sides = split(labels[first])
    if not len(sides[1]):
        # Too few groups in each class to spare one, as where every patient has every class.
        sides = split(np.zeros(len(first), int))
    return tuple(np.flatnonzero(np.isin(groups, groups[first[side]])) for side in sides)


def thin(labels: np.ndarray, kept_share: np.ndarray, seed: int) -> np.ndarray:
    """Return random rows that hold `kept_share[c]` of each class c."""
    rng = np.random.default_rng([seed, 5])
    kept = []
    for label, share in enumerate(kept_share):
        rows = rng.permutation(np.flatnonzero(labels == label))
        kept.append(rows[: max(1, round(share * len(rows)))])
    return np.sort(np.concatenate(kept))


def imbalance_shares(classes: int, severity: float) -> tuple[np.ndarray, np.ndarray]:
    """Return each class's kept share of training and of test images (Appendix B.1).

    `severity` is the share of classes touched. The first half of those lose 80% of their training
    images, and the second half 90% of their test images.
    """
    half = int(severity * classes / 2 + 1e-9)
    train, test = np.ones(classes), np.ones(classes)
    train[:half], test[half : 2 * half] = 0.2, 0.1
    return train, test


@dataclass(frozen=True)
class Parts:
    """A source as it was read. Labels are indices of `class_names`, or -1 for another class."""

    config: Config
    class_names: list[ClassName]
    reader: Reader
    train: Samples
    val: Samples  # empty if there is none, as `ordinary` is
    test: Samples | None
    ordinary: Samples  # a validation split without labels
    defects: Samples  # known ones, which inspection learns; their labels are their kinds
    strays: Samples  # reviewed as none of the classes, or discarded from the random sample
    products: tuple[str, ...]  # of inspection, if there are several
    new_classes: tuple[int, ...]  # those that only `data.add` has, and so no fair sample
    exclusions: ExclusionLog
    guessed_groups: str  # what is taken for groups, where none were named
    published: bool  # such a set is taken as it is, with no search for copies
    stratified: bool  # whether its hold-out is drawn class by class

    @cached_property
    def pool(self) -> Samples:
        """All that may fit or calibrate. The test split has no say in how it is divided."""
        pool = self.train + self.val
        return pool if self.published else pool.replace(sketches=self.reader.sketches(pool))

    @property
    def seed(self) -> int:
        return self.config.data.split_seed if self.config.data.split_seed >= 0 else self.config.seed

    @cached_property
    def digest(self) -> str:
        """Of all that a split goes by, but for the pixels, which `Dataset.digest` has."""
        columns = self.pool.names, self.pool.labels, self.pool.groups, self.pool.train_only
        settings = [self.seed, *(self.config.data[name] for name in _SETTINGS)]
        sizes = len(self.train), len(self.ordinary), self.test is None, self.pool.sampled.sum()
        return digest(([column.tolist() for column in columns], settings, sizes))

    def subset(self, labels: np.ndarray, role: str, limit_seed: int) -> np.ndarray:
        """The rows that the settings keep, of those that are of a class."""
        data, tested = self.config.data, role == "test"
        shares = imbalance_shares(len(self.class_names), data.imbalance)[tested]
        rows = thin(labels, shares * (1 - data.removal), self.seed)
        return rows[limit(len(rows), data.test_limit if tested else data.train_limit, limit_seed)]


class Split(NamedTuple):
    """All that was decided about a pool. A network's run stores it, and resumes from it."""

    copies: np.ndarray  # these two have a number for each of its rows
    groups: np.ndarray
    train: np.ndarray  # these five are rows of it
    holdout: np.ndarray  # in random order
    test: np.ndarray  # if the source has no test split
    two_labels: np.ndarray
    same_group: np.ndarray  # of the validation split, but in a group with training images
    ordinary_seen: np.ndarray  # for each of `Parts.ordinary`, whether it is a copy of those


class Splitter:
    """A group is never parted, and what is no fair sample always trains."""

    def __init__(self, parts: Parts) -> None:
        self.parts, self.seed, self.limit_seed = parts, parts.seed, parts.seed
        self.pool, contradicted = self.identify()
        self.two_labels, usable = np.flatnonzero(contradicted), np.flatnonzero(~contradicted)
        self.train, self.val = np.split(usable, [np.searchsorted(usable, len(parts.train))])

    def identify(self) -> tuple[Samples, np.ndarray]:
        """The pool with its copies and groups, and which of it are one picture under two labels."""
        parts, alone = self.parts, np.arange(len(self.parts.pool))
        if parts.published:
            return parts.pool.replace(copies=alone, groups=alone), np.zeros(len(alone), bool)
        return identified(parts.pool, parts.reader), contradicted(parts.pool)

    def _cut(self, rows: np.ndarray, split: Callable[..., Any]) -> tuple[np.ndarray, np.ndarray]:
        """Apply a split of labels to whole groups. Return the rows that stay, and those taken."""
        groups, labels = self.pool.groups, self.pool.labels
        free = rows[~np.isin(groups[rows], groups[rows][self.pool.train_only[rows]])]
        taken = free[by_group(labels[free], groups[free], split)[1]]
        return np.setdiff1d(rows, taken), taken

    def _subset(self, rows: np.ndarray) -> np.ndarray:
        return rows[self.parts.subset(self.pool.labels[rows], "train", self.limit_seed)]

    def shuffled(self, holdout: np.ndarray) -> np.ndarray:
        """A published set's hold-out is drawn in random order already."""
        if self.parts.published and not (self.parts.stratified or self.parts.val):
            return holdout
        rng = np.random.default_rng([self.seed, _SHUFFLE_STREAM])
        return holdout[rng.permutation(len(holdout))]

    def shared_with(self, train: np.ndarray, holdout: np.ndarray) -> np.ndarray:
        return np.isin(self.pool.groups[holdout], self.pool.groups[train])

    def seen_among_ordinary(self, fitted: np.ndarray) -> np.ndarray:
        if not (ordinary := self.parts.ordinary):
            return np.zeros(0, bool)
        return Fingerprints.of(self.pool.select(fitted)).holds(ordinary, self.parts.reader)

    def _split(
        self, train: np.ndarray, holdout: np.ndarray, test: np.ndarray, shared: Any
    ) -> Split:
        seen = self.seen_among_ordinary(np.r_[train, holdout[~shared]])
        rows = train, holdout[~shared], test, self.two_labels, holdout[shared]
        return Split(self.pool.copies, self.pool.groups, *rows, seen)

    def without_holdout(self) -> Split:
        """Every sample of a class trains. Those of other classes test, if nothing else does."""
        others = self.train[(self.pool.labels[self.train] < 0) & (self.parts.test is None)]
        val = self.shuffled(self._subset(self.val))
        return self._split(self._subset(self.train), val, others, np.zeros(len(val), bool))

    def with_holdout(self) -> Split:
        """The test set and the hold-out that the source lacks are cut from its training split.

        The traffic's sample is in no part, since only pictures that are new can prove a rate.
        """
        train, test = self.train[~self.pool.sampled[self.train]], self.train[:0]
        share = self.parts.config.data.holdout
        by_class = partial(stratified_split, seed=self.seed)
        to_test = partial(by_class, fraction=_TEST_SHARE, stream=_TEST_STREAM)
        to_hold_out = partial(by_class, fraction=share, stream=_HOLDOUT_STREAM)
        if self.parts.test is None:
            train, test = self._cut(train, to_test)
        train = self._subset(train)
        if self.parts.val:
            holdout = self._subset(self.val)
        elif self.parts.stratified:
            train, holdout = self._cut(train, to_hold_out)
        else:
            train, holdout = self._cut(train, lambda y: holdout_split(len(y), share, self.seed))
        holdout = self.shuffled(holdout)
        return self._split(train, holdout, test, self.shared_with(train, holdout))


@dataclass(frozen=True)
class Dataset:
    class_names: list[ClassName]
    reader: Reader
    train: Samples
    holdout: Samples  # in random order. Solved exits need none, and train on these too
    test: Samples  # empty if solved exits are to be judged on their left-out values
    unseen: Samples  # the test images of the classes that are left out
    ordinary: Samples  # a validation split without labels
    defects: Samples
    strays: Samples  # which a review called none of the classes
    traffic: Samples  # the reviewed random sample. All that is of no class has the label -1
    products: tuple[str, ...]
    contradicted: Samples  # each there under two labels, and so in no other part
    seen: Fingerprints  # all that fits or calibrates. The test images hold none of it
    exclusions: ExclusionLog
    source_digest: str  # identifies the images whatever the seed
    new_classes: tuple[int, ...]
    guessed_groups: bool  # whether subfolders are taken for them, and the user has not said so
    split: Split
    split_digest: str  # of the `Parts` that the split is of

    @property
    def has_met_traffic(self) -> bool:
        """With strays or a sample reviewed, even in a broken run, only the sample proves rates."""
        folders = {PurePath(name).parent.name for name in self.train.names[self.train.reviewed]}
        return bool(self.traffic or self.strays) or SAMPLE_FOLDER in folders

    @cached_property
    def digest(self) -> str:
        """Identifies all that is trained or fitted on."""
        parts = [(p.images.digest(), p.labels.tolist()) for p in (self.train, self.holdout)]
        ordinary = [self.ordinary.images.digest()] if self.ordinary else []
        if self.defects:
            masks = [] if self.defects.masks is None else filter(None, self.defects.masks)
            ordinary.append(self.defects.images.digest())
            ordinary += [digest(read_mask(mask).tobytes()) for mask in masks]
        if self.products:
            ordinary.append(digest((self.train + self.holdout).products.tolist()))
        return digest((self.class_names, parts, *ordinary))


def _numbered_apart(samples: Samples, parts: Parts) -> Samples:
    """With copies and groups of their own, whose numbers follow the pool's."""
    names = samples.groups
    copies = groups = np.arange(len(samples))
    if samples and not parts.published:
        samples = identified(samples, parts.reader)
        copies, groups = samples.copies, samples.groups
    start = len(parts.pool)
    return samples.replace(copies=copies + start, groups=groups + start, group_names=names)


def _of_other_groups(test: Samples, parts: Parts) -> Samples:
    """A stray or a defect stays, whatever its group."""
    known = test.labels >= 0
    shared = shares_a_group(test, parts.pool) & known
    if shared.any() and (shared == known).all():
        raise TuringError(
            f"every test image shares a group with training images, as {test.names[shared][0]} "
            "does; test on other groups, or if new images will come from these same ones, set "
            "data.groups='.*'"
        )
    return parts.exclusions.without(test, shared, "test", "same group")


def divided(parts: Parts, split: Split) -> Dataset:
    """Take the split's rows, and list all that it leaves out."""
    exclusions, names = parts.exclusions, parts.pool.groups
    pool = parts.pool.replace(copies=split.copies, groups=split.groups, group_names=names)

    def taken(rows: np.ndarray, source: Samples = parts.train, start: int = 0) -> Samples:
        """From their own split's images, which may have yet to be resized."""
        return pool.select(rows).replace(images=source.images.select(rows - start))

    train = taken(split.train)
    holdout = (
        taken(split.holdout, parts.val, len(parts.train)) if parts.val else taken(split.holdout)
    )
    list_copies(pool, exclusions, "training")
    exclusions.add(pool.names[split.two_labels], "training", "two labels")
    if (tested := parts.test) is None:
        tested = taken(split.test)
    else:
        if not parts.published:
            tested = _of_other_groups(tested, parts)
        tested = _numbered_apart(tested, parts)
    exclusions.add(pool.names[split.same_group], "validation", "same group")
    ordinary = _numbered_apart(parts.ordinary, parts)
    ordinary = exclusions.without(ordinary, split.ordinary_seen, "validation", "seen")
    seen = Fingerprints.of(train + holdout).joined(Fingerprints.of(ordinary))
    strays = _numbered_apart(parts.strays, parts)
    traffic = pool.select(pool.sampled) + strays.select(strays.sampled)
    seen = seen.joined(Fingerprints(np.r_[parts.defects.hashes, strays.hashes, traffic.hashes]))
    # Every seed is tested on the same images.
    test = tested.select(parts.subset(tested.labels, "test", limit_seed=0))
    known = seen.holds(test, parts.reader)
    if (known & ~np.isin(test.hashes, seen.hashes)).any():  # here the pixels can confirm it
        known &= copied_from(train + holdout + ordinary, test, parts.reader)
    test = exclusions.without(test, known, "test", "seen")
    labelled = [] if parts.published else filter(None, (parts.train, parts.val, parts.test))
    defects = parts.defects.replace(labels=np.full(len(parts.defects), -1))
    return Dataset(
        parts.class_names,
        parts.reader,
        train,
        holdout,
        test,
        unseen=tested.select(tested.labels < 0),
        ordinary=ordinary,
        defects=_numbered_apart(defects, parts),
        strays=strays.select(strays.given_labels == NONE_OF_THESE) if strays else strays,
        traffic=traffic,
        products=parts.products,
        contradicted=pool.select(split.two_labels),
        seen=seen,
        exclusions=exclusions,
        source_digest=digest([(each.images.digest(), each.labels.tolist()) for each in labelled]),
        new_classes=parts.new_classes,
        guessed_groups=parts.guessed_groups == SUBFOLDERS,
        split=split,
        split_digest=parts.digest,
    )
