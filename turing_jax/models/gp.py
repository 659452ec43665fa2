"""Output heads: a random-feature Gaussian process with a Laplace posterior, and a linear one."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from turing_jax.models.layers import Linear
from turing_jax.models.state import Fitted, Fixed, stored_as

Logits = Float[Array, "batch classes"]


class HeadOutput(NamedTuple):
    training_logits: Logits
    logits: Logits  # for prediction: shrunk by the posterior variance, where there is one
    random_features: Float[Array, "batch features"] | None = None
    variance: Float[Array, " batch"] | None = None


def orthogonal_features(inputs: int, count: int, rng: np.random.Generator) -> np.ndarray:
    """Return (inputs, count) frequencies: each column standard normal, orthogonal in blocks."""
    q, r = np.linalg.qr(rng.standard_normal((-(-count // inputs), inputs, inputs)))
    # QR's sign convention would otherwise bias the directions.
    blocks = q * np.sign(np.diagonal(r, axis1=1, axis2=2))[:, None, :]
    lengths = np.sqrt(rng.chisquare(inputs, count))
    return (np.concatenate(list(blocks), axis=1)[:, :count] * lengths).astype(np.float32)


class GaussianProcess(nnx.Module):
    """g = phi B + bias, with phi = amplitude cos(z W / length_scale + b).

    z is a frozen random projection of the input, under a layer norm or only its gain and shift.
    At prediction the logits are g / sqrt(1 + mean_field v), with
    v = ridge phi^T P^-1 phi = ||phi covariance_root||^2.
    """

    array_keys = stored_as(
        "projection", "gain", "shift", "frequencies", "phases", "output", "covariance_root"
    )

    def __init__(
        self,
        inputs: int,
        classes: int,
        rng: np.random.Generator,
        *,
        projection: int,
        features: int,
        amplitude: float,
        length_scale: float,
        ridge: float,
        mean_field: float,
        layer_norm: bool = True,
    ) -> None:
        self.projection = Fixed(0.05 * rng.standard_normal((inputs, projection), np.float32))
        self.gain = nnx.Param(np.ones(projection, np.float32))
        self.shift = nnx.Param(np.zeros(projection, np.float32))
        self.frequencies = Fixed(orthogonal_features(projection, features, rng))
        self.phases = Fixed(rng.uniform(0, 2 * np.pi, features).astype(np.float32))
        self.output = Linear(features, classes, rng)
        self.covariance_root: Fitted | None = nnx.data(None)
        self.amplitude = amplitude
        self.length_scale = length_scale
        self.ridge = ridge
        self.mean_field = mean_field
        self.layer_norm = layer_norm

    def embed(self, x: Float[Array, "batch inputs"]) -> Float[Array, "batch projection"]:
        z = x @ self.projection.get_value()
        if self.layer_norm:
            z = z - z.mean(-1, keepdims=True)
            z = z * jax.lax.rsqrt((z * z).mean(-1, keepdims=True) + 1e-10)
        return z * self.gain.get_value()[None] + self.shift.get_value()[None]

    def random_features(self, z: Float[Array, "batch projection"]) -> Array:
        angles = z @ self.frequencies.get_value() / self.length_scale
        return self.amplitude * jnp.cos(angles + self.phases.get_value()[None])

    def set_covariance_root(self, root: np.ndarray) -> None:
        self.covariance_root = Fitted(root)

    def variance(self, phi: Float[Array, "batch features"]) -> Float[Array, " batch"]:
        """The posterior variance; zero until the covariance is fitted."""
        if self.covariance_root is None:
            return jnp.zeros(phi.shape[0])
        return jnp.square(phi @ self.covariance_root.get_value()).sum(-1)

    def __call__(self, x: Float[Array, "batch inputs"]) -> HeadOutput:
        # Accelerators would otherwise round these float32 products to a 10-bit or 7-bit mantissa.
        with jax.default_matmul_precision("highest"):
            phi = self.random_features(self.embed(x))
            logits, variance = self.output(phi), self.variance(phi)
        shrink = jax.lax.rsqrt(1 + self.mean_field * variance)
        return HeadOutput(logits, logits * shrink[:, None], phi, variance)


class LinearHead(nnx.Module):
    array_keys = stored_as("output")

    def __init__(self, inputs: int, classes: int, rng: np.random.Generator) -> None:
        self.output = Linear(inputs, classes, rng)

    def __call__(self, x: Float[Array, "batch inputs"]) -> HeadOutput:
        with jax.default_matmul_precision("highest"):
            logits = self.output(x)
        return HeadOutput(logits, logits)
