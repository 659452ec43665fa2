"""The Laplace posterior of each Gaussian-process head: one pass over the training set.

With random features phi, P = ridge I + sum of phi phi^T, and the variance is ridge phi^T P^-1 phi.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from turing_jax.models.gp import GaussianProcess
from turing_jax.posthoc.density import inverse_root


class Precision:
    """P, summed in float64."""

    def __init__(self, features: int, ridge: float) -> None:
        self.ridge = ridge
        self.matrix = ridge * np.eye(features)

    def add(self, phi: Float[np.ndarray, "images features"]) -> None:
        wide = phi.astype(np.float64)
        self.matrix += wide.T @ wide

    def covariance_root(self) -> Float[np.ndarray, "features features"]:
        """Return R with ||phi R||^2 = ridge phi^T P^-1 phi."""
        root = inverse_root(self.matrix, f"the GP precision at gp.ridge={self.ridge}")
        return (np.sqrt(self.ridge) * root).astype(np.float32)


@contextlib.contextmanager
def fitting_posteriors(heads: Sequence[GaussianProcess]) -> Iterator[Callable[[Any], None]]:
    """Yield a function that takes each head's phi of a batch. At the end, each has its variance."""
    precisions = [Precision(head.phases.shape[0], head.ridge) for head in heads]

    def add(features: Sequence[np.ndarray]) -> None:
        for precision, phi in zip(precisions, features, strict=True):
            precision.add(phi)

    yield add
    for head, precision in zip(heads, precisions, strict=True):
        head.set_covariance_root(precision.covariance_root())
