"""Class-conditional Gaussians with a shared covariance, fitted in one streaming pass."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from turing_jax.errors import TuringError

_MOST_DIMS = 2048  # a covariance takes the square of this


def _folded(x: Any, dims: int) -> Any:
    """Wider rows are cut into pieces of `dims`, which are added up."""
    if x.shape[1] <= dims:
        return x
    padded = x.__array_namespace__().pad(x, [(0, 0), (0, -x.shape[1] % dims)])
    return padded.reshape(len(x), -1, dims).sum(1)


def inverse_root(matrix: Float[np.ndarray, "n n"], name: str) -> Float[np.ndarray, "n n"]:
    """Return R with R R^T = matrix^-1, so that x^T matrix^-1 x = ||x R||^2."""
    if not np.isfinite(matrix).all():
        raise TuringError(f"{name} is not finite, so the network's outputs are not")
    try:
        return np.linalg.inv(np.linalg.cholesky(matrix)).T
    except np.linalg.LinAlgError as error:
        raise TuringError(f"{name} is not positive definite") from error


class Gaussians(NamedTuple):
    origin: Float[np.ndarray, " dims"]
    whitener: Float[np.ndarray, "dims dims"]
    centres: Float[np.ndarray, "classes dims"]  # whitened

    @classmethod
    def of(cls, arrays: Mapping[str, Any]) -> "Gaussians":
        return cls(arrays["origin"], arrays["whitener"], arrays["centres"])

    def arrays(self) -> dict[str, Any]:
        """Under the keys that a model stores them by."""
        return {"origin": self.origin, "whitener": self.whitener, "centres": self.centres}


class Moments:
    """Running sums whose size does not depend on the number of images."""

    def __init__(self, classes: int, dims: int = 0) -> None:
        """Without `dims`, the first batch sets them."""
        self.counts = np.zeros(classes)
        self.sums = np.zeros((classes, dims))
        self.products = np.zeros((dims, dims))

    def add(self, x: Float[np.ndarray, "images dims"], labels: Int[np.ndarray, " images"]) -> None:
        wide = _folded(x.astype(np.float64), _MOST_DIMS)
        dims = wide.shape[1]
        if not self.sums.size:
            self.sums, self.products = np.zeros((len(self.counts), dims)), np.zeros((dims, dims))
        np.add.at(self.counts, labels, 1)
        np.add.at(self.sums, labels, wide)
        self.products += wide.T @ wide

    def pooled(self) -> "Moments":
        """The same images as one class."""
        whole = Moments(1)
        whole.counts, whole.sums = self.counts.sum()[None], self.sums.sum(0)[None]
        whole.products = self.products
        return whole

    def fit(self, shrink: bool = True) -> Gaussians:
        """Shrink the correlations towards none by dims / (dims + images).

        That leaves a large set nearly alone, and keeps the matrix well conditioned when there are
        more dimensions than images. Without `shrink` that is done only below four images a
        dimension, and a larger set gets its plain covariance.
        """
        seen, total, dims = self.counts > 0, self.counts.sum(), len(self.products)
        means = self.sums[seen] / self.counts[seen, None]
        covariance = (self.products - means.T @ self.sums[seen]) / total
        variances = np.maximum(np.diag(covariance), 0)
        # A dead channel has no variance, and would make any flicker infinitely far.
        floor = 1e-3 * variances.mean() + 1e-8
        shrinkage = dims / (dims + total)
        if not shrink and total >= 4 * dims:
            floor, shrinkage = 1e-6 * variances.mean() + 1e-12, 0
        covariance = (1 - shrinkage) * covariance + np.diag(shrinkage * variances + floor)
        whitener = inverse_root(covariance, "the covariance of the network's features")
        origin = self.sums.sum(0) / total
        parts = origin, whitener, (means - origin) @ whitener
        return Gaussians(*(part.astype(np.float32) for part in parts))


def least_distance(gaussians: Gaussians, x: Float[Array, "batch dims"]) -> Float[Array, " batch"]:
    """The squared Mahalanobis distance to the nearest class."""
    origin, whitener, centres = map(jnp.asarray, gaussians)
    white = (_folded(x, len(origin)) - origin[None]) @ whitener
    nearest = (jnp.square(centres).sum(-1)[None] - 2 * white @ centres.T).min(-1)
    return jnp.maximum(jnp.square(white).sum(-1) + nearest, 0)
