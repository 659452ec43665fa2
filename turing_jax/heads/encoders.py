"""A frozen backbone in front of a head: pooled at each exit, or with a token for every patch."""

import contextlib
import math
import sqlite3
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, UInt8

from turing_jax.config import Config, numbers
from turing_jax.data import cache
from turing_jax.data.discovery.masks import marked_pixels
from turing_jax.data.images.preprocess import MARGIN_GREY
from turing_jax.data.samples import Images, Samples
from turing_jax.errors import TuringError
from turing_jax.heads.forward import BatchedForward
from turing_jax.heads.scorer import Description, Encode, Encoder
from turing_jax.methods.base import as_map, stage_shapes
from turing_jax.models.backbones import backbone_of, build_backbone, load_weights
from turing_jax.models.layers import normalise
from turing_jax.models.state import Arrays, Preparable, arrays_digest, set_mode, stored_as
from turing_jax.posthoc.neighbours import unit
from turing_jax.runtime.devices import in_bfloat16, local_mesh, on_cpu
from turing_jax.runtime.storage import check_room, digest, private_cache
from turing_jax.runtime.tables import empty_table

_EXITS = 4  # evenly spaced, unless exits.positions names others
# More would no longer fit a core's cache.
_PIXELS_PER_CORE = 2 * 224**2
_PIXELS_PER_ACCELERATOR = 32 * 448**2  # 32,768 tokens, for which XLA plans under 2 GB

_SLACK = 1.1  # a picture with a few patches more than a tile stays whole


class FrozenBackbone(Encoder):
    """Pools a backbone's stage at each exit, and joins the results into one row for each image."""

    array_keys = stored_as("backbone")
    heavy = True

    def __init__(self, description: Description, own: nnx.Module | None = None) -> None:
        config, plan, stored = description.config, description.blueprint(), description.stored
        self.backbone = build_backbone(config, plan.image_shape, plan.rng, own=own, blank=stored)
        set_mode(self.backbone, training=False)
        self.products = description.dtype
        self.backbone.set_attributes(Preparable, products=self.products, raise_if_not_found=False)
        self.pool, self.probe = backbone_of(config).pool, description.probe
        self.mean, self.std, self.shape = description.mean, description.std, plan.image_shape
        shapes = stage_shapes(self.backbone, plan.image_shape)
        blocks = len(shapes) - 1
        even = [round(blocks * (index + 1) / _EXITS) for index in range(_EXITS)]
        positions = sorted(set(numbers(config, "exits.positions", int) or even))
        if not 0 <= positions[0] <= positions[-1] <= blocks:
            raise TuringError(f"exits.positions must be from 0 (the stem) to {blocks}")
        self.stage_names = tuple(list(shapes)[position] for position in positions)
        likes = (jax.ShapeDtypeStruct((1, *shapes[name]), jnp.float32) for name in self.stage_names)
        self.shapes = tuple(jax.eval_shape(self.pool, like).shape[1:] for like in likes)

    def __call__(self, pixels: UInt8[Array, "batch height width channels"]) -> dict[str, Array]:
        with jax.default_matmul_precision("highest"):
            stages = self.backbone(normalise(pixels, self.mean, self.std))
        pooled = (self.pool(as_map(stages[name])) for name in self.stage_names)
        return {"embedding": jnp.concatenate([x.reshape(x.shape[0], -1) for x in pooled], axis=1)}

    def load_weights(self, config: Config) -> None:
        load_weights(config, [self.backbone])

    def batch_size(self, wanted: int) -> int:
        pixels, devices = math.prod(self.shape[:2]), local_mesh().size
        if on_cpu():
            return min(wanted, max(2, _PIXELS_PER_CORE // pixels) * max(2, devices))
        return min(wanted, max(1, _PIXELS_PER_ACCELERATOR // pixels) * devices)

    def for_samples(self, batch_size: int, owner: Path | None = None) -> Encode:
        run = BatchedForward(self, ["embedding"], self.batch_size(batch_size), local_mesh())
        if owner is None:
            return lambda samples, label: Images(run(samples.images, label)["embedding"])
        facts = self.shape, self.mean, self.std, self.stage_names, np.round(self.probe, 3).tolist()
        weights = arrays_digest(self) + "bfloat16" * in_bfloat16(self.products)
        key, size = digest((facts, weights)), sum(map(math.prod, self.shapes))

        def cached(samples: Samples, label: str) -> Images:
            hashes, found = samples.hashes.tolist(), empty_table(len(samples), size)
            root = samples.root
            owners = [root / name for name in samples.names] if root else [owner] * len(samples)
            with cache.embeddings(key) as store:
                absent = (r for r, each in enumerate(hashes) if store.get(each, owners[r]) is None)
                missing = {hashes[row]: row for row in absent}
                rows = np.array(list(missing.values()), int)
                check_room(private_cache(), 4 * size * len(rows))
                # Every batch is stored as it comes, so an interruption loses one.
                for at, batch in run.batches(samples.images.select(rows), f"embedding {label}"):
                    for row, values in zip(rows[at], batch["embedding"], strict=True):
                        store.put(hashes[row], owners[row], values)
                    store.table.commit()
                for row, each in enumerate(hashes):
                    found[row : row + 1] = [store.get(each, owners[row])]
            return Images(found)

        def encode(samples: Samples, label: str) -> Images:
            with contextlib.suppress(sqlite3.DatabaseError):  # the damaged cache is gone by then
                return cached(samples, label)
            return cached(samples, label)

        return encode


class Axis(NamedTuple):
    """In patches."""

    length: int  # of a tile
    starts: tuple[int, ...]

    @classmethod
    def of(cls, patches: int, longest: int, overlap: int) -> "Axis":
        count = max(1, math.ceil((patches - overlap) / (longest - overlap)))
        length = math.ceil((patches + (count - 1) * overlap) / count)
        starts = np.linspace(0, patches - length, count).round().astype(int)
        return cls(length, tuple(starts.tolist()))

    def kept(self) -> list[slice]:
        """Each tile's part, which ends in the middle of its overlap with the next."""
        seams = [(a + self.length + b) // 2 for a, b in pairwise(self.starts)]
        spans = zip(pairwise([0, *seams, self.starts[-1] + self.length]), self.starts, strict=True)
        return [slice(begin - start, end - start) for (begin, end), start in spans]


class Tiling(NamedTuple):
    """Cuts a picture into overlapping tiles, and joins their patches into one grid again."""

    down: Axis
    across: Axis
    patch: int  # in pixels

    @classmethod
    def of(cls, shape: tuple[int, ...], patch: int, tile: int) -> "Tiling":
        """A tile has about the area of a square of `tile` pixels. A strip's are oblong."""
        rows, columns, side = shape[0] // patch, shape[1] // patch, max(2, tile // patch)
        short = Axis.of(min(rows, columns), side, side // 5)
        longest = min(2 * side, int(_SLACK * side**2 / short.length))
        long = Axis.of(max(rows, columns), longest, side // 5)
        return cls(short, long, patch) if rows <= columns else cls(long, short, patch)

    @property
    def tile_shape(self) -> tuple[int, int]:
        return self.down.length * self.patch, self.across.length * self.patch

    def cut(self, pictures: Array) -> Array:
        """From (batch, H, W, C) to (batch * tiles, h, w, C)."""
        height, width = self.tile_shape
        tiles = [
            pictures[:, top : top + height, left : left + width]
            for top in np.multiply(self.down.starts, self.patch).tolist()
            for left in np.multiply(self.across.starts, self.patch).tolist()
        ]
        return jnp.stack(tiles, axis=1).reshape(-1, height, width, pictures.shape[-1])

    def joined(self, patches: Array) -> Array:
        """From (batch * tiles, patches, dims) to (batch, rows, columns, dims)."""
        down, across = self.down, self.across
        count = len(down.starts) * len(across.starts)
        grids = patches.reshape(-1, count, down.length, across.length, patches.shape[-1])
        tiles = (grids[:, number] for number in range(count))
        bands = [
            jnp.concatenate([next(tiles)[:, rows, columns] for columns in across.kept()], axis=2)
            for rows in down.kept()
        ]
        return jnp.concatenate(bands, axis=1)


class PatchTokens(FrozenBackbone):
    """A picture's row is (1 + patches, depths, width): the class token, then the grid's rows."""

    array_keys = stored_as("ignored")

    def __init__(self, description: Description) -> None:
        config, shape = description.config, description.reader.shape
        self.patch = backbone_of(config).patch
        self.tiling = Tiling.of(shape, self.patch, config.inspect.tile)
        tile = replace(description.reader, shape=(*self.tiling.tile_shape, shape[2]))  # type: ignore[type-var]
        super().__init__(replace(description, reader=tile))
        self.shape, self.grid = shape, (shape[0] // self.patch, shape[1] // self.patch)
        self.token_shape = len(self.stage_names), self.shapes[0][-1]
        self.ignored, self.reader = Arrays(), description.reader

    def load_weights(self, config: Config) -> None:
        super().load_weights(config)
        if config.inspect.ignore:
            mask = Path(config.inspect.ignore).expanduser()
            pixels = marked_pixels(mask, self.reader, above=0.5)[..., None] > 0.5
            patches = pixels.reshape(self.grid[0], self.patch, self.grid[1], self.patch).all((1, 3))
            if patches.all() or not pixels.any():
                raise TuringError(
                    f"inspect.ignore: {config.inspect.ignore} must be white where to ignore, and "
                    "black elsewhere"
                )
            self.ignored.put(pixels=pixels, patches=np.atleast_3d(patches))

    def __call__(self, pixels: UInt8[Array, "batch height width channels"]) -> dict[str, Array]:
        batch, ignored = pixels.shape[0], self.ignored.all()
        if ignored:  # blanked before the backbone, whose attention would spread what is there
            pixels = jnp.where(ignored["pixels"][None] > 0, MARGIN_GREY, pixels.astype(jnp.float32))
        with jax.default_matmul_precision("highest"):
            stages = self.backbone(self.tiling.cut(normalise(pixels, self.mean, self.std)))
        tokens = jnp.concatenate([unit(stages[name]) for name in self.stage_names], axis=-1)
        whole = tokens[:, 0].reshape(batch, -1, tokens.shape[-1]).mean(1)
        grid = self.tiling.joined(tokens[:, 1:])
        grid = grid * (1 - ignored["patches"][None]) if ignored else grid
        return {"embedding": jnp.concatenate([whole, grid.reshape(batch, -1)], axis=1)}

    def batch_size(self, wanted: int) -> int:
        return min(wanted, local_mesh().size) if on_cpu() else super().batch_size(wanted)

    def for_samples(self, batch_size: int, owner: Path | None = None) -> Encode:
        """Tokens take megabytes for each picture, so they go to a temporary file and no cache."""
        run = BatchedForward(self, ["embedding"], self.batch_size(batch_size), local_mesh())
        size = (1 + math.prod(self.grid)) * math.prod(self.token_shape)

        def encode(samples: Samples, label: str) -> Images:
            table = empty_table(len(samples), size)
            for rows, batch in run.batches(samples.images, f"embedding {label}"):
                table[rows] = batch["embedding"]
            return Images(table)

        return encode
