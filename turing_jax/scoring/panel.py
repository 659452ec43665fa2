"""The detectors that one model has, with their states. They share every pass."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from flax import nnx
from jaxtyping import Array

from turing_jax.calibration.verdict import SCORE
from turing_jax.grouping import limit
from turing_jax.models.state import Arrays
from turing_jax.posthoc.detectors import DETECTORS
from turing_jax.posthoc.detectors.base import Detector, Setup
from turing_jax.posthoc.neighbours import nearest

NEAREST = 3
AddBatch = Callable[[slice, Mapping[str, Any]], None]


class Panel(nnx.Module):
    def __init__(self, setup: Setup, names: Iterable[str]) -> None:
        self.classes, self.neighbours = setup
        self.names = tuple(names)
        for name in self.names:
            setattr(self, name, Arrays())

    def _new(self, name: str) -> Detector:
        return DETECTORS[name](Setup(self.classes, self.neighbours))

    @property
    def needs(self) -> set[str]:
        return {need for name in self.names for need in DETECTORS[name].needs}

    @property
    def remembers(self) -> bool:
        """Whether it keeps training embeddings, and so gives the output `nearest`."""
        return "knn" in self.names

    def learns_from(self, need: str) -> bool:
        kinds = [DETECTORS[name] for name in self.names]
        return any(need in kind.needs and kind.add is not Detector.add for kind in kinds)

    @contextlib.contextmanager
    def fitting(self, labels: np.ndarray, bank_size: int) -> Iterator[AddBatch]:
        """Yield a function that takes the training set's batches. At the end, all are fitted."""
        detectors = {name: self._new(name) for name in self.names}
        sampled = np.zeros(len(labels), bool)
        sampled[limit(len(labels), bank_size)] = True

        def add(rows: slice, batch: Mapping[str, Any]) -> None:
            for detector in detectors.values():
                given = {need: batch[need] for need in detector.needs if need != "head"}
                detector.add(given | {"labels": labels[rows], "sampled": sampled[rows]})

        yield add
        for name, detector in detectors.items():
            setattr(self, name, Arrays(**detector.fitted()))

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Array]:
        """Those with nothing fitted yet are left out."""
        found = {}
        for name in self.names:
            detector, state = self._new(name), getattr(self, name).all()
            if state or type(detector).fitted is Detector.fitted:
                given = {need: batch[need] for need in detector.needs}
                found[SCORE + name] = detector.score(state, given)
            if name == "knn" and state:
                # One more, since a training image's own row comes first.
                found["nearest"] = nearest(state["bank"], batch["features"], NEAREST + 1)
        return found
