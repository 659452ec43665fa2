"""Sources that need no download: scikit-learn's digits and photos, and the paper's spiral."""

import numpy as np

from turing_jax.data.images.preprocess import Preprocessing
from turing_jax.data.samples import Images, Samples, Source

_KNOWN_DIGITS = 7
SPIRAL_EXTENT = 2.0  # the plane from -2 to 2 maps to the pixel values 0 to 255


def _digits() -> tuple[np.ndarray, np.ndarray]:
    from sklearn.datasets import load_digits

    digits = load_digits()
    return np.round(digits.images * 255 / 16).astype(np.uint8)[..., None], digits.target


def _known_digits(split: str) -> Samples | None:
    pixels, labels = _digits()
    in_test = np.arange(len(labels)) % 4 == 0
    rows = (labels < _KNOWN_DIGITS) & (in_test == (split == "test"))
    return None if split == "val" else Samples(Images(pixels[rows]), labels[rows])


def _unseen_digits(split: str) -> Samples | None:
    pixels, labels = _digits()
    return Samples(Images(pixels[labels >= _KNOWN_DIGITS])) if split == "test" else None


def _photo_patches(split: str) -> Samples | None:
    from sklearn.datasets import load_sample_images

    if split != "test":
        return None
    patches = [
        Preprocessing((32, 32, 3))(photo[top : top + 64, left : left + 64])
        for photo in load_sample_images().images
        for top in range(0, photo.shape[0] - 63, 32)
        for left in range(0, photo.shape[1] - 63, 32)
    ]
    return Samples(Images(np.stack(patches)))


def _spiral(split: str) -> Samples | None:
    """Three arms of one turn each. A point is a grey image of two pixels, x and y."""
    if split == "val":
        return None
    rng = np.random.default_rng(int(split == "test"))
    labels = np.arange(1500) % 3
    radius = rng.uniform(0, 1, len(labels))
    angle = 2 * np.pi * (radius + labels / 3) + rng.normal(0, 0.2, len(labels))
    points = radius[:, None] * np.stack([np.cos(angle), np.sin(angle)], axis=1)
    pixels = np.round((points / SPIRAL_EXTENT + 1) * 127.5).astype(np.uint8)
    return Samples(Images(pixels.reshape(-1, 1, 2, 1)), labels)


SOURCES = {
    "digits": Source(_known_digits),
    "digits_unseen": Source(_unseen_digits),
    "photo_patches": Source(_photo_patches),
    "spiral": Source(_spiral),
}
