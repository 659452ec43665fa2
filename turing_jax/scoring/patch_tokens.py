"""The encoder of inspection: a frozen ViT's tokens for every patch, with no pooling."""

import math
from dataclasses import replace
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, UInt8

from turing_jax.config import Config
from turing_jax.data.images import Images
from turing_jax.data.pictures import MARGIN_GREY, Preprocessing
from turing_jax.data.samples import Samples
from turing_jax.data.true_masks import read_mask
from turing_jax.errors import TuringError
from turing_jax.models.backbones import backbone_of
from turing_jax.models.layers import normalise
from turing_jax.models.state import Arrays, stored_as
from turing_jax.models.tiles import Tiling
from turing_jax.posthoc.neighbours import unit
from turing_jax.runtime.devices import local_mesh, on_cpu
from turing_jax.runtime.tables import empty_table
from turing_jax.scoring.description import Description
from turing_jax.scoring.encoder import Encode, FrozenBackbone
from turing_jax.scoring.inference import Pass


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
        self.ignored = Arrays()

    def load_weights(self, config: Config) -> None:
        super().load_weights(config)
        if config.inspect.ignore:
            marked = np.uint8(255) * read_mask(Path(config.inspect.ignore).expanduser())
            pixels = Preprocessing((*self.shape[:2], 1), mirror=True)(marked[..., None]) > 127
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
        return min(wanted, local_mesh().size) if on_cpu() else wanted

    def for_samples(self, batch_size: int, owner: Path | None = None) -> Encode:
        """Tokens take megabytes for each picture, so they go to a temporary file and no cache."""
        run = Pass(self, ["embedding"], self.batch_size(batch_size), local_mesh())
        size = (1 + math.prod(self.grid)) * math.prod(self.token_shape)

        def encode(samples: Samples, label: str) -> Images:
            table = empty_table(len(samples), size)
            for rows, batch in run.batches(samples.images, f"embedding {label}"):
                table[rows] = batch["embedding"]
            return Images(table)

        return encode
