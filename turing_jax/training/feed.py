"""Which images each step sees, how they reach the devices, and how they are augmented there."""

from collections.abc import Iterator
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float, UInt8

from turing_jax.config import Config
from turing_jax.data.samples import Images
from turing_jax.models.layers import normalise
from turing_jax.runtime.devices import BATCH_AXIS, on_cpu, replicate, shard_rows
from turing_jax.runtime.process import one_ahead

_MOST_RESIDENT_BYTES = 2**30
_MOST_BYTES_PER_DISPATCH = 2**26
_MOST_STEPS_PER_DISPATCH = 32

DRAWS_PER_IMAGE = 5  # a flip, and a corner each for the crop and the cutout


def steps_in_an_epoch(images: int, config: Config) -> int:
    return max(1, images // config.train.batch_size)


def evenly(steps: int, most: int) -> int:
    """Steps for each dispatch. A remainder would have the whole step compiled a second time."""
    return next((size for size in range(most, most // 4, -1) if steps % size == 0), most)


class Feed:
    """Batches of images, as a function of the seed and the step alone.

    Each epoch is a fresh permutation, less the images that do not fill a batch.
    """

    def __init__(self, images: Images, labels: np.ndarray, config: Config, mesh: Mesh) -> None:
        self.images, self.labels = images, labels.astype(np.int32)
        self.mesh, self.seed, self.batch_size = mesh, config.seed, config.train.batch_size
        self.steps_per_epoch = steps_in_an_epoch(len(images), config)
        self.total_steps = self.steps_per_epoch * config.train.epochs
        fitting = _MOST_BYTES_PER_DISPATCH // (images[0].nbytes * self.batch_size)
        most = 1 if on_cpu() else int(np.clip(fitting, 1, _MOST_STEPS_PER_DISPATCH))
        usual = evenly(self.steps_per_epoch, most)
        self.steps_per_dispatch = config.train.steps_per_dispatch or usual
        # A CPU's device memory is the host's, so a resident copy would only double it.
        fits = not on_cpu() and images.nbytes <= _MOST_RESIDENT_BYTES
        resident = fits if config.train.feed == "auto" else config.train.feed == "device"
        self._resident = replicate((images[:], self.labels), mesh) if resident else None
        self._take = jax.jit(
            lambda arrays, rows: tuple(array[rows] for array in arrays),
            out_shardings=NamedSharding(mesh, P(None, BATCH_AXIS)),
        )
        self._epoch, self._order = -1, np.empty(0)

    def rows_at(self, step: int) -> np.ndarray:
        epoch, index = divmod(step, self.steps_per_epoch)
        if epoch != self._epoch:
            order = np.random.default_rng([self.seed, 2, epoch]).permutation(len(self.images))
            self._epoch = epoch
            self._order = np.resize(order, (self.steps_per_epoch, self.batch_size))
        return self._order[index]

    def _dispatches(self, start: int) -> Iterator[range]:
        """None crosses the end of an epoch, where the weights are looked at."""
        while start < self.total_steps:
            to_the_end = self.steps_per_epoch - start % self.steps_per_epoch
            yield (steps := range(start, start + min(self.steps_per_dispatch, to_the_end)))
            start = steps.stop

    def _load(self, steps: range) -> tuple[jax.Array, jax.Array]:
        rows = np.stack([self.rows_at(step) for step in steps])
        if self._resident:
            return self._take(self._resident, replicate(rows.astype(np.int32), self.mesh))
        return shard_rows(self.images, rows, self.mesh), shard_rows(self.labels, rows, self.mesh)

    def blocks(self, first_step: int) -> Iterator[tuple[jax.Array, jax.Array]]:
        """Yield images and labels of shape (steps, batch, ...), reading one block ahead."""
        # Every process must launch device programs in one order, so no thread may launch any.
        yield from (map if self._resident else one_ahead)(self._load, self._dispatches(first_step))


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
