"""Finding pictures: below a folder, and by a path as another machine or tool wrote it."""

import functools
import mimetypes
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path, PurePath
from typing import NamedTuple
from urllib.parse import unquote

from PIL import Image

from turing_jax.data.classes import composed, folded
from turing_jax.data.discovery.masks import PathParts, masks_among
from turing_jax.data.images import decode, dicom
from turing_jax.data.images.rules import DEEPEST_FOLDER
from turing_jax.errors import TuringError, counted, some, warn

SPLITS = ("train", "val", "test")
# Where several folders could play a role, the earlier word wins.
_WORDS = {
    "train": ("training", "train"),
    "val": ("validation", "valid", "val", "validate", "dev"),
    "test": ("testing", "test", "evaluation", "eval"),
    "unused": ("pred", "predict", "prediction", "unlabeled", "unlabelled", "groundtruth"),
}
_FILLER = "(?:set|split|data|dataset|images?|imgs?|seg)*"


EXACT, WITH_FILLER, LOOSE = range(3)  # as `train` is; `Train Set` and `seg_train`; `cats_train`

ENDINGS = (
    *".jpg .jpeg .jpe .jfif .png .bmp .tif .tiff .webp .gif .ppm .pgm .pbm .jp2 .avif".split(),
    *(".heic", ".heif", *dicom.ENDINGS),
)
TABLE_ENDINGS = (".csv", ".tsv", ".jsonl")
_CLUTTER = (
    "__MACOSX",
    "__pycache__",
    "@eaDir",
    "$RECYCLE.BIN",
    "Thumbs.db",
    "desktop.ini",
    "DICOMDIR",
)


class Suggestion(NamedTuple):
    """The better one sorts first."""

    match: int
    rank: int  # of its word
    role: str


@functools.lru_cache(2**16)
def suggested_by(name: str, loosely: bool = False) -> Suggestion | None:
    words = [word.lower() for word in re.findall("[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]
    for role, stems in _WORDS.items():
        for rank, stem in enumerate(stems):
            if re.fullmatch(_FILLER + stem + _FILLER, re.sub(r"[\W\d_]", "", name.lower())):
                return Suggestion(EXACT if name.lower() == stem else WITH_FILLER, rank, role)
            if loosely and stem in words:
                return Suggestion(LOOSE, 0, role)
    return None


def role_of(name: str, loosely: bool = False) -> str:
    """The role that a name suggests, or "". `test_tube` suggests one only `loosely`."""
    suggestion = suggested_by(name, loosely)
    return suggestion.role if suggestion else ""


def is_clutter(name: str) -> bool:
    """What operating systems and notebooks leave in folders."""
    return name.startswith(".") or name in _CLUTTER


def _is_picture(path: str) -> bool:
    """By its ending, so that a damaged picture is named; or else by its first bytes."""
    if path.lower().endswith(ENDINGS):
        return True
    try:
        with decode.open_file(path) as file:
            return bool(decode.container_of(file) or decode.open_with_pillow(file))
    except Exception as error:  # Whatever it is, it is passed over and counted.
        return isinstance(error, Image.DecompressionBombError)


def find_pictures(
    folder: Path, others: list[str] | None = None, faults: dict[str, str] | None = None
) -> Iterator[str]:
    """Yield the pictures below it, in a fixed order. `others` receives the other files.

    A folder that cannot be entered is an error, unless `faults` is there to receive it.
    """
    seen, top = set(), len(folder.parts)

    def fail(path: str, cause: str) -> None:
        if faults is None:
            raise TuringError(f"cannot read {path}: {cause}")
        faults[path] = f"cannot read {path}: {cause}"

    walk = os.walk(folder, onerror=lambda e: fail(e.filename, str(e.strerror)), followlinks=True)
    for parent, folders, files in walk:
        if len(Path(parent).parts) - top > DEEPEST_FOLDER:
            fail(parent, f"it lies deeper than the limit of {DEEPEST_FOLDER} folders")
            folders.clear()
            continue
        seen.add(os.path.realpath(parent))
        folders[:] = [
            name
            for name in sorted(folders)
            if not is_clutter(name) and os.path.realpath(os.path.join(parent, name)) not in seen
        ]
        for path in (os.path.join(parent, name) for name in sorted(files) if not is_clutter(name)):
            if _is_picture(path):
                yield path
            elif others is not None:
                others.append(path)


def is_unreadable_picture(path: str) -> bool:
    """Of a file that `find_pictures` passed over."""
    kind = mimetypes.guess_type(path)[0] or ""
    return kind.startswith("image/") or path.lower().endswith(decode.RAW_ENDINGS)


def no_pictures(folder: Path, others: Iterable[str]) -> TuringError:
    hint = f"; {decode.NO_VIDEO}" if any(map(decode.is_video, others)) else ""
    return TuringError(f"{folder} holds no pictures{hint}")


def warn_of_unread(others: Iterable[str]) -> None:
    """Name the files that were passed over, and yet may be pictures."""
    if unread := [path for path in others if is_unreadable_picture(path) or not Path(path).suffix]:
        files = counted(len(unread), "file[s] [is|are]")
        warn(f"{files} in no format that can be read: {some(unread)}")


def _readings(value: str) -> list[str]:
    """As it is; as an address; and without the prefix that Label Studio gives an upload."""
    value = value.replace("\\", "/")
    address = unquote(re.sub(r"(?i)^.*\?d=", "", value).partition("?")[0])
    if upload := re.search("(?i)/upload/[0-9]+/([^/]+)$", address):
        return [upload[1], re.sub("(?i)^[0-9a-f]{8}-", "", upload[1])]
    return [value] if address == value else [value, address]


def has_a_pictures_ending(value: str) -> bool:
    return any(decode.file_of(reading).lower().endswith(ENDINGS) for reading in _readings(value))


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
        if os.path.isfile(decode.file_of(path)):
            return [path]
        found = next(filter(None, map(self._by_ending, _readings(value))), [])
        if len(found) > 1 and role:
            found = [p for p in found if any(role_of(n) == role for n in p[:-1])] or found
        return [os.path.join(self.root, *parts) for parts in found]
