"""Linear layers, batch norm, the spectral bound, and the pair that ResNets are made of."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jaxtyping import Array, Float

from turing_jax.models.convolution import Kernel, Maps, convolve
from turing_jax.models.state import set_mode, stored_as
from turing_jax.runtime.devices import on_cpu


class SpectralBound(nnx.Module):
    """Returns W / max(1, sigma / bound), and leaves W itself alone.

    sigma = ||conv(v, W)||, where the unit image v tracks the top singular vector by one power
    iteration for each call in training mode. Flax's `SpectralNorm` has no bound, and measures the
    flattened kernel.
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


def along_channels(vector: Any, x: Array) -> Array:
    """Shape a per-channel vector to broadcast against `x`, in its precision."""
    return jnp.reshape(vector, (1,) * (x.ndim - 1) + (-1,)).astype(x.dtype)


@jax.custom_jvp
def relu(x: Array) -> Array:
    """A ReLU whose result is stored once, and is all that its gradient reads.

    On a CPU, XLA would compute it anew for each use, from every earlier block of the stage.
    """
    y = jnp.maximum(x, 0)
    return lax.optimization_barrier(y) if on_cpu() else y


@relu.defjvp
def _relu_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    y = relu(*primals)
    return y, jnp.where(y > 0, tangents[0], 0)


def uniform_weights(shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    """Uniform within 1 / sqrt(fan in): PyTorch's default, which the paper's recipes assume."""
    return (2 * rng.random(shape, np.float32) - 1) / np.float32(np.sqrt(np.prod(shape[:-1])))


class Linear(nnx.Module):
    array_keys = stored_as("kernel", "bias")

    def __init__(self, inputs: int, outputs: int, rng: np.random.Generator | None) -> None:
        """Without `rng` nothing is drawn, for weights that are about to be loaded."""
        shape = inputs, outputs
        self.kernel = nnx.Param(uniform_weights(shape, rng) if rng else np.zeros(shape, np.float32))
        self.bias = nnx.Param(np.zeros(outputs, np.float32))

    def __call__(self, x: Float[Array, "batch inputs"]) -> Float[Array, "batch outputs"]:
        return x @ self.kernel.get_value() + along_channels(self.bias.get_value(), x)


class BatchNorm(nnx.Module):
    """Batch norm as one multiply and add, with float32 statistics over the global batch.

    With a `bound`, the gains shrink together so that no |gain| / sqrt(running variance + eps)
    exceeds it.
    """

    array_keys = stored_as("gain", "bias", "mean", "variance")
    momentum = 0.9
    epsilon = 1e-5

    def __init__(self, channels: int, bound: float | None = None) -> None:
        self.gain = nnx.Param(np.ones(channels, np.float32))
        self.bias = nnx.Param(np.zeros(channels, np.float32))
        self.mean = nnx.BatchStat(np.zeros(channels, np.float32))
        self.variance = nnx.BatchStat(np.ones(channels, np.float32))
        self.bound = bound
        # The names that nnx.BatchNorm uses, so that one switch sets both kinds.
        self.use_running_average = False
        self.axis_name: str | None = None

    def __call__(self, x: Array) -> Array:
        if self.use_running_average:
            scale, shift = self.affine(self.mean.get_value(), self.variance.get_value())
        else:
            scale, shift = self.affine(*self._track(x.astype(jnp.float32)))
        wide = x.astype(jnp.float32)
        return (wide * along_channels(scale, wide) + along_channels(shift, wide)).astype(x.dtype)

    def _track(self, x: Array) -> tuple[Array, Array]:
        axes = tuple(range(x.ndim - 1))
        moments = jnp.stack([x.mean(axes), (x * x).mean(axes)])
        if self.axis_name:
            moments = lax.pmean(moments, self.axis_name)
        mean, variance = moments[0], jnp.maximum(moments[1] - moments[0] ** 2, 0)
        for running, new in ((self.mean, mean), (self.variance, variance)):
            average = self.momentum * running.get_value() + (1 - self.momentum) * new
            running.set_value(lax.stop_gradient(average))
        return mean, variance

    def affine(self, mean: Any, variance: Any) -> tuple[Any, Any]:
        """Return the scale and shift that normalise with these statistics."""
        gain: Any = self.gain.get_value()
        if self.bound is not None:
            lipschitz = jnp.max(abs(gain) * (self.variance.get_value() + self.epsilon) ** -0.5)
            gain = gain / jnp.maximum(1, lipschitz / self.bound)
        scale = gain * (variance + self.epsilon) ** -0.5
        return scale, self.bias.get_value() - mean * scale


class ConvNorm(nnx.Module):
    """A convolution and its batch norm, both under a spectral `bound` if one is given."""

    array_keys = stored_as("kernel", "bias", "norm", "spectral")

    def __init__(
        self,
        input_shape: tuple[int, ...],
        channels: int,
        size: int,
        stride: int,
        bound: float | None,
        rng: np.random.Generator,
    ) -> None:
        height, width, inputs = input_shape
        self.output_shape = (-(-height // stride), -(-width // stride), channels)
        self.stride = stride
        self.kernel = nnx.Param(uniform_weights((size, size, inputs, channels), rng))
        self.norm: BatchNorm | None = nnx.data(BatchNorm(channels, bound))
        self.spectral: SpectralBound | None = nnx.data(
            SpectralBound(input_shape, stride, bound, rng) if bound else None
        )

    def bounded_kernel(self) -> Array:
        kernel: Any = self.kernel.get_value()
        return self.spectral(kernel) if self.spectral else kernel

    def __call__(self, x: Maps) -> Maps:
        x = convolve(x, jnp.asarray(self.bounded_kernel(), x.dtype), self.stride)
        return self.norm(x) if self.norm else x + along_channels(self.bias.get_value(), x)

    def fold(self) -> None:
        """Merge the bound and the running statistics into the kernel, for prediction."""
        if self.norm is None:
            return
        scale, shift = self.norm.affine(self.norm.mean.get_value(), self.norm.variance.get_value())
        self.kernel = nnx.Param(np.asarray(self.bounded_kernel()) * np.asarray(scale))
        self.bias = nnx.Param(np.asarray(shift))
        self.norm = self.spectral = None


def fold(module: nnx.Module) -> None:
    """Make a module ready to predict, and no longer to train."""
    set_mode(module, training=False)
    for layer in [node for _, node in nnx.iter_graph(module) if isinstance(node, ConvNorm)]:
        layer.fold()


def normalise(images: Array, mean: tuple[float, ...], std: tuple[float, ...]) -> Array:
    """uint8 pixels to the network's input."""
    centre, spread = (jnp.array(values).reshape(1, 1, 1, -1) * 255 for values in (mean, std))
    return (images.astype(jnp.float32) - centre) / spread
