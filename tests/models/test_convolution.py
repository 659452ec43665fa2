import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from turing_jax.methods.turing.network import mixed_pool
from turing_jax.models import convolution
from turing_jax.models.convolution import convolve, plain_convolve
from turing_jax.models.layers import relu
from turing_jax.models.resnet import max_pool


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def assert_close(ours, reference):
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(reference), strict=True):
        chex.assert_trees_all_close(a, b, rtol=1e-3, atol=1e-4 * float(np.abs(b).max()))


@pytest.mark.parametrize(
    ("shape", "size", "stride"),
    [
        ((6, 8, 8, 5), 3, 1),
        ((6, 8, 6, 16), 3, 1),
        ((3, 7, 5, 3), 3, 1),
        ((2, 5, 8, 3), 3, 1),
        ((6, 8, 6, 5), 3, 2),
        ((2, 7, 6, 5), 3, 2),
        ((2, 1, 1, 5), 3, 1),
        ((2, 12, 12, 3), 7, 2),
        ((4, 8, 8, 5), 1, 1),
        ((4, 8, 8, 3), 1, 2),
        ((4, 7, 7, 5), 1, 2),
    ],
)
def test_fast_path_matches_jax_to_second_order(shape, size, stride, monkeypatch):
    monkeypatch.setattr(convolution, "_CHUNK_PIXELS", 128)
    monkeypatch.setattr(convolution, "_OLD_XLA", True)
    assert_same_derivatives(shape, size, stride)


@pytest.mark.parametrize("stride", [1, 2])
def test_so_do_the_paths_for_newer_jax(stride, monkeypatch):
    monkeypatch.setattr(convolution, "_OLD_XLA", False)
    assert_same_derivatives((6, 8, 6, 5), 3, stride)


def assert_same_derivatives(shape, size, stride):
    x, kernel = normal(*shape), 0.1 * normal(size, size, shape[-1], 4)

    def derivatives(function):
        first = jax.grad(lambda x, kernel: jnp.sin(function(x, kernel, stride)).sum(), (0, 1))
        second = jax.grad(lambda *both: sum(jnp.square(g).sum() for g in first(*both)), (0, 1))
        return jax.jit(lambda *both: (function(*both, stride), first(*both), second(*both)))(
            x, kernel
        )

    assert_close(derivatives(convolve), derivatives(plain_convolve))


def value_and_gradient(function, x):
    return jax.jit(jax.value_and_grad(lambda x: jnp.sin(function(x)).sum()))(x)


def test_relu_matches_jax():
    x = normal(50).round(1)
    assert (x == 0).any()
    assert_close(value_and_gradient(relu, x), value_and_gradient(jax.nn.relu, x))


@pytest.mark.parametrize("shape", [(2, 16, 16, 3), (2, 14, 9, 3), (2, 3, 3, 3)])
def test_exit_pooling_matches_flax(shape):
    window = tuple(max(1, side // 4) for side in shape[1:3])

    def reference(x):
        return 0.3 * nnx.max_pool(x, window, window) + 0.7 * nnx.avg_pool(x, window, window)

    x = normal(*shape)
    assert_close(
        value_and_gradient(lambda x: mixed_pool(x, 0.3), x), value_and_gradient(reference, x)
    )


@pytest.mark.parametrize("side", [8, 7])
def test_stem_pooling_matches_flax(side):
    x = np.abs(normal(2, side, side, 3))
    reference = value_and_gradient(lambda x: nnx.max_pool(x, (3, 3), (2, 2), [(1, 1)] * 2), x)
    assert_close(value_and_gradient(max_pool, x), reference)
