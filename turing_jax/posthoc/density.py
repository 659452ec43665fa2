"""Class-conditional Gaussians with a shared covariance, and the statistics that they are of."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, UInt8

from turing_jax.errors import TuringError

_MOST_DIMS = 2048  # a covariance takes the square of this

_SMALLEST_SIDE = 4  # a smaller picture leaves its second differences too few values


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


def channel_statistics(x: Float[Array, "batch height width channels"], most: int) -> Array:
    """Each channel's spatial mean and log standard deviation."""
    x = x[..., :most].astype(jnp.float32)
    mean = x.mean((1, 2))
    if x.shape[1] * x.shape[2] == 1:
        return mean
    variance = jnp.square(x - mean[:, None, None]).mean((1, 2))
    return jnp.concatenate([mean, 0.5 * jnp.log(variance + 1e-4)], axis=-1)


def _opponent_colours(x: Array) -> Float[Array, "batch channels height width"]:
    if x.shape[-1] != 3:
        return x.transpose(0, 3, 1, 2)
    red, green, blue = x[..., 0], x[..., 1], x[..., 2]
    return jnp.stack([(red + green + blue) / 3, red - green, (red + green) / 2 - blue], axis=1)


def _across(x: Array) -> Array:
    return x[..., 1:] - x[..., :-1]


def _down(x: Array) -> Array:
    return x[..., 1:, :] - x[..., :-1, :]


def _halved(x: Array) -> Array:
    batch, channels, height, width = x.shape
    even = x[..., : height // 2 * 2, : width // 2 * 2]
    return even.reshape(batch, channels, height // 2, 2, width // 2, 2).mean((3, 5))


def pixel_statistics(pixels: UInt8[Array, "batch height width channels"], scales: int) -> Array:
    """For brightness and two colour differences: the level, the contrast, and the log power of
    six finite differences at full and at half size."""
    x = _opponent_colours(pixels.astype(jnp.float32))
    level = x.mean((2, 3))
    bands = [x - level[..., None, None]]
    for _ in range(scales):
        if min(x.shape[2:]) < _SMALLEST_SIDE:
            break
        dx, dy = _across(x), _down(x)
        dxx = _across(dx)
        bands += [dx, dy, _down(dx), dxx, _down(dy), _down(_down(dxx))]
        x = _halved(x)
    # One grey level squared is the rounding noise of 8 bits: below it, power means nothing.
    powers = [jnp.log(jnp.square(band).mean((2, 3)) + 1) for band in bands]
    return jnp.concatenate([level / 64, *powers], axis=-1)
