"""The five labelled sets of benchmarks/ablation.py, each with changed copies of some pictures."""

import argparse
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageEnhance

from benchmarks.photo_changes import Change, blurred, exposed, noisy, resaved
from benchmarks.photos import Bench, Set, joined
from turing_jax.config import Config
from turing_jax.data.images.preprocess import read_picture
from turing_jax.runtime.process import Parser, tune

_CHANGED = 120  # pictures of each set
# Half are of kinds that fitted gates are not fitted on.
_HARMLESS: tuple[Change, ...] = (
    partial(resaved, quality=60),
    partial(exposed, factor=1.1),
    lambda picture: ImageEnhance.Sharpness(picture).enhance(1.5),
    lambda picture: ImageEnhance.Color(picture).enhance(0.8),
)
_RUINOUS: tuple[Change, ...] = (
    partial(noisy, levels=40),
    partial(exposed, factor=0.1),
    partial(exposed, factor=5),
    partial(resaved, quality=3),
    lambda picture: picture.reduce(14).resize(picture.size, Image.Resampling.NEAREST),
)
_BLUR, _BLUR_IF_ENLARGED = 5, 12  # in the model's pixels; the second is 1.5 of a 28-pixel picture's


class Case(NamedTuple):
    name: str
    bench: Bench
    pictures: Set
    strays: Set | None  # without any, a third of the classes are kept out of training
    changed_rows: np.ndarray
    harmless: list[Set]  # each has a copy of those rows
    ruined: list[Set]


def _case(name: str, bench: Bench, pictures: Set, strays: Set | None, blur: int) -> Case:
    rows = np.random.default_rng(0).permutation(len(pictures.labels))[:_CHANGED]

    def copies(change: Change) -> Set:
        changed = (change(Image.fromarray(pixels)) for pixels in pictures.pixels[rows])
        return bench.of(changed, pictures.labels[rows])

    ruinous: tuple[Change, ...] = (partial(blurred, radius=blur), *_RUINOUS)
    harmless = list(map(copies, _HARMLESS))
    return Case(name, bench, pictures, strays, rows, harmless, list(map(copies, ruinous)))


def _parts(bench: Bench, folder: Path, good: bool) -> Set:
    """Each inspection set is a class."""
    sets = []
    for label, product in enumerate(sorted(folder.glob("*/"))):
        paths = sorted(path for split in ("train", "test") for path in product.glob(f"{split}/*/*"))
        paths = [path for path in paths if (path.parent.name == "good") == good]
        sets.append(bench.of((read_picture(str(path)) for path in paths), [label] * len(paths)))
    return joined(sets)


def start(name: str, description: str) -> argparse.Namespace:
    """Read the flags that both ablations take, and set up the process."""
    parser = Parser(name, description)
    parser.add_argument("waste", type=Path)
    parser.add_argument("inspection", type=Path, help="a folder of sets in MVTec's layout")
    parser.add_argument("--splits", type=int, default=5)
    flags = parser.parse_args()
    warnings.simplefilter("ignore")
    tune(device_per_core=False)
    return flags


def cases(waste: Path, inspection: Path, config: Config) -> Iterator[Case]:
    bench = Bench(waste, config)
    yield _case("waste", bench, joined([bench.train, bench.test]), None, _BLUR)
    bench = Bench(waste, config, square=True)
    yield _case(
        "CIFAR-10", bench, bench.published("cifar10", "train", 1500), None, _BLUR_IF_ENLARGED
    )
    retina, breast = (bench.published(f"{n}mnist", "train", 1080) for n in ("retina", "breast"))
    yield _case("retina", bench, retina, None, _BLUR_IF_ENLARGED)
    yield _case("breast", bench, breast, retina.select(slice(200)), _BLUR_IF_ENLARGED)
    good, defective = (_parts(bench, inspection, good) for good in (True, False))
    yield _case("parts", bench, good, defective, _BLUR)
