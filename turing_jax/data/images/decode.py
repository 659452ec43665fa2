"""What a file is, which frames it holds, and a picture as stored. A frame's name is FILE[3]."""

import contextlib
import io
import mimetypes
import os
import re
import stat
import struct
from dataclasses import dataclass, field
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from PIL import Image, PngImagePlugin

from turing_jax.data.images import dicom
from turing_jax.data.images.colour import deep_colour, has_deep_colour
from turing_jax.data.images.rules import (
    MOST_ANIMATION_FRAMES,
    MOST_PAGES,
    PastLimit,
    Rules,
    check_size,
)
from turing_jax.data.images.tiff import ORIENTATION, deep_grey, pages_of, read_bands
from turing_jax.errors import missing_extra

PILLOW_FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP", "GIF", "PPM", "JPEG2000", "AVIF")
NO_VIDEO = "video is not read; docs/inspection.md has a loop over a video's frames"
# These are TIFFs to Pillow, which would read only their thumbnail.
RAW_ENDINGS = (".arw", ".cr2", ".cr3", ".dng", ".nef", ".orf", ".pef", ".raf", ".rw2", ".srw")
FRAME = r"(?is)^(.*(?<!\.np[yz]))\[([0-9]+)\]$"

BOMBS = (Image.DecompressionBombError, Image.DecompressionBombWarning)
_SAFE_LIBHEIF = (1, 23, 4)  # earlier ones overflow on a crafted file: CVE-2026-84383

_LARGE = 1_000_000  # pixels, from which a JPEG is shrunk as it decodes
# Pillow passes over the two codes by which these may name their colours.
_COLOUR_CODES = {"AVIF": (b"colrnclx(....)", ">HH"), "PNG": (b"\0\0\0\4cICP(..)", "BB")}


@dataclass(frozen=True)
class FileBytes:
    """A file's content. Nothing is ever opened by its name, which a client may have chosen."""

    content: bytes = field(repr=False)
    filename: str = ""
    frame: int | None = None


class Header(NamedTuple):
    """All that is needed of a file before it is decoded, so that one opening tells it."""

    frames: tuple[str, ...] = ("",)  # what to add to its name for each picture; nothing, if one
    patient: str = ""  # a DICOM file's PatientID
    too_large: bool = False
    pixels: int = 0  # of its first picture; 0 if only decoding tells
    fault: str = ""  # why its frames cannot be listed


def file_and_frame(name: str) -> tuple[str, int | None]:
    found = re.match(FRAME, name)
    return (found[1], int(found[2])) if found and not os.path.lexists(name) else (name, None)


def file_of(name: str | os.PathLike[str]) -> str:
    return file_and_frame(os.fspath(name))[0]


def is_video(name: str) -> bool:
    return (mimetypes.guess_type(name)[0] or "").startswith("video/")


def open_file(source: str | FileBytes) -> BinaryIO:
    name = source.filename if isinstance(source, FileBytes) else source
    if isinstance(source, str) and not stat.S_ISREG(os.stat(source).st_mode):
        raise ValueError("it is a pipe, a device or a folder, and no file")
    if name.lower().endswith(RAW_ENDINGS):
        raise ValueError("it is a camera's raw file; export it as JPEG or TIFF")
    if isinstance(source, str):
        return open(source, "rb")
    if not source.content:
        raise ValueError("it is empty")
    file = io.BytesIO(source.content)
    if name.lower().endswith(dicom.ENDINGS):
        file.name = dicom.ENDINGS[0]  # all that marks one without a preamble
    return file


def container_of(file: BinaryIO) -> str:
    """DICOM, HEIF or TIFF; "" for whatever is left to Pillow."""
    file.seek(0)
    head, named = file.read(132), str(getattr(file, "name", "")).lower().endswith(dicom.ENDINGS)
    file.seek(0)
    if head[128:] == b"DICM" or named and head[:2] in (b"\2\0", b"\10\0", b"\0\10"):
        return "DICOM"
    brands = head[8 : int.from_bytes(head[:4])] if head[4:8] == b"ftyp" else b""
    if re.match(b"he[iv]|m[is]f1", brands) and not re.search(b"avi[fs]", brands):
        return "HEIF"
    return "TIFF" if head[:4] in (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+") else ""


def open_with_pillow(file: BinaryIO | str, frame: int | None = None) -> Any:
    # Photo editors leave megabytes of XMP. Pillow's limit on all text together still holds.
    PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, 2**25)
    picture = Image.open(file, formats=PILLOW_FORMATS)
    if frame:
        picture.seek(frame)
    return picture


def open_heif(file: BinaryIO) -> Any:
    """Without registering an opener with Pillow, which would be the whole process's."""
    try:
        import pillow_heif
    except ImportError as error:
        raise ValueError(missing_extra("HEIC", "heic")) from error
    version = pillow_heif.libheif_version()
    if tuple(map(int, re.findall("[0-9]+", version)[:3])) < _SAFE_LIBHEIF:
        raise ValueError(missing_extra(f"libheif {version} is unsafe, so HEIC", "heic"))
    return pillow_heif.open_heif(file)


def _frames_in(file: BinaryIO) -> tuple[Any, int]:
    """Return their indices, and the limit on their number."""
    match container_of(file):
        case "DICOM":
            return range(dicom.count_frames(file)), MOST_PAGES
        case "HEIF":
            return range(len(open_heif(file))), MOST_ANIMATION_FRAMES
        case "TIFF":
            return pages_of(file), MOST_PAGES
    picture = open_with_pillow(file)
    if picture.format == "MPO":  # a JPEG whose further images are previews and depth maps
        return [0], 1
    count = 1
    if picture.format != "GIF":
        count = getattr(picture, "n_frames", 1)
    else:  # which states no count
        with contextlib.suppress(EOFError):
            while count <= MOST_ANIMATION_FRAMES:
                picture._seek(count, False)  # as `n_frames` does, which knows no limit
                count += 1
    return range(count), MOST_ANIMATION_FRAMES


def _sized(file: BinaryIO) -> Header:
    try:
        width, height = open_with_pillow(file).size
        check_size(width, height)
    except Exception as error:
        return Header(too_large=isinstance(error, (PastLimit, *BOMBS)))
    return Header(pixels=width * height)


def read_header(file: BinaryIO) -> Header:
    header = _sized(file)
    try:
        if container_of(file) == "DICOM":
            header = header._replace(patient=str(dicom.tags_of(file).get("PatientID", "")))
        frames, most = _frames_in(file)
    except EOFError as error:
        return header._replace(fault=str(error) or "it is cut short")
    except Exception:  # Any other fault is named when the picture is read.
        return header
    if len(frames) > most:
        return header._replace(fault=f"it has more than the limit of {most:,} frames")
    return header._replace(frames=tuple(f"[{n}]" for n in frames)) if any(frames) else header


def header_of(source: object) -> Header:
    """Of a file's name or its bytes. What names one frame, or is in memory, has no others."""
    source, frame = file_and_frame(source) if isinstance(source, str) else (source, None)
    with contextlib.suppress(OSError, ValueError):
        if isinstance(source, str | FileBytes):
            with open_file(source) as file:
                header = read_header(file)
            return header if frame is None else Header(patient=header.patient)
    return Header()


class Stored(NamedTuple):
    pixels: Image.Image | np.ndarray  # an array is (H, W, C), of 8 or 16 bits
    info: dict[Any, Any] = {}
    orientation: int = 1
    full_size: tuple[int, int] | None = None  # width and height, if it shrank as it was decoded
    ranged: bool = False  # whether the file says which values are black and white


def of_picture(picture: Image.Image, rules: Rules, deep: np.ndarray | None = None) -> Stored:
    check_size(*picture.size)
    if picture.mode == "F":
        raise ValueError("its pixels are floats, whose range is unknown; save it with 8 or 16 bits")
    if deep is None and rules.true_colours and picture.format == "TIFF":
        deep = deep_grey(picture)
    picture.load()
    if deep is None and picture.mode.startswith("I"):
        values = np.asarray(picture)
        if values.min() < 0 or values.max() > 65535:
            raise ValueError("its pixels do not fit 16 unsigned bits")
        deep = values.astype(np.uint16)[..., None]
    # Pillow turns a TIFF as it loads it, and drops the tag. Its `exif_transpose` would also write
    # the other tags anew, and fail on any that is malformed.
    orientation = picture.getexif().get(ORIENTATION, 1)
    return Stored(picture if deep is None else deep, picture.info, orientation)


def _coded_colours(file: BinaryIO, kind: str) -> dict[str, Any]:
    if kind not in _COLOUR_CODES:
        return {}
    pattern, layout = _COLOUR_CODES[kind]
    file.seek(0)
    if not (found := re.search(pattern, file.read(4096), re.S)):
        return {}
    names = ("color_primaries", "transfer_characteristics")
    return {"nclx_profile": dict(zip(names, struct.unpack(layout, found[1]), strict=True))}


def _by_pillow(file: BinaryIO, frame: int | None, least_side: int, rules: Rules) -> Stored:
    # Given a name, Pillow maps an uncompressed TIFF into memory, and scrambles a turned one.
    picture = open_with_pillow(file if rules.true_colours else file.name, frame)
    full, deep = picture.size, None
    check_size(*full)
    if least_side and picture.width * picture.height > _LARGE:
        picture.draft(None, (least_side, least_side))
    shrank = picture.size != full
    if rules.as_shown and has_deep_colour(picture):
        deep = deep_colour(picture, open_with_pillow(file, frame))
    stored = of_picture(picture, rules, deep)
    info = stored.info | _coded_colours(file, picture.format)
    return stored._replace(info=info, full_size=full if shrank else None)


def of_file(file: BinaryIO, frame: int | None, least_side: int, rules: Rules) -> Stored:
    """With `least_side`, a large JPEG may come smaller, down to that side."""
    container = container_of(file)
    if container == "DICOM":
        return Stored(dicom.read_dicom(file, frame or 0, rules), ranged=True)
    if container == "HEIF":
        images = open_heif(file)
        image = images[images.primary_index if frame is None else frame]
        check_size(*image.size)
        return Stored(image.to_pillow(), image.info)  # libheif has turned it
    if container == "TIFF" and rules.true_colours and (bands := read_bands(file, frame or 0)):
        pixels, orientation, profile = bands
        return Stored(pixels, {"icc_profile": profile}, orientation)
    return _by_pillow(file, frame, least_side, rules)
