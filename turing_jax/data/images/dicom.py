"""DICOM files, through pydicom's own pixel pipeline."""

import importlib.util
from typing import Any, BinaryIO

import numpy as np

from turing_jax.data.images.colour import stretched
from turing_jax.data.images.rules import Rules, check_size
from turing_jax.errors import missing_extra

ENDINGS = (".dcm", ".dicom")


def tags_of(file: BinaryIO) -> Any:
    try:
        from pydicom import dcmread
    except ImportError as error:
        raise ValueError(missing_extra("DICOM", "dicom")) from error
    file.seek(0)
    return dcmread(file, stop_before_pixels=True, force=True)


def count_frames(file: BinaryIO) -> int:
    return int(tags_of(file).get("NumberOfFrames") or 1)


def _stored_values(file: BinaryIO, header: Any, frame: int) -> np.ndarray:
    from pydicom import dcmread, pixels

    syntax = header.file_meta.get("TransferSyntaxUID")
    if not syntax:
        raise ValueError("it does not state how its pixels are encoded (no TransferSyntaxUID)")
    file.seek(0)
    try:
        # Reading it whole forgives more, but would be done again for each frame.
        whole = syntax.is_deflated or int(header.get("NumberOfFrames") or 1) == 1
        return pixels.pixel_array(dcmread(file, force=True) if whole else file, index=frame)
    except ValueError as error:
        raise ValueError(f"its header or its pixels are damaged: {error}") from error
    except RuntimeError as error:
        if isinstance(error, NotImplementedError) or importlib.util.find_spec("pylibjpeg"):
            raise
        raise ValueError(missing_extra(f"its compression, {syntax.name},", "codecs")) from error


def _shown(values: np.ndarray, header: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return grey values as a viewer shows them, and those that are black and white."""
    from pydicom import pixels

    rescaled = pixels.apply_modality_lut(values, header)
    if header.get("VOILUTSequence"):
        entries, first, bits = header.VOILUTSequence[0].LUTDescriptor
        inside = np.round(rescaled).astype(int).clip(first, first + (entries or 2**16) - 1)
        return pixels.apply_voi_lut(inside, header), np.array([0, 2**bits - 1])
    if header.get("WindowWidth") and header.get("WindowCenter") is not None:
        with np.errstate(over="ignore"):
            ends = pixels.apply_voi_lut(np.array([-np.inf, np.inf]), header)
            return pixels.apply_voi_lut(rescaled, header), ends
    if values.itemsize == 1:
        return rescaled, np.sort(pixels.apply_modality_lut(_stored_range(header), header))
    least = np.nanmin(rescaled)
    return rescaled, np.array([least, max(np.nanmax(rescaled), np.nextafter(least, np.inf))])


def _stored_range(header: Any) -> np.ndarray:
    bits = header.BitsStored
    return np.array([0, 2**bits - 1]) - header.PixelRepresentation * 2 ** (bits - 1)


def _linearly_windowed(values: np.ndarray, header: Any) -> tuple[np.ndarray, np.ndarray]:
    """`_shown`, without the rule `as_shown`."""
    from pydicom import pixels

    if not header.get("WindowWidth"):
        return values, _stored_range(header)
    centre, width = (float(np.ravel(v)[0]) for v in (header.WindowCenter, header.WindowWidth))
    ends = np.array([centre - width / 2, centre + width / 2 - 1])
    return pixels.apply_modality_lut(values, header), ends


def read_dicom(file: BinaryIO, frame: int, rules: Rules) -> np.ndarray:
    """Return (H, W, C), of 8 or 16 bits."""
    header = tags_of(file)
    from pydicom import pixels

    if not header.get("Rows") or not header.get("Columns"):
        kind = getattr(header.get("SOPClassUID"), "name", "of no stated kind")
        raise ValueError(f"it is a DICOM file that holds no picture ({kind})")
    check_size(header.Columns, header.Rows)
    values = _stored_values(file, header, frame)
    if header.PhotometricInterpretation == "PALETTE COLOR":
        colours = pixels.apply_color_lut(values, header)
        if not rules.as_shown or colours.itemsize == 1:
            return colours
        # Some 16-bit palettes hold 8-bit colours.
        return stretched(colours, 0, 255 if colours.max() < 256 else 65535, np.uint8)
    grey = _shown if rules.as_shown else _linearly_windowed
    values, ends = grey(values, header) if values.ndim == 2 else (values, _stored_range(header))
    black, white = ends[::-1] if header.PhotometricInterpretation == "MONOCHROME1" else ends
    shallow = rules.as_shown or header.BitsStored <= 8
    return np.atleast_3d(stretched(values, black, white, np.uint8 if shallow else np.uint16))
