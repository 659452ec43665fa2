"""What every detector is. It knows nothing of images, networks or files."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Float

State = Mapping[str, Any]  # arrays by name
Batch = Mapping[str, Any]
Scores = Float[Array, " batch"]


class Setup(NamedTuple):
    classes: int
    neighbours: int


class Detector:
    """`add` sees the training set in batches, `fitted` sums it up, and `score` uses the result.

    A batch holds what `needs` names, of:

    - `features` (batch, dims), the pooled last stage, and `logits` (batch, classes)
    - `exit_logits` (batch, heads, classes) and `exit_variances` (batch, heads), from shallow to
      deep, as `Model.outputs` describes them
    - `exit_features`, of `method=turing` only: for each exit, the mean of its stage, (batch, dims)
    - `stages`: the backbone's maps from shallow to deep, each (batch, height, width, channels)
    - `last_layer`: `inputs` (batch, n), `weights` (n, classes) and `bias` of the last linear layer
    - `head`, in `score` only: a function from features to logits

    In `add` its arrays are NumPy's, and it also has `labels`, and `sampled`, which is true for
    `posthoc.bank_size` images of the whole set.
    """

    needs: tuple[str, ...] = ()

    def __init__(self, setup: Setup) -> None:
        self.setup = setup

    def add(self, batch: Batch) -> None:
        """Take in one training batch."""

    def fitted(self) -> State:
        return {}

    def score(self, state: State, batch: Batch) -> Scores:
        """A pure JAX function of its arguments. Higher is more uncertain."""
        raise NotImplementedError


class Sampling(Detector):
    """A detector that is fitted from a sample of bounded size. `keep` says what of each image."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._kept: list[np.ndarray] = []

    def keep(self, batch: Batch) -> np.ndarray:
        return batch["features"]

    def add(self, batch: Batch) -> None:
        self._kept.append(self.keep(batch)[batch["sampled"]])

    def sample(self) -> np.ndarray:
        return np.concatenate(self._kept)


class ClassMeans:
    def __init__(self, classes: int) -> None:
        self.counts = np.zeros(classes)
        self.sums = np.zeros((classes, 0))

    def add(self, x: Float[np.ndarray, "images dims"], labels: np.ndarray) -> None:
        if not self.sums.size:
            self.sums = np.zeros((len(self.counts), x.shape[1]), np.float32)
        np.add.at(self.counts, labels, 1)
        np.add.at(self.sums, labels, x)

    def means(self) -> Float[np.ndarray, "classes dims"]:
        """Zero for a class that never came."""
        return self.sums / np.maximum(self.counts, 1).astype(np.float32)[:, None]
