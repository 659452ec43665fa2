"""Finding the pictures below a folder."""

import mimetypes
import os
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path

from PIL import Image

from turing_jax.data.images import dicom
from turing_jax.data.images.decode import RAW_ENDINGS, container_of, open_file, open_with_pillow
from turing_jax.data.images.rules import DEEPEST_FOLDER
from turing_jax.errors import TuringError, some

ENDINGS = (
    *".jpg .jpeg .jpe .jfif .png .bmp .tif .tiff .webp .gif .ppm .pgm .pbm .jp2 .avif".split(),
    *(".heic", ".heif", *dicom.ENDINGS),
)
_CLUTTER = (
    "__MACOSX",
    "__pycache__",
    "@eaDir",
    "$RECYCLE.BIN",
    "Thumbs.db",
    "desktop.ini",
    "DICOMDIR",
)


def is_clutter(name: str) -> bool:
    """What operating systems and notebooks leave in folders."""
    return name.startswith(".") or name in _CLUTTER


def _is_picture(path: str) -> bool:
    """By its ending, so that a damaged picture is named; or else by its first bytes."""
    if path.lower().endswith(ENDINGS):
        return True
    try:
        with open_file(path) as file:
            return bool(container_of(file) or open_with_pillow(file))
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
    return kind.startswith("image/") or path.lower().endswith(RAW_ENDINGS)


def warn_of_unread(others: Iterable[str]) -> None:
    """Name the files that were passed over, and yet may be pictures."""
    if unread := [path for path in others if is_unreadable_picture(path) or not Path(path).suffix]:
        message = f"{len(unread)} files are in no format that can be read: {some(unread)}"
        warnings.warn(message, stacklevel=2)
