"""Which samples are copies of each other, which belong together, and which a model has seen."""

import re
from collections.abc import Callable
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np

from turing_jax.data.classes import composed
from turing_jax.data.discovery.files import role_of
from turing_jax.data.duplicates import near_copies
from turing_jax.data.images.decode import FRAME
from turing_jax.data.readers import Reader
from turing_jax.data.samples import ExclusionLog, Samples
from turing_jax.grouping import Grouping, firsts, grouped_by, merged
from turing_jax.runtime.process import note

Grouper = Callable[[Samples], list[Any]]  # each sample's group, or ""

FEWEST_SUBFOLDERS = 19  # groups, for a false-alarm rate of 5%
_FEWEST_PATIENTS = 5  # for any verdict
_SAVING_ERROR = 8  # in grey levels, over a few pixels


def matched(names: np.ndarray, pattern: str) -> np.ndarray:
    """What `data.groups` finds in each name; "" where it finds nothing."""
    matches = (re.search(pattern, name) for name in names.tolist())
    return np.array([match and match[min(1, match.re.groups)] or "" for match in matches], str)


def _subfolders(samples: Samples, classes: list[str]) -> list[str]:
    """The first folder below each file's class; without one, below what all the files share."""
    folders = (PurePath(composed(name)).parts[:-1] for name in samples.names.tolist())
    paths = [[part for part in parts if not role_of(part)] for parts in folders]
    shared, found = set(paths[0]).intersection(*paths), []
    for parts, label in zip(paths, samples.labels, strict=True):
        name = classes[label] if label >= 0 else None
        below = parts[parts.index(name) + 1 :] if name in parts else parts
        found.append(next((part for part in below if part not in shared), ""))
    return found


def _patients(samples: Samples, _: list[str]) -> list[str]:
    return [""] * len(samples) if samples.patients is None else samples.patients.tolist()


def choose_grouper(samples: Samples, classes: list[str]) -> Grouper:
    """The groups that the user named; or else patients or subfolders, if there are enough."""
    # With one subfolder a class, they would be the classes' own folders under other names.
    fewest = max(FEWEST_SUBFOLDERS, 2 * len(set(samples.labels)))
    guesses = {"patients": (_patients, _FEWEST_PATIENTS), "subfolders": (_subfolders, fewest)}
    for what, (guess, enough) in guesses.items():
        if any(samples.groups != ""):
            break
        if (count := len(set(guess(samples, classes)) - {""})) >= enough:
            note(f"  {count} {what} are taken as groups; data.groups='.*' would part them")
            return lambda each: guess(each, classes)
        if count > 1:
            note(f"  {count} {what} are too few to be taken as groups; data.groups can name them")
    return lambda each: each.groups.tolist()


def _group_keys(samples: Samples, grouper: Grouper) -> list[list[Any]]:
    """The ways in which samples belong together. Roboflow calls augmented copies NAME.rf.HASH."""
    exported = matched(samples.names, r"([^/\\]+)\.rf\.\w+\.\w+$").tolist()
    pairs = zip(exported, samples.labels.tolist(), strict=True)
    frames = matched(samples.names, FRAME).tolist()
    return [grouper(samples), [name and (name, label) for name, label in pairs], frames]


def shares_a_group(samples: Samples, others: Samples, grouper: Grouper) -> np.ndarray:
    shared = np.zeros(len(samples), bool)
    keys = _group_keys(samples, grouper), _group_keys(others, grouper)
    for own, theirs in zip(*keys, strict=True):
        known = set(theirs) - {""}
        shared |= [key in known for key in own]
    return shared


def identified(
    samples: Samples, reader: Reader, grouper: Grouper, search: Callable[..., Any] = near_copies
) -> tuple[Samples, Grouping]:
    """Fill in `copies` and `groups`. Also return which are alike, whatever their labels."""
    groups = merged(*map(grouped_by, _group_keys(samples, grouper)))
    alike = exact = grouped_by(samples.hashes.tolist())
    rows, sketches = firsts(exact), reader.sketches_of(samples)
    for view in sketches[rows].swapaxes(0, 1):
        near, labels = np.arange(len(samples)), samples.labels[rows]
        near[rows] = rows[search(view, labels, reader.farthest(view, labels))]
        alike = merged(alike, near)
    copies = grouped_by(zip(alike.tolist(), samples.labels.tolist(), strict=True))
    return samples.replace(sketches=sketches, copies=copies, groups=merged(copies, groups)), alike


def list_copies(samples: Samples, exclusions: ExclusionLog, where: str) -> None:
    first = grouped_by(samples.copies.tolist())
    later = first != np.arange(len(samples))
    exclusions.add(samples.names[later], where, "copy", samples.names[first[later]])


def contradicted(samples: Samples, alike: Grouping) -> np.ndarray:
    """True for a sample that is there under two labels. A mirror image is another picture."""
    from scipy.ndimage import uniform_filter

    def same(a: int, b: int) -> bool:
        if samples.picture(a) is None:
            return samples.hashes[a] == samples.hashes[b]
        difference = np.subtract(*samples.images[[a, b]], dtype=np.float32).mean(-1)
        window = max(1, min(difference.shape) // 24)
        return abs(uniform_filter(difference, window)).max() <= _SAVING_ERROR

    found, labels = np.zeros(len(samples), bool), samples.labels
    for cluster in np.unique(alike[labels != labels[alike]]):
        rows = np.flatnonzero(alike == cluster)
        for row in rows.tolist():
            found[row] = any(same(row, other) for other in rows[labels[rows] != labels[row]])
    return np.isin(samples.copies, samples.copies[found])


class Fingerprints(NamedTuple):
    """Of all that has fitted or calibrated a model. They hold no names, and no pictures."""

    hashes: np.ndarray = np.empty(0, np.int64)
    # Of the distinct samples. A published set has none, so that its test split stays whole.
    sketches: np.ndarray = np.empty((0, 0, 0), np.float32)
    labels: np.ndarray = np.empty(0, np.int64)

    @classmethod
    def of(cls, samples: Samples) -> "Fingerprints":
        rows = firsts(samples.hashes)
        if samples.sketches is None:
            return cls(samples.hashes[rows])
        return cls(samples.hashes[rows], samples.sketches[rows], samples.labels[rows])

    def exact_only(self) -> "Fingerprints":
        """Without the sketches, so that no near-copy is recognised."""
        return Fingerprints(self.hashes)

    def joined(self, other: "Fingerprints") -> "Fingerprints":
        hashes = np.union1d(self.hashes, other.hashes)
        if not (sketched := [each for each in (self, other) if each.sketches.size]):
            return Fingerprints(hashes)
        _, sketches, labels = zip(*sketched, strict=True)
        return Fingerprints(hashes, np.concatenate(sketches), np.concatenate(labels))

    def holds(self, samples: Samples, reader: Reader) -> np.ndarray:
        """True for each that was seen. A near-copy under another label is another sample."""
        found, stored = np.isin(samples.hashes, self.hashes), len(self.labels)
        if not self.sketches.size or found.all():
            return found
        rest, places = samples.select(~found), np.flatnonzero(~found)
        labels = np.r_[self.labels, rest.labels]
        for view in np.concatenate([self.sketches, reader.sketches_of(rest)]).swapaxes(0, 1):
            farthest = reader.farthest(view[:stored], self.labels)
            grouping = near_copies(view, labels, farthest, stored)
            old, new = np.split(grouping, [stored])
            for row in np.flatnonzero(new < stored):
                theirs, own = self.labels[old == new[row]], rest.labels[row]
                found[places[row]] |= own == -1 or own in theirs or -1 in theirs
        return found
