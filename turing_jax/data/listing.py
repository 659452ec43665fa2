"""Users' pictures before they are decoded: which they are, and the part that each plays."""

import os
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from turing_jax.config import Config, fixed_size, needs_of
from turing_jax.data import cache, table_rows
from turing_jax.data.decoding import decoded
from turing_jax.data.depth import Levels, to_eight_bits, used_levels
from turing_jax.data.files import some
from turing_jax.data.images import ClassName, Images
from turing_jax.data.pictures import (
    MOST_STRETCH,
    Item,
    Preprocessing,
    Shape,
    own_size,
    read_picture,
)
from turing_jax.data.rules import LATEST, RULES, Rules
from turing_jax.data.samples import Samples
from turing_jax.data.splits import limit

_SAMPLED = 200
_LARGEST_AUTOMATIC_SIDE = {"small": 64, "imagenet": 224}
_SMALLEST_SIDE = 8
_MOST_SHRINKING = 3  # for inspection; a larger picture goes into tiles


class Entry(NamedTuple):
    item: Item
    name: str  # below the root, where there is one
    label: ClassName | None = None
    group: str = ""


class Hints(NamedTuple):
    """What settles how a folder or a table is read."""

    layout: str = "auto"
    columns: dict[str, str] = {}  # the headings of path, label, split and group
    classes: Collection[str] = frozenset()  # a saved model's, which are never taken for splits
    version: int = LATEST

    @classmethod
    def of(cls, config: Config, version: int = LATEST) -> "Hints":
        roles = ("path", "label", "split", "group")
        columns = {role: config.data[f"{role}_column"] for role in roles}
        return cls(config.data.layout, columns, version=version)


@dataclass(frozen=True)
class Listing:
    splits: dict[str, list[Entry]]  # under "train", "val" and "test"
    root: Path | None = None  # the folder or the table, where the items are its files
    remarks: list[str] = field(default_factory=list)
    passed_over: list[Path] = field(default_factory=list)  # a folder's files that are no pictures
    discarded: list[Entry] = field(default_factory=list)  # in a review

    @property
    def tables(self) -> list[Path]:
        return [
            p for p in self.passed_over if p.suffix.lower() in table_rows.ENDINGS and p.is_file()
        ]

    def describe(self) -> str:
        lines = [f"Found in {self.root}:"]
        for role, entries in self.splits.items():
            counts = Counter(entry.label for entry in entries)
            classes = [f"{name} {count}" for name, count in counts.items() if name is not None]
            title = role if len(self.splits) > 1 else "all"
            lines.append(f"  {title}: {len(entries)} pictures; {some(classes, 30) or 'no labels'}")
        lines += [f"  discarded: {len(self.discarded)} pictures"] if self.discarded else []
        lines += [f"  {remark}" for remark in self.remarks]
        if names := [os.path.relpath(path, self.root) for path in self.passed_over]:
            lines.append(f"  passed over, as no pictures: {some(names)}")
        return "\n".join(lines)

    def limited(self, most: int, most_tested: int) -> "Listing":
        def some_of(role: str, entries: list[Entry]) -> list[Entry]:
            return [
                entries[at] for at in limit(len(entries), most_tested if role == "test" else most)
            ]

        return replace(
            self, splits={role: some_of(role, each) for role, each in self.splits.items()}
        )

    def read(self, role: str, rule: Preprocessing, cached: bool = False) -> Samples | None:
        if not self.splits.get(role):
            return None
        items, names, labels, groups = map(list, zip(*self.splits[role], strict=True))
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
            root=root.parent if root and root.is_file() else root,
        )


class Survey(NamedTuple):
    """What a sample of the training pictures shows."""

    sizes: np.ndarray  # (pictures, 2)
    channels: int
    levels: Levels | None = None

    @classmethod
    def of(cls, items: list[Item], most: int = _SAMPLED, rules: Rules = RULES[LATEST]) -> "Survey":
        sizes, channels, counts = [], 1, np.zeros(2**16, np.int64)

        def counted(values: np.ndarray, _: bool) -> np.ndarray:
            counts[:] += np.bincount(values.ravel(), minlength=2**16)
            return to_eight_bits(values)

        for item in items[:: -(-len(items) // most)]:
            picture = read_picture(item, 1, rules._replace(true_colours=True), counted)
            sizes.append(own_size(picture))
            channels = max(channels, len(picture.getbands()))
        return cls(np.array(sizes), channels, used_levels(counts) if counts.any() else None)

    def model_shape(self, config: Config, rules: Rules, patch: int, listed: bool) -> Shape:
        """Files keep a size that they share only if it is small. Arrays keep any."""
        channels = 3 if config.model.pretrained else min(3, self.channels)
        if fixed := fixed_size(config):
            return (*fixed, channels)
        side, most = config.data.image_size, _LARGEST_AUTOMATIC_SIDE[config.model.stem]
        if not side and (needs := needs_of(config)).patchwise:
            shrunk = np.median(self.sizes.prod(1)) ** 0.5 / _MOST_SHRINKING
            side = patch * int(np.clip(shrunk, config.inspect.tile, needs.largest_side) // patch)
        shared = (self.sizes == self.sizes[0]).all()
        if not side and shared and (self.sizes.max() <= most or not listed):
            return (*self.sizes[0].tolist(), channels)
        side = side or min(most, int(np.median(self.sizes)))
        # The middle half's mean, so that as many upright as lying pictures give a square.
        slants = np.sort(np.log(self.sizes[:, 1] / self.sizes[:, 0]))
        slant = slants[len(slants) // 4 : len(slants) - len(slants) // 4].mean()
        if (
            not rules.proportions
            or config.data.framing != "pad"
            or np.exp(abs(slant)) <= MOST_STRETCH
        ):
            return side, side, channels
        shortest = max(patch, min(side, _SMALLEST_SIDE))
        short = max(shortest, side * np.exp(-abs(slant) / 2))
        short = patch * round(short / patch)
        long = patch * round(min(short * np.exp(abs(slant)), 2 * side**2 / short) / patch)
        return (short, long, channels) if slant > 0 else (long, short, channels)
