"""OOD sets, each in parts that are scored separately, and generated shifts (not CIFAR-C)."""

import io
import os
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import numpy as np
from PIL import Image, ImageEnhance, ImageFilter

from turing_jax.data.datasets import NAMED, is_folder
from turing_jax.data.datasets.public import CORRUPTED, corrupted_parts
from turing_jax.data.groups import Fingerprints
from turing_jax.data.images.preprocess import Preprocessing, picture_of
from turing_jax.data.images.rules import NEW_RULES
from turing_jax.data.readers import Reader
from turing_jax.data.samples import ExclusionLog, Images, Samples
from turing_jax.errors import TuringError, warn

Shift = Callable[[Image.Image, float, np.random.Generator], Image.Image | np.ndarray]

GENERATED = "generated_shifts"
UNSEEN = "unseen_classes"


def _gaussian_noise(picture: Image.Image, std: float, rng: np.random.Generator) -> np.ndarray:
    return rng.normal(np.asarray(picture), 255 * std)


def _shot_noise(picture: Image.Image, photons: float, rng: np.random.Generator) -> np.ndarray:
    return rng.poisson(np.asarray(picture) / 255 * photons) / photons * 255


def _impulse_noise(picture: Image.Image, share: float, rng: np.random.Generator) -> np.ndarray:
    pixels = np.asarray(picture)
    struck = rng.random(pixels.shape) < share
    return np.where(struck, 255 * rng.integers(0, 2, pixels.shape), pixels)


def _blur(picture: Image.Image, radius: float, _: np.random.Generator) -> Image.Image:
    return picture.filter(ImageFilter.GaussianBlur(radius * max(1, min(picture.size) / 32)))


def _contrast(picture: Image.Image, factor: float, _: np.random.Generator) -> Image.Image:
    return ImageEnhance.Contrast(picture).enhance(factor)


def _brightness(picture: Image.Image, offset: float, _: np.random.Generator) -> np.ndarray:
    return np.asarray(picture) + 255 * offset


def _pixelate(picture: Image.Image, scale: float, _: np.random.Generator) -> Image.Image:
    width, height = (max(1, round(side * scale)) for side in picture.size)
    small = picture.resize((width, height), Image.Resampling.BOX)
    return small.resize(picture.size, Image.Resampling.NEAREST)


def _jpeg(picture: Image.Image, quality: float, _: np.random.Generator) -> Image.Image:
    file = io.BytesIO()
    picture.save(file, "JPEG", quality=int(quality))
    return Image.open(file)


SHIFTS: dict[str, tuple[Shift, tuple[float, ...]]] = {
    "gaussian_noise": (_gaussian_noise, (0.02, 0.04, 0.06, 0.08, 0.10)),
    "shot_noise": (_shot_noise, (500, 250, 100, 75, 50)),
    "impulse_noise": (_impulse_noise, (0.01, 0.02, 0.03, 0.05, 0.07)),
    "blur": (_blur, (0.4, 0.6, 0.8, 1.0, 1.5)),
    "contrast": (_contrast, (0.75, 0.5, 0.4, 0.3, 0.15)),
    "brightness": (_brightness, (0.05, 0.1, 0.15, 0.2, 0.3)),
    "pixelate": (_pixelate, (0.9, 0.75, 0.6, 0.5, 0.35)),
    "jpeg": (_jpeg, (80, 60, 40, 25, 10)),
}


def shifted(pixels: np.ndarray, name: str, severity: int) -> np.ndarray:
    """Return uint8 NHWC images under a shift of severity 1 to 5, the same on every call."""
    shift, levels = SHIFTS[name]
    rng, level = np.random.default_rng([severity, *name.encode()]), levels[severity - 1]
    result = np.empty_like(pixels)
    for index, image in enumerate(pixels):
        values = np.asarray(shift(picture_of(image), level, rng), np.float32)
        result[index] = values.round().clip(0, 255).reshape(image.shape)
    return result


@dataclass(frozen=True)
class OodPart:
    name: str  # "corruption/severity", or "" where the set is one piece
    samples: Samples  # labelled only where the classes are the model's own
    change: Callable[[np.ndarray], np.ndarray] | None = None

    def load(self) -> Samples:
        if self.change is None:
            return self.samples
        # A shift is made at the stored size: the sensor comes before the resize.
        images = self.samples.images
        height, width, channels = images.pixels.shape[1:]
        rules = images.resizing.rules if images.resizing else NEW_RULES
        as_stored = Preprocessing((height, width, min(3, channels)), rules=rules)
        stored = Images(images.pixels, as_stored, images.rows)
        return Samples(Images(self.change(stored[:]), images.resizing), self.samples.labels)


def open_parts(given: Any, reader: Reader) -> Iterator[OodPart]:
    if isinstance(given, str) and given.split(":")[0] in CORRUPTED:
        for part, pixels in corrupted_parts(given):
            yield OodPart(part, Samples(Images(pixels, cast(Preprocessing, reader))))
    else:
        yield OodPart("", reader.read(given, role="strays"))


def fresh_parts(
    parts: list[OodPart], name: str, seen: Fingerprints, exclusions: ExclusionLog
) -> list[OodPart]:
    """Less what the model has seen itself. A defect is all but a copy of a good picture."""
    kept = []
    for part in parts:
        unlabelled = part.samples.replace(labels=None).completed()
        held = np.isin(unlabelled.hashes, seen.hashes)
        exclusions.add(unlabelled.names[held], name, "seen")
        kept += [] if held.all() else [OodPart(part.name, part.samples.select(~held))]
    if not kept:
        warn(f"nothing is left of {name}, so it has no figures")
    return kept


def report_name(name: str, taken: Container[str]) -> str:
    path = Path(name).expanduser()
    if is_folder(name):
        name = path.resolve().name
    elif name not in NAMED and path.is_file():
        name = path.stem
    # A name in another encoding is spelt out, since it goes into JSON, archives and plots.
    name = os.fsencode(name).decode(errors="backslashreplace").replace("\\", "_")
    # "test" is a common folder name, and is taken in scores.npz.
    name = "test_ood" if name == "test" else name
    if name in taken:
        raise TuringError(f"two OOD sets would both be reported as {name}; rename one")
    return name
