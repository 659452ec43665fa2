"""Convolution, with gradients that are fast on a CPU.

For many shapes, XLA's own gradients run at a fraction of a CPU's matrix-product rate. A convolution
and its two gradients are each bilinear, and the gradients of any one are the other two. So three
`custom_vjp`s keep derivatives of every order on the fast path.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from turing_jax.runtime.devices import on_cpu

Maps = Float[Array, "batch height width channels"]
Kernel = Float[Array, "size size inputs outputs"]

_LAYOUT = ("NHWC", "HWIO", "NHWC")
# Patches are made for about this many pixels at a time, to stay in cache.
_CHUNK_PIXELS = 1024
# From JAX 0.12, XLA is as fast at narrow layers and at strides. It stays slow at the rest.
_OLD_XLA = jax.__version_info__ < (0, 12)


def plain_convolve(x: Maps, kernel: Kernel, stride: int) -> Maps:
    """XLA's convolution, padded by half the kernel on every side."""
    padding = [(kernel.shape[0] // 2,) * 2] * 2
    return lax.conv_general_dilated(x, kernel, (stride, stride), padding, dimension_numbers=_LAYOUT)


def convolve(x: Maps, kernel: Kernel, stride: int) -> Maps:
    """The same function as `plain_convolve`, by whichever path is faster here."""
    if not on_cpu():
        return plain_convolve(x, kernel, stride)
    if kernel.shape[0] == 1:
        x, stride = _subsample(x, stride), 1
    return _forward(x, kernel, stride)


def _pointwise(x: Maps, matrix: Array) -> Maps:
    return (x.reshape(-1, x.shape[-1]) @ matrix).reshape(*x.shape[:3], matrix.shape[-1])


def _direct(x: Maps, kernel: Kernel, stride: int) -> Maps:
    return _pointwise(x, kernel[0, 0]) if len(kernel) == 1 else plain_convolve(x, kernel, stride)


def _subsample(x: Maps, stride: int) -> Maps:
    batch, height, width, channels = x.shape
    if stride == 1 or height % stride or width % stride:
        return x[:, ::stride, ::stride]
    # The gradient of this slice is a plain pad; that of a strided slice is a slow interior pad.
    tiles = x.reshape(batch, height // stride, stride, width // stride, stride, channels)
    return tiles[:, :, 0, :, 0]


def _chunk_size(maps: Maps, pixels: int) -> int:
    """The most images that divide the batch and have at most this many pixels."""
    batch, height, width, _ = maps.shape
    return max(n for n in range(1, max(1, pixels // (height * width)) + 1) if batch % n == 0)


def _chunk(maps: Maps, index: Array, size: int) -> Maps:
    # Sliced, not reshaped: XLA would compute a map anew for each shape that it is used in.
    return lax.dynamic_slice_in_dim(maps, index * size, size)


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def _forward(x: Maps, kernel: Kernel, stride: int) -> Maps:
    return _direct(x, kernel, stride)


@partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def _input_gradient(dy: Maps, kernel: Kernel, stride: int, shape: tuple[int, ...]) -> Maps:
    if len(kernel) == 1:
        return _pointwise(dy, kernel[0, 0].T)
    swapped = kernel.swapaxes(2, 3)
    if stride == 1:
        # Without the barrier XLA folds the reversal into the convolution and takes a slow path.
        return _direct(dy, lax.optimization_barrier(swapped[::-1, ::-1]), 1)
    if not _OLD_XLA or (stride, kernel.shape[0], shape[1] % 2, shape[2] % 2) != (2, 3, 0, 0):
        like = jax.ShapeDtypeStruct(shape, dy.dtype)
        return jax.linear_transpose(lambda x: plain_convolve(x, kernel, stride), like)(dy)[0]
    # Even pixels met the middle tap and odd pixels the outer two: four small dense convolutions.
    taps = (slice(1, 2), slice(2, None, -2))

    def phase(row: int, column: int) -> Maps:
        part = lax.optimization_barrier(swapped[taps[row], taps[column]])
        padding = [(0, row), (0, column)]
        return lax.conv_general_dilated(dy, part, (1, 1), padding, dimension_numbers=_LAYOUT)

    # Joined along the last axis they are copied in runs; along any other, one number at a time.
    rows = [jnp.concatenate([phase(row, 0), phase(row, 1)], axis=-1) for row in (0, 1)]
    return jnp.concatenate([row.reshape(*dy.shape[:2], -1) for row in rows], -1).reshape(shape)


@partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def _weight_gradient(x: Maps, dy: Maps, stride: int, size: int) -> Kernel:
    if size == 1:
        return _sum_over_pixels([x], [dy])[None, None]
    if not _OLD_XLA and x.shape[-1] <= 64:
        like = jax.ShapeDtypeStruct((size, size, x.shape[-1], dy.shape[-1]), x.dtype)
        return jax.linear_transpose(lambda kernel: plain_convolve(x, kernel, stride), like)(dy)[0]
    # Adding to a wide layer's total is itself a large job, so it is done less often.
    chunk = _chunk_size(dy, _CHUNK_PIXELS * (4 if x.shape[-1] > 64 else 1))

    def add(index: Array, total: Kernel) -> Kernel:
        part, dpart = _chunk(x, index, chunk), _chunk(dy, index, chunk)
        if stride == 1 and x.shape[-1] > 4:
            return total + _crossed_product(part, dpart, size)
        return total + _patch_product(part, dpart, stride, size)

    zeros = jnp.zeros((size, size, x.shape[-1], dy.shape[-1]), x.dtype)
    return lax.fori_loop(0, len(x) // chunk, add, zeros)


def _sum_over_pixels(left: list[Maps], right: list[Maps]) -> Array:
    a, b = (jnp.concatenate(maps, axis=-1) for maps in (left, right))
    a, b = a.reshape(-1, a.shape[-1]), b.reshape(-1, b.shape[-1])
    over_pixels = (((0,), (0,)), ((), ()))
    if a.shape[1] <= b.shape[1]:
        return lax.dot_general(a, b, over_pixels)
    # The left factor is transposed slowly, so it is the narrower. The barrier keeps it there.
    return lax.optimization_barrier(lax.dot_general(b, a, over_pixels)).T


def _patch_product(x: Maps, dy: Maps, stride: int, size: int) -> Kernel:
    """Every tap's view of `x`, times `dy`."""
    _, height, width, channels = x.shape
    x = jnp.pad(x, [(0, 0), *[(size // 2,) * 2] * 2, (0, 0)])
    taps = range(size)
    patches = [x[:, i : i + height : stride, j : j + width : stride] for i in taps for j in taps]
    return _sum_over_pixels(patches, [dy]).reshape(size, size, channels, -1)


def _crossed_product(x: Maps, dy: Maps, size: int) -> Kernel:
    """Shift `x` sideways and `dy` upwards: six copies in place of nine, and a squarer product."""
    _, height, width, channels = x.shape
    margin = (size // 2,) * 2
    x = jnp.pad(x, [(0, 0), (0, 0), margin, (0, 0)])
    dy = jnp.pad(dy, [(0, 0), margin, (0, 0), (0, 0)])
    columns = [x[:, :, j : j + width] for j in range(size)]
    rows = [dy[:, i : i + height] for i in reversed(range(size))]
    return _sum_over_pixels(columns, rows).reshape(size, channels, size, -1).transpose(2, 0, 1, 3)


def _forward_vjp(stride: int, saved: tuple[Maps, Kernel], dy: Maps) -> tuple[Maps, Kernel]:
    x, kernel = saved
    dx = _input_gradient(dy, kernel, stride, x.shape)
    return dx, _weight_gradient(x, dy, stride, kernel.shape[0])


def _input_gradient_vjp(
    stride: int, _shape: tuple[int, ...], saved: tuple[Maps, Kernel], x: Maps
) -> tuple[Maps, Kernel]:
    dy, kernel = saved
    return _forward(x, kernel, stride), _weight_gradient(x, dy, stride, kernel.shape[0])


def _weight_gradient_vjp(
    stride: int, _size: int, saved: tuple[Maps, Maps], kernel: Kernel
) -> tuple[Maps, Maps]:
    x, dy = saved
    return _input_gradient(dy, kernel, stride, x.shape), _forward(x, kernel, stride)


def _saving_inputs(function: jax.custom_vjp) -> Callable[..., Any]:
    return lambda a, b, *static: (function(a, b, *static), (a, b))


_forward.defvjp(_saving_inputs(_forward), _forward_vjp)
_input_gradient.defvjp(_saving_inputs(_input_gradient), _input_gradient_vjp)
_weight_gradient.defvjp(_saving_inputs(_weight_gradient), _weight_gradient_vjp)
