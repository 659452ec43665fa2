"""Inspection sets as tokens that are kept between trials, and made-up faults of layout."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageFilter

from turing_jax.config import Config, override
from turing_jax.data.dataset import load_dataset
from turing_jax.data.discovery.masks import with_true_masks
from turing_jax.data.samples import Images, Samples
from turing_jax.heads.encoders import PatchTokens
from turing_jax.heads.scorer import Description
from turing_jax.models.backbones import backbone_of
from turing_jax.runtime.tables import LazyTable

_EDITED = 16  # good test pictures of each set


class Bench:
    """One set at one size. Each picture's tokens are a file in `store`, by its pixels."""

    def __init__(self, folder: Path, config: Config, store: Path) -> None:
        self.config, self.store = override(config, {"data.name": folder}), store
        self.dataset, row = load_dataset(self.config), backbone_of(config)
        self.good, self.defective = self.dataset.test, with_true_masks(self.dataset.unseen)
        reader, dtype = self.dataset.reader, config.model.dtype
        self.description = Description(self.config, ["good"], reader, row.mean, row.std, dtype)
        self.encoder = PatchTokens(self.description)
        self.encoder.load_weights(self.config)
        self._encode = self.encoder.for_samples(config.eval.batch_size)
        store.mkdir(parents=True, exist_ok=True)

    def encode(self, samples: Samples, label: str = "") -> Images:
        files = np.array([self.store / f"{each}.npy" for each in samples.hashes])
        if missing := [row for row, file in enumerate(files) if not file.exists()]:
            tokens = self._encode(samples.select(missing), label)
            for at, row in enumerate(missing):
                np.save(files[row], tokens[at].astype(np.float16))

        def read(rows: np.ndarray) -> np.ndarray:
            return np.array([np.load(file) for file in files[rows]], np.float32)

        return Images(LazyTable(read, len(files)))


def _pasted(pixels: np.ndarray, source: np.ndarray, corner: Any, side: int) -> np.ndarray:
    """With a soft edge, so that no seam gives it away."""
    mask = Image.new("L", pixels.shape[1::-1])
    mask.paste(255, (corner[1], corner[0], corner[1] + side, corner[0] + side))
    share = np.asarray(mask.filter(ImageFilter.GaussianBlur(side / 12)))[..., None] / 255
    return (share * source + (1 - share) * pixels).astype(np.uint8)


def _faults(pixels: np.ndarray, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Of 40 random squares, the most varied one is a part, and the plainest one is free room."""
    side = min(pixels.shape[:2]) // 4
    corners = rng.integers(0, np.subtract(pixels.shape[:2], side), (40, 2))
    variation = [pixels[y : y + side, x : x + side].std() for y, x in corners]
    part, room = corners[np.argmax(variation)], corners[np.argmin(variation)]
    missing = _pasted(pixels, np.roll(pixels, part - room, (0, 1)), part, side)
    moved = np.roll(pixels, room - part, (0, 1))
    yield from (missing, _pasted(pixels, moved, room, side), _pasted(missing, moved, room, side))
    yield pixels[::-1, ::-1]


def with_faults(good: Samples) -> dict[str, Samples]:
    """Good pictures in which a part is missing, there twice or moved, or all is upside down."""
    rng, kinds = np.random.default_rng(0), ("missing", "surplus", "moved", "upside down")
    edits = zip(*(_faults(pixels, rng) for pixels in good.images[:_EDITED]), strict=True)
    return {kind: Samples(Images(np.stack(x))) for kind, x in zip(kinds, edits, strict=True)}
