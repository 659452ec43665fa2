"""A bound on the operator norm of a convolution at its real input size.

Flax's `SpectralNorm` has no bound, and measures the flattened kernel.
"""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax

from turing_jax.models.convolution import Kernel, convolve
from turing_jax.models.state import stored_as


class SpectralBound(nnx.Module):
    """Returns W / max(1, sigma / bound), and leaves W itself alone.

    sigma = ||conv(v, W)||, where the unit image v tracks the top singular vector by one power
    iteration for each call in training mode.
    """

    array_keys = stored_as("vector")

    def __init__(
        self, input_shape: tuple[int, ...], stride: int, bound: float, rng: np.random.Generator
    ) -> None:
        vector = rng.standard_normal((1, *input_shape), np.float32)
        self.vector = nnx.BatchStat(vector / np.linalg.norm(vector))
        self.stride = stride
        self.bound = bound
        self.use_running_average = False

    def __call__(self, kernel: Kernel) -> Kernel:
        vector = jnp.asarray(self.vector.get_value())
        if not self.use_running_average:
            fixed = lax.stop_gradient(kernel)
            image, transpose = jax.vjp(lambda v: convolve(v, fixed, self.stride), vector)
            (vector,) = transpose(image)
            vector = vector / (jnp.linalg.norm(vector) + 1e-20)
            self.vector.set_value(vector)
        sigma = jnp.sqrt(jnp.square(convolve(vector, kernel, self.stride)).sum() + 1e-20)
        return kernel / jnp.maximum(1, sigma / self.bound)
