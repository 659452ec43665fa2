"""Summaries of a map that keep its texture and colour, and discard where things are."""

import jax.numpy as jnp
from jaxtyping import Array, Float, UInt8

_SMALLEST_SIDE = 4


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
