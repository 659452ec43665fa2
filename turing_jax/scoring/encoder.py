"""What is fixed in front of a head, so that its results can be cached."""

import contextlib
import math
import sqlite3
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, UInt8

from turing_jax.config import Config, numbers
from turing_jax.data import cache
from turing_jax.data.images import Images
from turing_jax.data.samples import Samples
from turing_jax.errors import TuringError
from turing_jax.methods.base import as_map, stage_shapes
from turing_jax.models.backbones import backbone_of, build_backbone, load_weights
from turing_jax.models.layers import normalise
from turing_jax.models.state import Preparable, arrays_digest, set_mode, stored_as
from turing_jax.runtime.devices import in_bfloat16, local_mesh, on_cpu
from turing_jax.runtime.storage import digest
from turing_jax.runtime.tables import empty_table
from turing_jax.scoring.description import Description
from turing_jax.scoring.inference import Pass

Encode = Callable[[Samples, str], Images]  # the text names a progress bar

_EXITS = 4
# More would no longer fit a core's cache.
_PIXELS_PER_CORE = 2 * 224**2


class Encoder(nnx.Module):
    """This one passes its input on."""

    heavy = False  # whether it is worth compiling well, however few the images

    def __call__(self, x: Any) -> dict[str, Array]:
        return {"embedding": x}

    def load_weights(self, config: Config) -> None:
        """Take the pretrained weights that the config names."""

    def batch_size(self, wanted: int) -> int:
        return wanted

    def for_samples(self, batch_size: int, owner: Path | None = None) -> Encode:
        """With an `owner`, results are cached while their own files, or else that path, exist."""
        return lambda samples, _: samples.images


class FrozenBackbone(Encoder):
    """Pools a backbone's stage at each exit, and joins the results into one row for each image."""

    array_keys = stored_as("backbone")
    heavy = True

    def __init__(self, description: Description, own: nnx.Module | None = None) -> None:
        config, plan = description.config, description.blueprint()
        self.backbone = build_backbone(config, plan.image_shape, plan.rng, own=own)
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
        each = max(2, _PIXELS_PER_CORE // math.prod(self.shape[:2]))
        return min(wanted, each * max(2, local_mesh().size)) if on_cpu() else wanted

    def for_samples(self, batch_size: int, owner: Path | None = None) -> Encode:
        run = Pass(self, ["embedding"], self.batch_size(batch_size), local_mesh())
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
