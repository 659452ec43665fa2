"""From whatever users hand to a model to its `Samples`, and the reader of pictures."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from turing_jax.data import sketches
from turing_jax.data.datasets import is_folder, is_listed, open_listing, open_source
from turing_jax.data.decoding import try_decoding
from turing_jax.data.discovery.folders import UnclearLayout, unlabelled_pictures
from turing_jax.data.discovery.manifest import Entry, Hints, Listing, as_inputs, is_path, readable
from turing_jax.data.image_sets import Images, for_each_frame
from turing_jax.data.images.preprocess import Preprocessing
from turing_jax.data.samples import Samples
from turing_jax.errors import TuringError
from turing_jax.runtime.process import note
from turing_jax.runtime.storage import local_path

_SMALLEST_SKETCHED = 16  # pixels a side; smaller pictures are too often alike


class Reader:
    shape: tuple[int, ...]  # of one sample, as the model takes it
    input_name: str
    dtype: type

    def stream(self, given: Any, size: int) -> Iterator[Samples]:
        """Yield `size` at a time, and at least once. What cannot be read has an error."""
        raise NotImplementedError

    def _whole(self, given: Any, role: str, hints: Hints) -> Samples | None:
        raise NotImplementedError

    def read(
        self,
        given: Any,
        labels: Any = None,
        groups: Any = None,
        role: str = "test",
        hints: Hints | None = None,
    ) -> Samples:
        """Read all, or name what cannot be. Of a set that is split, `role` or else the test split.

        The roles "val" and "strays" need no labels.
        """
        samples = self._whole(given, role if labels is None else "", hints or Hints())
        if not samples:
            raise TuringError("there are no images" + f" in {given}" * is_path(given))
        for name, column in {"labels": labels, "groups": groups}.items():
            if column is not None:
                column = for_each_frame(column, samples.names, len(samples), name)
                samples = samples.but(**{name: column})
        return samples

    def sketches(self, samples: Samples) -> np.ndarray:
        """(samples, views, dims): near-copies are near in at least one view."""
        raise NotImplementedError

    def sketches_of(self, samples: Samples) -> np.ndarray:
        return self.sketches(samples) if samples.sketches is None else samples.sketches

    def farthest(self, view: np.ndarray, labels: np.ndarray) -> float:
        """How far apart, in one view, near-copies can be."""
        raise NotImplementedError


@dataclass(frozen=True)
class Pictures(Preprocessing, Reader):
    input_name, dtype = "pixels", np.uint8

    def inputs(self, given: Any) -> Iterator[Entry]:
        return as_inputs(given, self.shape, deep=self.levels is not None)

    def _decoded(self, chunk: list[Entry]) -> Samples:
        results = iter(try_decoding([each.item for each in chunk if not each.error], self))
        pixels, sizes = np.zeros((len(chunk), *self.shape), np.uint8), np.ones((len(chunk), 2), int)
        errors = [""] * len(chunk)
        for row, each in enumerate(chunk):
            if isinstance(result := each.error or next(results), tuple):
                pixels[row], sizes[row] = result
            else:
                errors[row] = str(result)
        names = np.array([each.name for each in chunk], str)
        return Samples(Images(pixels), names=names, sizes=sizes, errors=np.array(errors, str))

    def stream(self, given: Any, size: int) -> Iterator[Samples]:
        remaining = self.inputs(given)
        yield self._decoded(list(islice(remaining, size)))
        while chunk := list(islice(remaining, size)):
            yield self._decoded(chunk)

    def _whole(self, given: Any, role: str, hints: Hints) -> Samples | None:
        if is_path(given) and role and is_listed(str(given)):
            return self._listed(str(given), role, hints)
        if is_path(given) and role:
            return self._named(str(given), role)
        samples = Listing({"test": readable(self.inputs(given))}).read("test", self)
        return samples and samples.but(groups=None)

    def _named(self, name: str, role: str) -> Samples | None:
        source = open_source(name, self)
        if not (found := role == "val" and source.read(role) or source.read("test")):
            return None
        named = role != "strays" and found.labels is not None and source.class_names()
        labels = np.array(named)[found.labels] if named else found.labels
        resized = found.sizes is not None
        return found.but(
            images=Images(found.images.pixels, None if resized else self), labels=labels
        )

    def _listed(self, name: str, role: str, hints: Hints) -> Samples | None:
        if role == "strays" and is_folder(name):
            return unlabelled_pictures(local_path(name)).read("test", self)
        try:
            listing = open_listing(name, hints)
        except UnclearLayout:
            if role != "val":
                raise
            listing = unlabelled_pictures(local_path(name))
        note(listing.describe())
        role = next(each for each in (role, "test", "val", "train") if each in listing.splits)
        if len(listing.splits) > 1:
            note(f"Only its {role} split is used")
        return listing.read(role, self)

    def sketches(self, samples: Samples) -> np.ndarray:
        views = 2 if min(self.shape[:2]) >= _SMALLEST_SKETCHED else 0
        found = np.empty((len(samples), views, sketches.SIZE), np.float16)
        for row in range(len(samples) if views else 0):
            left, top, right, bottom = self.box(*samples.own_size(row))
            found[row] = sketches.sketch(samples.images[row][top:bottom, left:right])
        return found

    def farthest(self, view: np.ndarray, labels: np.ndarray) -> float:
        return sketches.FARTHEST
