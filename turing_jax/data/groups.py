"""Which samples are copies of each other, which belong together, and which a model has seen."""

import os
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from turing_jax.data.classes import folded
from turing_jax.data.duplicates import near_copies, same_details
from turing_jax.data.images.decode import FRAME
from turing_jax.data.readers import Pictures, Reader
from turing_jax.data.samples import ExclusionLog, Samples, short_hashes
from turing_jax.errors import TuringError
from turing_jax.grouping import Grouping, connected, firsts, group_sizes, grouped_by, merged
from turing_jax.posthoc.neighbours import nearest_of_others
from turing_jax.runtime.process import note

SUBFOLDERS, _PATIENTS = "subfolders", "patients"  # the first is also a value of `data.groups`
FEWEST_SUBFOLDERS = 19  # groups, for a false-alarm rate of 5%
_FEWEST_PATIENTS = 5  # for any verdict
_RATE, _TOLERATED = 0.05, 0.1  # false alarms by one reading, and by the other
_FEWEST_OF_A_SHAPE = 3  # in a cluster, for its shape to be a likelier cause than copying
_NEAREST_TRIED = 2
WHICH_SUBFOLDERS = (
    "Will new pictures come from new subfolders, as patients do? Then add "
    f"--config.data.groups={SUBFOLDERS}. Or from these, as kinds do? Then add "
    "--config.data.groups='.*'"
)


def matched(names: np.ndarray, pattern: str) -> np.ndarray:
    """What `data.groups` finds in each name; "" where it finds nothing."""
    matches = (re.search(pattern, name) for name in names.tolist())
    return np.array([match and match[min(1, match.re.groups)] or "" for match in matches], str)


class Grouper(NamedTuple):
    """Names the groups of samples that the user has put in none."""

    by: str = ""
    common: frozenset[str] = frozenset()  # folders that all training pictures lie in

    def names(self, samples: Samples) -> list[str]:
        column = {_PATIENTS: samples.patients, SUBFOLDERS: samples.folders}.get(self.by)
        if column is None or self.by == _PATIENTS:
            return [""] * len(samples) if column is None else column.tolist()
        paths = (path.split("/") for path in column.tolist())
        return [next((part for part in parts if part not in self.common), "") for parts in paths]

    def __call__(self, samples: Samples) -> Samples:
        guessed = np.array(self.names(samples), str)
        return samples.replace(groups=np.where(samples.groups == "", guessed, samples.groups))


def choose_grouper(samples: Samples, setting: str) -> Grouper:
    """Where no groups are named: patients or subfolders, if there are enough."""
    samples = samples.select(~samples.train_only)
    paths = [""] if samples.folders is None else np.unique(samples.folders).tolist()
    common = frozenset.intersection(*(frozenset(path.split("/")) for path in paths))
    if setting == SUBFOLDERS:
        return Grouper(SUBFOLDERS, common)
    # With one subfolder a class, they would be the classes' own folders under other names.
    fewest = max(FEWEST_SUBFOLDERS, 2 * len(set(samples.labels)))
    guesses = {} if any(samples.groups) else {_PATIENTS: _FEWEST_PATIENTS, SUBFOLDERS: fewest}
    for what, enough in guesses.items():
        names = Grouper(what, common).names(samples)
        if (count := len(set(names) - {""})) >= enough:
            note(f"  {count} {what} are taken as groups; data.groups='.*' would part them")
            return Grouper(what, common)
        within_classes = set(zip(names, samples.labels, strict=True))
        if count > 1 and len(within_classes) > len(set(samples.labels)):
            note(f"  {count} {what} are too few to be taken as groups; data.groups can name them")
    return Grouper()


def check_subfolders(by_subfolder: np.ndarray, by_picture: np.ndarray) -> None:
    """Ask what they are, if pictures are much stranger without their subfolder than with it."""
    flagged = np.mean(by_subfolder > np.quantile(by_picture, 1 - _RATE))
    chance = 2 * (_TOLERATED * (1 - _TOLERATED) / len(by_picture)) ** 0.5
    if flagged > _TOLERATED + chance:
        raise TuringError(
            f"pictures in one subfolder are alike: {flagged:.0%} look unfamiliar without it, and "
            f"{_RATE:.0%} with it. {WHICH_SUBFOLDERS}"
        )


def related_by_name(samples: Samples) -> list[list[Any]]:
    """Keys for the frames of a file, and for Roboflow's augmented copies, NAME.rf.HASH."""
    exported = matched(samples.names, r"([^/\\]+)\.rf\.\w+\.\w+$").tolist()
    pairs = zip(exported, samples.labels.tolist(), strict=True)
    frames = matched(samples.names, FRAME).tolist()
    return [[name and (name, label) for name, label in pairs], frames]


def _named(groups: np.ndarray, samples: Samples) -> list[str]:
    """In any spelling. A picture's own path, which data.groups='.*' gives, names no group."""
    return list(map(folded, np.where(groups == samples.names, "", groups).tolist()))


def _group_keys(samples: Samples) -> list[list[Any]]:
    return [_named(samples.groups, samples), *related_by_name(samples)]


def shares_a_group(samples: Samples, others: Samples) -> np.ndarray:
    shared = np.zeros(len(samples), bool)
    for own, theirs in zip(_group_keys(samples), _group_keys(others), strict=True):
        known = set(theirs) - {""}
        shared |= [key in known for key in own]
    return shared


def _confirmed(alike: Grouping, samples: Samples, reader: Pictures) -> Grouping:
    """Distinct parts that are cropped alike stand apart from the rest, just as copies do.

    So in a cluster that holds most pictures of some size, the details must agree too.
    """
    size, of_size = group_sizes(np.array(grouped_by(map(tuple, samples.sizes.tolist()))))
    cell, of_cell = group_sizes(grouped_by(zip(alike.tolist(), size.tolist(), strict=True)))
    suspect = (of_cell[cell] >= _FEWEST_OF_A_SHAPE) & (2 * of_cell[cell] > of_size[size])
    alike = alike.copy()
    for rows in [np.flatnonzero(alike == cluster) for cluster in np.unique(alike[suspect])]:
        places, views = np.arange(len(rows)), reader.views(samples.sketches[rows].astype(float))
        nearest = np.hstack(
            [nearest_of_others(x, places, places, _NEAREST_TRIED)[1] for x in views]
        )
        links = [
            (place, other)
            for place in places
            for other in set(nearest[place])
            if same_details(*(reader.unframed(samples, row) for row in rows[[place, other]]))
        ]
        alike[rows] = rows[connected(len(rows), *np.reshape(links, (-1, 2)).T.astype(int))]
    return alike


def _classes(samples: Samples) -> np.ndarray:
    """Each product is a class here, or its pictures would be a cluster of copies among the good."""
    if samples.products is None:
        return samples.labels
    of_product = np.where(samples.products == "", -1, abs(_fingerprints(samples.products)))
    return np.where(samples.labels < 0, samples.labels, of_product)


def _alike(samples: Samples, reader: Reader) -> Grouping:
    """The same picture but for saving, turning or noise, whatever its label. They have sketches."""
    exact = grouped_by(samples.hashes.tolist())
    distinct = samples.select(rows := firsts(exact))
    near, labels = np.arange(len(rows)), _classes(distinct)
    for view in reader.views(distinct.sketches):
        near = merged(near, near_copies(view, labels, reader.farthest(view, labels)))
    if isinstance(reader, Pictures) and samples.sizes is not None:
        near = _confirmed(near, distinct, reader)
    return rows[near][np.searchsorted(rows, exact)]


def identified(samples: Samples, reader: Reader) -> Samples:
    """Fill in `copies`, and number the `groups`. Look-alikes under two labels share a group."""
    samples = samples.replace(sketches=reader.sketches_of(samples), group_names=samples.groups)
    alike = _alike(samples, reader)
    copies = grouped_by(zip(alike.tolist(), samples.labels.tolist(), strict=True))
    groups = merged(alike, *map(grouped_by, _group_keys(samples)))
    return samples.replace(copies=copies, groups=groups)


def copied_from(originals: Samples, samples: Samples, reader: Reader) -> np.ndarray:
    both = originals + samples
    alike = _alike(both.replace(sketches=reader.sketches_of(both)), reader)
    return np.isin(alike[len(originals) :], alike[: len(originals)])


def list_copies(samples: Samples, exclusions: ExclusionLog, where: str) -> None:
    first = grouped_by(samples.copies.tolist())
    later = first != np.arange(len(samples))
    exclusions.add(samples.names[later], where, "copy", samples.names[first[later]])


def contradicted(samples: Samples) -> np.ndarray:
    """True for a sample whose very content is there under another label too."""
    first = grouped_by(samples.hashes.tolist())
    return np.isin(first, first[samples.labels != samples.labels[first]])


def _fingerprints(names: Iterable[str]) -> np.ndarray:
    return short_hashes(map(os.fsencode, names))


class Fingerprints(NamedTuple):
    """Of all that has fitted or calibrated a model. They hold no names, and no pictures."""

    hashes: np.ndarray = np.empty(0, np.int64)
    # Of the distinct samples. A published set has none, so that its test split stays whole.
    sketches: np.ndarray = np.empty((0, 0, 0), np.float32)
    labels: np.ndarray = np.empty(0, np.int64)
    groups: np.ndarray = np.empty(0, np.int64)  # of their names

    @classmethod
    def of(cls, samples: Samples) -> "Fingerprints":
        rows = firsts(samples.hashes)
        if samples.sketches is None:
            return cls(samples.hashes[rows])
        names = [] if samples.group_names is None else _named(samples.group_names, samples)
        groups = np.unique(_fingerprints(filter(None, names)))
        return cls(samples.hashes[rows], samples.sketches[rows], _classes(samples)[rows], groups)

    def joined(self, other: "Fingerprints") -> "Fingerprints":
        hashes = np.union1d(self.hashes, other.hashes)
        if not (sketched := [each for each in (self, other) if each.sketches.size]):
            return Fingerprints(hashes, groups=np.union1d(self.groups, other.groups))
        _, *columns = zip(*sketched, strict=True)
        return Fingerprints(hashes, *map(np.concatenate, columns))

    def has_group_of(self, samples: Samples) -> np.ndarray:
        """By its group's name; or if it is in none, by its patient or any of its subfolders."""
        known, blank = set(self.groups.tolist()), [""] * len(samples)
        columns = (blank if c is None else c for c in (samples.patients, samples.folders))
        found, groups = [], _named(samples.group_names, samples)
        for group, patient, path in zip(groups, *columns, strict=True):
            names = [group] if group else map(folded, [patient, *path.split("/")])
            found.append(not known.isdisjoint(_fingerprints(names).tolist()))
        return np.array(found, bool)

    def holds(self, samples: Samples, reader: Reader) -> np.ndarray:
        """True for each that was seen. A near-copy of another class, or of none, is new."""
        found, stored = np.isin(samples.hashes, self.hashes), len(self.labels)
        if not self.sketches.size or found.all():
            return found
        rest, places = samples.select(~found), np.flatnonzero(~found)
        labels = np.r_[self.labels, _classes(rest)]
        for view in reader.views(np.concatenate([self.sketches, reader.sketches_of(rest)])):
            farthest = reader.farthest(view[:stored], self.labels)
            grouping = near_copies(view, labels, farthest, stored)
            old, new = np.split(grouping, [stored])
            for row in np.flatnonzero(new < stored):
                theirs, own = self.labels[old == new[row]], labels[stored + row]
                found[places[row]] |= own == -1 or own >= 0 and (own in theirs or -1 in theirs)
        return found
