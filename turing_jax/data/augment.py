"""Flip, padded crop and cutout, for use inside the training step."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, UInt8

from turing_jax.models.layers import normalise

DRAWS_PER_IMAGE = 5


@dataclass(frozen=True)
class Augmentation:
    flip: bool
    crop: int  # pixels of black padding on each side
    cutout: int  # the side of a square that is set to the mean colour
    mean: tuple[float, ...]  # per channel, in 0..1
    std: tuple[float, ...]

    def __call__(
        self, images: UInt8[Array, "batch height width channels"], draws: Float[Array, "batch 5"]
    ) -> Float[Array, "batch height width channels"]:
        """Return normalised images. `draws` are uniform, so sharding cannot change the result."""
        _, height, width, _ = images.shape
        if self.flip:
            images = jnp.where((draws[:, 0] < 0.5)[:, None, None, None], images[:, :, ::-1], images)
        if self.crop:
            padded = jnp.pad(images, [(0, 0), (self.crop,) * 2, (self.crop,) * 2, (0, 0)])
            corners = (draws[:, 1:3] * (2 * self.crop + 1)).astype(jnp.int32)
            images = jax.vmap(
                lambda image, at: jax.lax.dynamic_slice(image, (at[0], at[1], 0), images.shape[1:])
            )(padded, corners)
        x = normalise(images, self.mean, self.std)
        if self.cutout:
            rows, columns = self._span(draws[:, 3], height), self._span(draws[:, 4], width)
            x = jnp.where((rows[:, :, None] & columns[:, None, :])[..., None], 0, x)
        return x

    def _span(self, draws: Array, side: int) -> Array:
        start = (draws * side).astype(jnp.int32)[:, None] - self.cutout // 2
        offsets = jnp.arange(side)[None] - start
        return (offsets >= 0) & (offsets < self.cutout)
