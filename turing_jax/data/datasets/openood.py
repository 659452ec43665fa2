"""OpenOOD's image lists (Zhang et al. 2023): a folder of train_NAME.txt, test_NAME.txt and more."""

import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from turing_jax.data.discovery.files import SPLITS
from turing_jax.data.discovery.manifest import Entry, Listing
from turing_jax.errors import TuringError, some

_FAR_FROM_CIFAR = ("mnist", "svhn", "texture", "places365")
_OF_IMAGENET = {"near": ("ssb_hard", "ninco"), "far": ("inaturalist", "textures", "openimage_o")}
# The OOD sets of each benchmark in version 1.5.
GROUPS: dict[str, dict[str, tuple[str, ...]]] = {
    "cifar10": {"near": ("cifar100", "tin"), "far": _FAR_FROM_CIFAR},
    "cifar100": {"near": ("cifar10", "tin"), "far": _FAR_FROM_CIFAR},
    "imagenet200": _OF_IMAGENET,
    "imagenet": _OF_IMAGENET,
}
_CLASSES = {"cifar10": 10, "cifar100": 100, "imagenet200": 200}
_OF_IMAGES = ("images_classic", "images_largescale")
_LINE = re.compile(r"(.+?)\s+(-?[0-9]{1,9})")


def _training_lists(folder: Path) -> list[Path]:
    """In the folder itself, or where OpenOOD's download puts them."""
    patterns = "train_*.txt", "benchmark_imglist/*/train_*.txt"
    found = [path for pattern in patterns for path in sorted(folder.glob(pattern))]
    return [path for path in found if _sibling(path, "test").is_file()]


def _sibling(training: Path, role: str) -> Path:
    return training.with_name(role + training.name.removeprefix("train"))


def _names_pictures(path: Path) -> bool:
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        return bool(re.search(r"(?m)\.[A-Za-z]{3,4}\s+[0-9]+\s*$", file.read(10_000)))


def has_lists(folder: Path) -> bool:
    """Beside class folders, only the lists of a known benchmark count."""
    found, names = _training_lists(folder), {path.name for path in folder.glob("[!.]*/")}
    if any(_benchmark(path) in GROUPS or path.parent != folder for path in found):
        return True
    return bool(found) and names <= {*_OF_IMAGES} and (bool(names) or _names_pictures(found[0]))


def _benchmark(training: Path) -> str:
    return training.stem.removeprefix("train_")


def _training_list(folder: Path) -> Path:
    first, *others = found = _training_lists(folder)
    if others:
        names = some([os.path.relpath(path, folder) for path in found])
        raise TuringError(
            f"{folder} has the lists of several benchmarks ({names}); give a folder with one"
        )
    return first


def groups_of(folder: Path) -> dict[str, tuple[str, ...]]:
    """The near and the far sets; nothing, if the benchmark is not one of OpenOOD's."""
    return GROUPS.get(_benchmark(_training_list(folder)), {})


def check_columns(folder: Path, labels: set[Any], columns: int) -> None:
    """A benchmark numbers its own classes from 0, and those are not a larger classifier's first."""
    name = _benchmark(_training_list(folder))
    count = _CLASSES.get(name, columns)
    of_another = columns != count if name == "imagenet200" else columns > count
    if of_another and max(labels) < count:
        raise TuringError(
            f"the lists of {name} number their {count} classes from 0, and the classifier has "
            f"{columns}; write its numbers into them, or use one that was trained on {name}"
        )


def framed(reader: Any, folder: Path) -> Any:
    """As OpenOOD resizes and crops. Margins would mark the OOD pictures, and only those."""
    name, side = _benchmark(_training_list(folder)), min(reader.shape[:2])
    if name not in GROUPS or reader.framing != "pad" or reader.mirror:
        return reader
    short = side * 256 // 224 if name.startswith("imagenet") else side
    return replace(reader, shape=(side, side, reader.shape[2]), framing="crop", short_side=short)


def _images_folder(path: Path, first: str) -> Path:
    homes = path.absolute().parents[:3]
    places = [home / name for home in homes for name in ("", *_OF_IMAGES)]
    for place in places:
        if (place / first).is_file():
            return place
    raise TuringError(
        f"{path} names {first}, which is not in its folder or the two above it, nor in an "
        "images_classic or images_largescale of theirs"
    )


def _entries(path: Path, root: Path) -> list[Entry]:
    rows = []
    text = path.read_text(encoding="utf-8-sig", errors="surrogateescape")
    for number, line in enumerate(map(str.strip, text.splitlines()), 1):
        if line and not (row := _LINE.fullmatch(line)):
            raise TuringError(f"{path}, line {number}: it must be a picture's path and a number")
        rows += [(row[1], int(row[2]))] if line and row else []
    if not rows:
        raise TuringError(f"{path} names no pictures")
    folder = _images_folder(path, rows[0][0])
    below = os.path.relpath(folder.resolve(), root.resolve())
    return [
        Entry(os.path.join(folder, name), os.path.normpath(os.path.join(below, name)), label)
        for name, label in rows
    ]


def ood_lists(folder: Path) -> dict[str, Path]:
    """Of a known benchmark, its near and far sets. Of another, every further test list."""
    training = _training_list(folder)
    lists = sorted(training.parent.glob("test_*.txt"))
    found = {path.stem.removeprefix("test_"): path for path in lists}
    wanted = [name for names in groups_of(folder).values() for name in names] or found
    return {n: found[n] for n in wanted if n in found and found[n] != _sibling(training, "test")}


def read_lists(folder: Path) -> Listing:
    training = _training_list(folder)
    lists = {role: path for role in SPLITS if (path := _sibling(training, role)).is_file()}
    remarks = [f"OpenOOD's lists; OOD sets: {', '.join(ood_lists(folder)) or 'none'}"]
    return Listing({role: _entries(path, folder) for role, path in lists.items()}, folder, remarks)


def read_ood_list(path: Path) -> Listing:
    unlabelled = [each._replace(label=None) for each in _entries(path, path.parent)]
    return Listing({"test": unlabelled}, path.parent)
