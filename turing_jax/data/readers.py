"""From whatever users hand to a model to its `Samples`, and the reader of pictures."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from itertools import islice
from typing import Any

import numpy as np

from turing_jax.data import sketches
from turing_jax.data.decoding import decoded, try_decoding
from turing_jax.data.folders import unlabelled_pictures
from turing_jax.data.images import Images, as_labels
from turing_jax.data.inputs import Input, as_inputs, is_path, items_of
from turing_jax.data.onnx_resizing import fit_pixels
from turing_jax.data.pictures import Preprocessing
from turing_jax.data.samples import Samples
from turing_jax.data.sources import is_folder, is_listed, open_listing, open_source
from turing_jax.errors import TuringError
from turing_jax.runtime.process import note
from turing_jax.runtime.storage import local_path


class Reader:
    shape: tuple[int, ...]  # of one sample, as the model takes it
    input_name: str
    dtype: type

    def stream(self, given: Any, size: int) -> Iterator[Samples]:
        """Yield `size` at a time, and at least once. What cannot be read has an error."""
        raise NotImplementedError

    def _whole(self, given: Any, role: str, classes: set[str]) -> Samples | None:
        raise NotImplementedError

    def read(
        self,
        given: Any,
        labels: Any = None,
        groups: Any = None,
        role: str = "test",
        classes: Any = (),
    ) -> Samples:
        """Read all, or name what cannot be. Of a set that is split, `role` or else the test split.

        The roles "val" and "strays" need no labels. `classes` are never taken for splits.
        """
        samples = self._whole(given, role if labels is None else "", set(classes))
        if not samples:
            raise TuringError("there are no images" + f" in {given}" * is_path(given))
        for name, column in {"labels": labels, "groups": groups}.items():
            if column is not None:
                samples = samples.but(**{name: as_labels(column, len(samples), name)})
        return samples

    def sketches(self, samples: Samples) -> np.ndarray:
        """(samples, views, dims): near-copies are near in at least one view."""
        raise NotImplementedError

    def farthest(self, view: np.ndarray, labels: np.ndarray) -> float:
        """How far apart, in one view, near-copies can be."""
        raise NotImplementedError

    def onnx_input(self, any_size: bool) -> tuple[type, tuple[Any, ...]]:
        """The type and the shape of one sample, as an exported graph takes it."""
        return self.dtype, self.shape

    def onnx_fitted(self, graph: Any) -> str:
        """Add what brings an input of any size to the model's, and return that value."""
        return self.input_name

    def facts(self) -> dict[str, Any]:
        """What a program that feeds the exported model must know."""
        return {}

    def record(self) -> dict[str, Any]:
        return {"kind": self.input_name, **asdict(self)}  # type: ignore[call-overload]


@dataclass(frozen=True)
class Pictures(Preprocessing, Reader):
    input_name, dtype = "pixels", np.uint8

    def _inputs(self, given: Any) -> Iterator[Input]:
        return as_inputs(given, self.shape, deep=self.levels is not None)

    def _decoded(self, chunk: list[Input]) -> Samples:
        results = iter(try_decoding([each.item for each in chunk if not each.error], self))
        pixels, sizes = np.zeros((len(chunk), *self.shape), np.uint8), np.ones((len(chunk), 2), int)
        errors = [""] * len(chunk)
        for row, each in enumerate(chunk):
            if isinstance(result := each.error or next(results), tuple):
                pixels[row], sizes[row] = result
            else:
                errors[row] = str(result)
        names = np.array([each.path for each in chunk], str)
        return Samples(Images(pixels), names=names, sizes=sizes, errors=np.array(errors, str))

    def stream(self, given: Any, size: int) -> Iterator[Samples]:
        remaining = self._inputs(given)
        yield self._decoded(list(islice(remaining, size)))
        while chunk := list(islice(remaining, size)):
            yield self._decoded(chunk)

    def _whole(self, given: Any, role: str, classes: set[str]) -> Samples | None:
        if is_path(given) and role and is_listed(str(given)):
            return self._listed(str(given), role, classes)
        if is_path(given) and role:
            return self._named(str(given), role)
        if not (inputs := list(self._inputs(given))):
            return None
        (pixels, sizes), names = decoded(items_of(inputs), self), [each.path for each in inputs]
        return Samples(Images(pixels), names=np.array(names) if all(names) else None, sizes=sizes)

    def _named(self, name: str, role: str) -> Samples | None:
        source = open_source(name, self)
        if not (found := role == "val" and source.read(role) or source.read("test")):
            return None
        named = role != "strays" and found.labels is not None and source.class_names()
        labels = np.array(named)[found.labels] if named else found.labels
        return found.but(images=Images(found.images.pixels, self), labels=labels)

    def _listed(self, name: str, role: str, classes: set[str]) -> Samples | None:
        if role == "strays" and is_folder(name):
            return unlabelled_pictures(local_path(name)).read("test", self)
        try:
            listing = open_listing(name, classes=classes)
        except TuringError:
            if role != "val" or not is_folder(name):
                raise
            listing = unlabelled_pictures(local_path(name))
        note(listing.describe())
        role = next(each for each in (role, "test", "val", "train") if each in listing.splits)
        if len(listing.splits) > 1:
            note(f"Only its {role} split is used")
        return listing.read(role, self)

    def sketches(self, samples: Samples) -> np.ndarray:
        views = 2 if min(self.shape[:2]) >= 16 else 0  # smaller ones are too often alike
        found = np.empty((len(samples), views, sketches.SIZE), np.float16)
        for row in range(len(samples) if views else 0):
            size = samples.images.pixels.shape[1:3] if samples.sizes is None else samples.sizes[row]
            left, top, right, bottom = self.box(*size)
            found[row] = sketches.sketch(samples.images[row][top:bottom, left:right])
        return found

    def farthest(self, view: np.ndarray, labels: np.ndarray) -> float:
        return sketches.FARTHEST

    def onnx_input(self, any_size: bool) -> tuple[type, tuple[Any, ...]]:
        own = np.uint16 if self.levels else np.uint8, ("height", "width", "channels")
        return own if any_size else super().onnx_input(any_size)

    def onnx_fitted(self, graph: Any) -> str:
        return fit_pixels(graph, self.input_name, self)

    def facts(self) -> dict[str, Any]:
        kept = "keep the proportions, centre it on grey 128"
        rule = kept if self.rules.proportions else "stretch the whole picture"
        return {"resize": f"{rule}, {self.resize} with antialiasing", "levels": self.levels}
