"""From a path as another machine or a labelling tool wrote it, to the picture here."""

import os
import re
from collections import defaultdict
from functools import cached_property
from pathlib import Path, PurePath
from urllib.parse import unquote

from turing_jax.data.files import ENDINGS, find_pictures
from turing_jax.data.images.decode import file_of
from turing_jax.data.masks import PathParts, masks_among
from turing_jax.data.roles import role_of
from turing_jax.data.spellings import composed, folded


def _readings(value: str) -> list[str]:
    """As it is; as an address; and without the prefix that Label Studio gives an upload."""
    value = value.replace("\\", "/")
    address = unquote(re.sub(r"(?i)^.*\?d=", "", value).partition("?")[0])
    if upload := re.search("(?i)/upload/[0-9]+/([^/]+)$", address):
        return [upload[1], re.sub("(?i)^[0-9a-f]{8}-", "", upload[1])]
    return [value] if address == value else [value, address]


def has_a_pictures_ending(value: str) -> bool:
    return any(file_of(reading).lower().endswith(ENDINGS) for reading in _readings(value))


class Locator:
    """The pictures below a table's folder, by every ending of their paths."""

    def __init__(self, root: Path) -> None:
        self.root = root

    @cached_property
    def _pictures(self) -> list[PathParts]:
        paths = find_pictures(self.root, faults={})
        pictures = [Path(path).relative_to(self.root).parts for path in paths]
        masks = masks_among(self.root, pictures)
        return [parts for parts in pictures if parts not in masks]

    @cached_property
    def _folders(self) -> set[str]:
        return {folded(name) for parts in self._pictures for name in parts[:-1]}

    @cached_property
    def _index(self) -> dict[PathParts, list[PathParts]]:
        index = defaultdict(list)
        for parts in self._pictures:
            above = tuple(map(folded, parts[:-1]))
            for name in {folded(parts[-1]), folded(PurePath(parts[-1]).stem)}:
                for start in range(len(parts)):
                    index[(*above[start:], name)].append(parts)
        return dict(index)

    def _by_ending(self, value: str) -> list[PathParts]:
        names = [name for name in value.split("/") if name not in ("", ".", "..")]
        wanted = tuple(map(folded, names))
        start = next((at for at in range(len(wanted)) if wanted[at:] in self._index), None)
        if start is None:
            return []
        found, ending = self._index[wanted[start:]], composed("/".join(names[start:]))
        whole = [parts for parts in found if len(parts) == len(wanted) - start]
        above = wanted[start - 1] if start else ""
        elsewhere = above in self._folders or not whole and role_of(above)
        if elsewhere and not (whole and above == folded(self.root.absolute().name)):
            return []  # cat/1.png is missing, and must not be taken for dog/1.png
        found = whole or found
        return [parts for parts in found if ending in composed("/".join(parts))] or found

    def find(self, value: str, role: str = "") -> list[str]:
        """The files with the longest ending of this path; of several, those in the `role` split."""
        path = os.path.join(self.root, os.path.expanduser(value.replace("\\", "/")))
        if os.path.isfile(file_of(path)):
            return [path]
        found = next(filter(None, map(self._by_ending, _readings(value))), [])
        if len(found) > 1 and role:
            found = [p for p in found if any(role_of(n) == role for n in p[:-1])] or found
        return [os.path.join(self.root, *parts) for parts in found]
