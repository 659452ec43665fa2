"""Users' pictures before they are decoded: which they are, and the part that each plays."""

import math
import os
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from PIL import Image

from turing_jax.config import PATCHES, Config, fixed_size
from turing_jax.data import cache
from turing_jax.data.arrays import as_pixels, read_numpy
from turing_jax.data.cache import decoded
from turing_jax.data.classes import composed
from turing_jax.data.discovery import files
from turing_jax.data.images.colour import Levels, to_eight_bits, used_levels
from turing_jax.data.images.decode import FileBytes, Header, header_of, read_header
from turing_jax.data.images.preprocess import (
    MOST_STRETCH,
    Item,
    Preprocessing,
    Shape,
    name_of,
    own_size,
    read_picture,
)
from turing_jax.data.images.rules import NEW_RULES, Rules
from turing_jax.data.samples import ClassName, Images, Samples
from turing_jax.errors import TuringError, counted, some
from turing_jax.grouping import limit

_SURVEYED = 200  # training pictures, which decide the model's size and channels
_LARGEST_AUTOMATIC_SIDE = {"small": 64, "imagenet": 224}
_SMALLEST_SIDE = 8

_MOST_OBLONG = 12  # times the model's proportions; a flatter array is a table of images
_BYTES = bytes, bytearray, memoryview


class Entry(NamedTuple):
    """A picture's file or frame, or a picture in memory."""

    item: Item
    name: str  # below the root, where there is one
    label: ClassName | None = None
    group: str = ""
    header: Header | None = None  # once its file has been opened
    error: str = ""  # why it cannot be read, if that is known already
    sampled: bool = False  # whether a review counts it in the traffic's random sample
    rechecked: bool = False  # whether its label was doubted, and a review has settled it

    def folders(self) -> str:
        """Those below its class's folder, or else all on its path, but for the splits' own."""
        parts = [part for part in composed(self.name).split("/")[:-1] if not files.role_of(part)]
        return "/".join(parts[parts.index(self.label) + 1 :] if self.label in parts else parts)

    def frames(self) -> list["Entry"]:
        """An entry for each picture in its file, or one with the error."""
        header, item = self.header or header_of(self.item), self.item
        if header.fault:
            error = f"cannot read {name_of(item) or 'the picture'}: {header.fault}"
            return [self._replace(error=error)]

        def frame(mark: str) -> Item:
            if isinstance(item, FileBytes):
                return replace(item, frame=int(mark[1:-1]))
            return f"{item}{mark}"

        return [
            self._replace(item=frame(mark) if mark else item, name=self.name + mark, header=header)
            for mark in header.frames
        ]


def readable(entries: Iterable[Entry]) -> list[Entry]:
    """Where every picture is needed, the first that is missing is an error."""
    entries = list(entries)
    if errors := [entry.error for entry in entries if entry.error]:
        raise TuringError(errors[0])
    return entries


class Hints(NamedTuple):
    """What settles how a folder or a table is read."""

    layout: str = "auto"
    columns: dict[str, str] = {}  # the headings of path, label, split and group
    classes: Collection[str] = frozenset()  # a saved model's, which are never taken for splits
    inspects: bool = False  # then a folder may hold several products

    @classmethod
    def of(cls, config: Config) -> "Hints":
        roles = ("path", "label", "split", "group")
        columns = {role: config.data[f"{role}_column"] for role in roles}
        return cls(config.data.layout, columns, inspects=config.method == PATCHES)


@dataclass(frozen=True)
class Listing:
    splits: dict[str, list[Entry]]  # under "train", "val" and "test"
    root: Path | None = None  # the folder or the table, where the items are its files
    remarks: list[str] = field(default_factory=list)
    passed_over: list[Path] = field(default_factory=list)  # a folder's files that are no pictures
    discarded: list[Entry] = field(default_factory=list)  # in a review
    survey: "Survey | None" = None  # of the training pictures

    @property
    def tables(self) -> list[Path]:
        return [
            p for p in self.passed_over if p.suffix.lower() in files.TABLE_ENDINGS and p.is_file()
        ]

    def describe(self) -> str:
        lines = [f"Found in {self.root}:"]
        for role, entries in self.splits.items():
            counts = Counter(entry.label for entry in entries)
            classes = [f"{name} {count}" for name, count in counts.items() if name is not None]
            title = role if len(self.splits) > 1 else "all"
            count = counted(len(entries), "picture[s]")
            lines.append(f"  {title}: {count}; {some(classes, 30) or 'no labels'}")
        lines += [f"  discarded: {len(self.discarded)}"] if self.discarded else []
        lines += [f"  {remark}" for remark in self.remarks]
        if names := [os.path.relpath(path, self.root) for path in self.passed_over]:
            lines.append(f"  passed over, as no pictures: {some(names)}")
        return "\n".join(lines)

    def limited(self, most: int, most_tested: int) -> "Listing":
        splits = {}
        for role, entries in self.splits.items():
            rows = limit(len(entries), most_tested if role == "test" else most)
            splits[role] = [entries[row] for row in rows]
        return replace(self, splits=splits)

    def surveyed(self, rules: Rules = NEW_RULES, most: int = _SURVEYED) -> "Listing":
        """Look at some training pictures, and keep their headers while their files are open."""
        if not (train := list(self.splits.get("train", ()))):
            return self
        sizes, channels, counts = [], 1, np.zeros(2**16, np.int64)

        def counted(values: np.ndarray, _: bool) -> np.ndarray:
            counts[:] += np.bincount(values.ravel(), minlength=2**16)
            return to_eight_bits(values)

        def keep_header(row: int, file: BinaryIO) -> None:
            train[row] = train[row]._replace(header=train[row].header or read_header(file))

        rules = rules._replace(true_colours=True)
        for row in range(0, len(train), math.ceil(len(train) / most)):
            picture = read_picture(train[row].item, 1, rules, counted, partial(keep_header, row))
            sizes.append(own_size(picture))
            channels = max(channels, len(picture.getbands()))
        levels = used_levels(counts) if counts.any() else None
        survey = Survey(np.array(sizes), channels, levels, len({each.label for each in train}))
        return replace(self, splits=self.splits | {"train": train}, survey=survey)

    def frame_by_frame(self) -> "Listing":
        splits = {
            role: readable(frame for entry in entries for frame in entry.frames())
            for role, entries in self.splits.items()
        }
        if not (more := sum(map(len, splits.values())) - sum(map(len, self.splits.values()))):
            return replace(self, splits=splits)
        remark = f"files of several frames add {more} pictures; each is a group"
        return replace(self, splits=splits, remarks=[*self.remarks, remark], survey=None)

    def read(self, role: str, rule: Preprocessing, cached: bool = False) -> Samples | None:
        if not (entries := self.splits.get(role)):
            return None
        items, names, labels, groups, *_ = map(list, zip(*entries, strict=True))
        headers = [entry.header or header_of(entry.item) for entry in entries]
        for item, header in zip(items, headers, strict=True):
            if header.too_large:
                rule(item)  # refuses it, before time is spent on the others
        root = self.root and self.root.absolute()
        pixels, sizes = (
            cache.pictures((root, role), items, rule) if root and cached else decoded(items, rule)
        )
        return Samples(
            Images(pixels),
            None if None in labels else np.array(labels),
            np.array(names) if all(names) else None,
            np.array(groups, str),
            sizes=sizes,
            patients=np.array([header.patient for header in headers], str),
            folders=np.array([entry.folders() for entry in entries], str),
            sampled=np.array([entry.sampled for entry in entries]),
            rechecked=np.array([entry.rechecked for entry in entries]),
            root=root.parent if root and root.is_file() else root,
        )


class Survey(NamedTuple):
    """What a sample of the training pictures shows."""

    sizes: np.ndarray  # (pictures, 2)
    channels: int
    levels: Levels | None = None
    labels: int = 1  # distinct ones, in the whole training split

    def model_shape(
        self, config: Config, side: int, rules: Rules, patch: int, listed: bool
    ) -> Shape:
        """Files keep a size that they share only if it is small. Arrays keep any.

        `side` is that of a square with the wanted area, or 0 to go by the pictures.
        """
        channels = 3 if config.model.pretrained else min(3, self.channels)
        if fixed := fixed_size(config):
            return (*fixed, channels)
        most = _LARGEST_AUTOMATIC_SIDE[config.model.stem]
        shared = (self.sizes == self.sizes[0]).all()
        if not side and shared and (self.sizes.max() <= most or not listed):
            return (*self.sizes[0].tolist(), channels)
        side = side or min(most, int(np.median(self.sizes)))
        # The middle half's mean, so that as many upright as lying pictures give a square.
        slants = np.sort(np.log(self.sizes[:, 1] / self.sizes[:, 0]))
        slant = slants[len(slants) // 4 : len(slants) - len(slants) // 4].mean()
        pads = rules.proportions and config.data.framing == "pad"
        if not pads or np.exp(abs(slant)) <= MOST_STRETCH:
            return side, side, channels
        shortest = max(patch, min(side, _SMALLEST_SIDE))
        short = max(shortest, side * np.exp(-abs(slant) / 2))
        short = patch * round(short / patch)
        long = patch * round(min(short * np.exp(abs(slant)), 2 * side**2 / short) / patch)
        return (short, long, channels) if slant > 0 else (long, short, channels)


def is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def _in_folder(folder: Path) -> Iterator[Entry]:
    """Whatever is meant as a picture gets an entry, if only for its error."""
    others: list[str] = []
    faults: dict[str, str] = {}
    path = None
    for path in files.find_pictures(folder, others, faults):
        yield from Entry(path, path).frames()
    unreadable = list(filter(files.is_unreadable_picture, others))
    if not (path or unreadable or faults):
        raise files.no_pictures(folder, others)
    yield from (Entry(path, path) for path in unreadable)
    yield from (Entry(path, path, error=cause) for path, cause in faults.items())
    files.warn_of_unread(path for path in others if not files.is_unreadable_picture(path))


def list_inputs(paths: Iterable[str | os.PathLike[str]], deep: bool = False) -> Iterator[Entry]:
    """Expand files, folders, .npy arrays and the test images of .npz files."""
    for path in (Path(os.path.expanduser(each)) for each in paths):
        try:
            if path.is_dir():
                yield from _in_folder(path)
            elif path.suffix.lower() in (".npy", ".npz"):
                array = read_numpy(path, ("test_images",))
                if isinstance(array, dict) and not array:
                    raise TuringError(f"{path} has no array called test_images")
                array = array["test_images"] if isinstance(array, dict) else array
                pixels = np.asarray(as_pixels(array, str(path), deep))
                yield from (Entry(image, f"{path}[{row}]") for row, image in enumerate(pixels))
            else:
                yield from Entry(str(path), str(path)).frames()
        except (TuringError, OSError) as error:
            yield Entry(str(path), str(path), error=str(error))


def _unambiguous(array: np.ndarray, shape: Shape) -> np.ndarray:
    """Use the model's shape to settle what an array of two or three axes holds."""
    height, width, channels = shape
    if array.ndim == 2 and array.shape != (height, width):
        oblong = array.shape[1] > _MOST_OBLONG * array.shape[0] * width / height
        if oblong or array.shape[1] in (height * width, height * width * channels):
            raise TuringError(
                f"the array has shape {array.shape}, which looks like flattened images; "
                "reshape it to (N, H, W), or give one image as [x]"
            )
    if array.ndim == 3 and len(array) == channels == 3 and array.shape[-1] > 4:
        raise TuringError(
            f"the array has shape {array.shape}: for one channel-first image use "
            "x.transpose(1, 2, 0), and for three grey ones x[..., None]"
        )
    return array[..., None] if array.ndim == 3 and array.shape[1:] == (height, width) else array


def is_array(images: Any) -> bool:
    """Whether this is one array of pixels, and not pictures or paths one by one."""
    if isinstance(images, Image.Image) or not hasattr(images, "__array__"):
        return False
    return np.asanyarray(images).dtype.kind not in "USO"


def as_inputs(images: Any, shape: Shape | None = None, deep: bool = False) -> Iterator[Entry]:
    """Take an array, or any mix of arrays, opened pictures, files, their bytes and folders."""
    if is_array(images):
        array = np.asanyarray(images)
        pixels = as_pixels(_unambiguous(array, shape) if shape else array, "the array", deep)
        yield from (Entry(image, "") for image in np.asarray(pixels))
        return
    alone = is_path(images) or isinstance(images, (Image.Image, *_BYTES))
    for one in [images] if alone else images:
        if isinstance(one, Entry):
            yield one
        elif is_path(one):
            yield from list_inputs([one], deep)
        elif isinstance(one, (FileBytes, *_BYTES)):
            file = one if isinstance(one, FileBytes) else FileBytes(bytes(one))
            yield from Entry(file, file.filename).frames()
        elif isinstance(one, Image.Image):
            yield Entry(one, name_of(one))
        else:
            pixels = np.asarray(one)
            pixels = pixels[..., None] if pixels.ndim == 2 else pixels
            yield Entry(as_pixels(pixels[None], "an image", deep)[0], "")


def files_in(paths: Iterable[str]) -> Iterator[str]:
    """Those named, and the pictures below them. A folder's faults are named when it is read."""
    for path in map(os.path.expanduser, paths):
        yield from files.find_pictures(Path(path), faults={}) if os.path.isdir(path) else [path]


def count_inputs(paths: Iterable[str]) -> int | None:
    """None if some are arrays, whose rows are not known until they are read."""
    arrays = [path.lower().endswith((".npy", ".npz")) for path in files_in(paths)]
    return None if any(arrays) else len(arrays)
