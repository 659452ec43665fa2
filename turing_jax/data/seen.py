"""The fingerprints of all that has fitted or calibrated a model: no names, and no pictures."""

from typing import NamedTuple

import numpy as np

from turing_jax.data.copies import near_copies
from turing_jax.data.readers import Reader
from turing_jax.data.samples import Samples
from turing_jax.grouping import firsts


class Seen(NamedTuple):
    hashes: np.ndarray = np.empty(0, np.int64)
    # Of the distinct samples. A published set has none, so that its test split stays whole.
    sketches: np.ndarray = np.empty((0, 0, 0), np.float32)
    labels: np.ndarray = np.empty(0, np.int64)

    @classmethod
    def of(cls, samples: Samples) -> "Seen":
        rows = firsts(samples.hashes)
        if samples.sketches is None:
            return cls(samples.hashes[rows])
        return cls(samples.hashes[rows], samples.sketches[rows], samples.labels[rows])

    def exact_only(self) -> "Seen":
        """Without the sketches, so that no near-copy is recognised."""
        return Seen(self.hashes)

    def joined(self, other: "Seen") -> "Seen":
        hashes = np.union1d(self.hashes, other.hashes)
        if not (sketched := [each for each in (self, other) if each.sketches.size]):
            return Seen(hashes)
        _, sketches, labels = zip(*sketched, strict=True)
        return Seen(hashes, np.concatenate(sketches), np.concatenate(labels))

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
