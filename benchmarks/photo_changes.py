"""What happens to photos between a camera and a model, for the benchmarks of `photos`."""

import io
from collections.abc import Callable
from functools import partial

import numpy as np
from PIL import Image, ImageEnhance, ImageFilter, ImageOps

Change = Callable[[Image.Image], Image.Image]


def resaved(picture: Image.Image, quality: int, scale: float = 1.0) -> Image.Image:
    size = round(picture.width * scale), round(picture.height * scale)
    picture.resize(size, Image.Resampling.LANCZOS).save(
        file := io.BytesIO(), "JPEG", quality=quality
    )
    return Image.open(file)


def noisy(picture: Image.Image, levels: float) -> Image.Image:
    pixels = np.asarray(picture)
    changed = np.random.default_rng(int(pixels.sum())).normal(pixels, levels)
    return Image.fromarray(changed.round().clip(0, 255).astype(np.uint8))


def blurred(picture: Image.Image, radius: float) -> Image.Image:
    return picture.filter(ImageFilter.GaussianBlur(radius))


def exposed(picture: Image.Image, factor: float) -> Image.Image:
    return ImageEnhance.Brightness(picture).enhance(factor)


def other_camera(picture: Image.Image) -> Image.Image:
    """A blue cast, a softer lens, and JPEG quality 40."""
    cast = (np.asarray(picture) * [0.85, 1.0, 1.15]).clip(0, 255).astype(np.uint8)
    return resaved(blurred(Image.fromarray(cast), 1.0), 40)


HARMLESS: dict[str, Change] = {
    "JPEG quality 60": partial(resaved, quality=60),
    "10% brighter": partial(exposed, factor=1.1),
    "resized bilinearly": lambda picture: picture.resize((266, 200), Image.Resampling.BILINEAR),
    "squashed to a square": lambda picture: picture.resize((224, 224), Image.Resampling.BILINEAR),
}
HARMFUL: dict[str, Change] = {
    "noise of 40 levels": partial(noisy, levels=40),
    "blur of 5 pixels": partial(blurred, radius=5),
    "a tenth of the light": partial(exposed, factor=0.1),
}
COPIES: list[Change] = [
    partial(resaved, quality=60, scale=0.75),
    ImageOps.mirror,
    lambda picture: picture.rotate(12, Image.Resampling.BILINEAR),
    partial(exposed, factor=1.25),
]
