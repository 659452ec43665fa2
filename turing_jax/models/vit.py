"""The Vision Transformer (Dosovitskiy et al. 2021), also as DINOv2 and SigLIP 2 use it."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jaxtyping import Array, Float

from turing_jax.models.convolution import Maps
from turing_jax.models.layers import Linear, along_channels, uniform_weights
from turing_jax.models.state import Preparable, stored_as
from turing_jax.runtime.devices import for_large_products, fuses_attention, in_bfloat16, on_cpu

Tokens = Float[Array, "batch tokens width"]  # the class token, then the patches row by row

HEAD_WIDTH = 64
# With more patches, the heads attend in turn, so that their weights stay in a core's cache.
_MOST_ATTENDING_AT_ONCE = 300


class Layout(NamedTuple):
    width: int
    depth: int
    patch: int
    epsilon: float
    tanh_gelu: bool = False
    class_token: bool = True  # or else attention pools the patches into one


class LayerNorm(nnx.Module):
    array_keys = stored_as("gain", "bias")

    def __init__(self, width: int) -> None:
        self.gain = nnx.Param(np.ones(width, np.float32))
        self.bias = nnx.Param(np.zeros(width, np.float32))


def _arrays(layer: LayerNorm | Linear) -> tuple[Any, Any]:
    scale = layer.gain if isinstance(layer, LayerNorm) else layer.kernel
    return scale.get_value(), layer.bias.get_value()


# Jitted, as the attention is, so that an export finds it by name and uses ONNX's faster node.
@jax.jit
def _vit_norm(x: Array, norm: tuple[Array, Array], epsilon: float) -> Array:
    wide, (gain, bias) = x.astype(jnp.float32), norm
    wide = wide - wide.mean(-1, keepdims=True)
    wide = wide * lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + epsilon)
    return (wide * along_channels(gain, wide) + along_channels(bias, wide)).astype(x.dtype)


def _product(axes: str, a: Array, b: Array, narrow: bool) -> Array:
    """In the precision of `a`. If `narrow`, only the sums are, and the factors are bfloat16."""
    if not narrow:
        return jnp.einsum(axes, a, b.astype(a.dtype))
    factors = a.astype(jnp.bfloat16), b.astype(jnp.bfloat16)
    return jnp.einsum(axes, *factors, precision="default", preferred_element_type=a.dtype)


def _linear(x: Array, kernel: Array, bias: Array) -> Array:
    narrow = kernel.dtype == jnp.bfloat16
    return _product("...i,io->...o", x, kernel, narrow) + along_channels(bias, x)


@partial(jax.jit, static_argnames="narrow")
def _vit_attention(query: Array, key: Array, value: Array, narrow: bool) -> Array:
    """Each is (..., tokens, dims)."""
    logits = _product("...qd,...kd->...qk", query / math.sqrt(query.shape[-1]), key, narrow)
    odds = jnp.exp(logits - lax.stop_gradient(logits.max(-1, keepdims=True)))
    # Dividing the result is less work than dividing the weights.
    total = odds.sum(-1, keepdims=True, dtype=jnp.float32).astype(odds.dtype)
    return _product("...qk,...kd->...qd", odds, value, narrow) / total


def _attended(parts: list[Array], narrow: bool, in_turn: bool) -> Array:
    """The queries, keys and values, and the result, are each (batch, tokens, heads, dims)."""
    if narrow and fuses_attention():  # It never stores the weights, whose number is tokens squared.
        query, key, value = (part.astype(jnp.bfloat16) for part in parts)
        fused = jax.nn.dot_product_attention(query, key, value, implementation="cudnn")
        return fused.astype(parts[0].dtype)
    by_head = [part.transpose(2, 0, 1, 3) for part in parts]
    attend = partial(_vit_attention, narrow=narrow)
    mixed = lax.map(lambda head: attend(*head), by_head) if in_turn else attend(*by_head)
    return mixed.transpose(1, 2, 0, 3)


def _gelu(x: Array, layout: Layout) -> Array:
    if layout.tanh_gelu:
        return 0.5 * x * (1 + jnp.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return 0.5 * x * (1 + lax.erf(x / math.sqrt(2)))


# Jitted, so that all blocks share one trace.
@partial(jax.jit, static_argnums=(2, 3))
def _block(layers: Mapping[str, Any], tokens: Tokens, layout: Layout, in_turn: bool) -> Tokens:
    batch, count, width = tokens.shape
    x, heads = tokens.reshape(-1, width), max(1, width // HEAD_WIDTH)
    joined = _linear(_vit_norm(x, layers["before"], layout.epsilon), *layers["attend"])
    parts = [joined[:, start : start + width] for start in (0, width, 2 * width)]
    parts = [part.reshape(batch, count, heads, -1) for part in parts]
    mixed = _attended(parts, layers["mix"][0].dtype == jnp.bfloat16, in_turn)
    x = x + _linear(mixed.reshape(x.shape), *layers["mix"])
    hidden = _linear(_vit_norm(x, layers["after"], layout.epsilon), *layers["widen"])
    return (x + _linear(_gelu(hidden, layout), *layers["narrow"])).reshape(tokens.shape)


class Block(Preparable):
    """Queries, keys and values come from one kernel. Layer scales are part of the kernels."""

    array_keys = stored_as("before", "attend", "mix", "after", "widen", "narrow")
    products = "float32"  # once it is prepared; a value of the setting model.dtype
    for_a_cpu = False  # whether it is prepared for one

    def __init__(self, width: int, rng: np.random.Generator | None) -> None:
        self.before, self.after = LayerNorm(width), LayerNorm(width)
        self.attend, self.mix = Linear(width, 3 * width, rng), Linear(width, width, rng)
        self.widen, self.narrow = Linear(width, 4 * width, rng), Linear(4 * width, width, rng)

    def arrays(self) -> dict[str, Any]:
        return {name: _arrays(getattr(self, name)) for name in self.array_keys}

    def prepare(self) -> None:
        self.for_a_cpu = on_cpu()
        for layer in (self.attend, self.mix, self.widen, self.narrow):
            if in_bfloat16(self.products):
                layer.kernel.set_value(np.asarray(layer.kernel.get_value()).astype(jnp.bfloat16))

    def compiler_options(self) -> dict[str, Any]:
        return for_large_products(in_bfloat16(self.products))


class AttentionPool(nnx.Module):
    """One learnt query for each head attends to the patches, and an MLP follows."""

    array_keys = stored_as("queries", "values", "mix", "norm", "widen", "narrow")

    def __init__(self, width: int, rng: np.random.Generator) -> None:
        self.queries: Any = nnx.Param(uniform_weights((width, max(1, width // HEAD_WIDTH)), rng).T)
        self.values, self.mix = Linear(width, width, rng), Linear(width, width, rng)
        self.widen, self.narrow = Linear(width, 4 * width, rng), Linear(4 * width, width, rng)
        self.norm = LayerNorm(width)

    def __call__(self, patches: Tokens, layout: Layout) -> Float[Array, "batch width"]:
        (batch, _, width), heads = patches.shape, self.queries.shape[0]
        logits = _product("btd,hd->bth", patches, self.queries.get_value(), narrow=False)
        odds = jnp.exp(logits - lax.stop_gradient(logits.max(1, keepdims=True)))
        # Averaged first, so that the values' kernel multiplies one row for each head.
        means = jnp.einsum("bth,btd->bhd", odds / odds.sum(1, keepdims=True), patches)
        kernel, bias = _arrays(self.values)
        x = _product("bhd,dhv->bhv", means, kernel.reshape(width, heads, -1), narrow=False)
        x = x.reshape(batch, width)
        x = _linear(x + along_channels(bias, x), *_arrays(self.mix))
        hidden = _linear(_vit_norm(x, _arrays(self.norm), layout.epsilon), *_arrays(self.widen))
        return x + _linear(_gelu(hidden, layout), *_arrays(self.narrow))


class ViT(nnx.Module):
    """Maps normalised images to `{"stem": ..., "block1": ..., ...}`, each after the final norm."""

    array_keys = stored_as("stem", "positions", "blocks", "norm", "pool")

    def __init__(
        self,
        layout: Layout,
        input_shape: tuple[int, ...],
        rng: np.random.Generator,
        remat: bool = False,
        blank: bool = False,
    ) -> None:
        """With `blank`, the blocks are zeros."""
        height, width, channels = input_shape
        self.layout, self.patch, self.remat = layout, layout.patch, remat
        self.grid = (height // self.patch, width // self.patch)
        self.stem = Linear(self.patch**2 * channels, layout.width, rng)
        # A class token is the first row, with its position.
        shape = (1, layout.class_token + math.prod(self.grid), layout.width)
        self.positions = nnx.Param(0.02 * rng.standard_normal(shape, np.float32))
        drawn = None if blank else rng
        self.blocks = nnx.List([Block(layout.width, drawn) for _ in range(layout.depth)])
        self.norm = LayerNorm(layout.width)
        self.pool = nnx.data(None if layout.class_token else AttentionPool(layout.width, rng))

    def _stage(self, tokens: Tokens) -> Tokens:
        tokens = _vit_norm(tokens, _arrays(self.norm), self.layout.epsilon)
        if not self.pool:
            return tokens
        return jnp.concatenate([self.pool(tokens, self.layout)[:, None], tokens], axis=1)

    def __call__(self, x: Maps) -> dict[str, Tokens]:
        batch, (rows, columns) = x.shape[0], self.grid
        patches = x.reshape(batch, rows, self.patch, columns, self.patch * x.shape[-1])
        patches = patches.transpose(0, 1, 3, 2, 4).reshape(batch, rows * columns, -1)
        room = [(0, 0), (int(self.layout.class_token), 0), (0, 0)]
        tokens = jnp.pad(_linear(patches, *_arrays(self.stem)), room)
        tokens = tokens + jnp.asarray(self.positions.get_value(), x.dtype)
        run = jax.checkpoint(_block, static_argnums=(2, 3)) if self.remat else _block
        stages = {"stem": tokens}
        for number, block in enumerate(self.blocks, 1):
            in_turn = block.for_a_cpu and rows * columns > _MOST_ATTENDING_AT_ONCE
            tokens = run(block.arrays(), tokens, self.layout, in_turn)
            stages[f"block{number}"] = tokens
        return {name: self._stage(each) for name, each in stages.items()}


def pool_tokens(stage: Maps) -> Float[Array, "batch 2 width"]:
    """The class token, and the mean of the patches. `stage` is tokens as a map of one row."""
    tokens = stage[:, 0].astype(jnp.float32)
    return jnp.stack([tokens[:, 0], tokens[:, 1:].mean(1)], axis=1)


def pool_mean_first(stage: Maps) -> Float[Array, "batch 2 width"]:
    """Solved exits seek neighbours by the first part, and SigLIP's pooled token is poor at that."""
    pooled = pool_tokens(stage)
    return jnp.concatenate([pooled[:, 1:], pooled[:, :1]], axis=1)


def class_token(stage: Maps) -> Float[Array, "batch 1 width"]:
    return stage[:, 0, :1].astype(jnp.float32)
