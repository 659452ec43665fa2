"""Scientific pictures that Pillow misreads or cannot open, as (H, W, C) arrays of 8 or 16 bits."""

from collections.abc import Callable
from typing import Any

import numpy as np

DICOM_ENDINGS = (".dcm", ".dicom")

_BITS, _PHOTOMETRIC, _PLANAR, _SAMPLE_FORMAT = 258, 262, 284, 339


def _sixteen_bits(values: np.ndarray, black: float, white: float) -> np.ndarray:
    return np.round(((values - float(black)) / (white - black)).clip(0, 1) * 65535).astype("u2")


def read_deep_tiff(picture: Any) -> np.ndarray | None:
    """Return None for a TIFF that Pillow reads rightly."""
    tags = picture.tag_v2
    bits, signed = tags.get(_BITS, (1,))[0], tags.get(_SAMPLE_FORMAT, (1,))[0] == 2
    if bits == 32 or signed:
        # Pillow itself stores 16-bit values so. Any others have no known black and white.
        values = np.asarray(picture)
        if bits != 32 or values.min() < 0 or not 255 < values.max() <= 65535:
            raise ValueError(
                f"its pixels are {'signed ' * signed}{bits}-bit integers, whose range is unknown; "
                "save it with 8 or 16 unsigned bits"
            )
    elif bits > 8 and picture.mode.startswith("I"):
        ends = (0, 2**bits - 1)
        black, white = ends[::-1] if tags.get(_PHOTOMETRIC) == 0 else ends
        return _sixteen_bits(np.asarray(picture), black, white)[..., None]
    elif bits == 16 and tags.get(_PLANAR) == 2:
        import tifffile

        picture.fp.seek(0)
        return np.moveaxis(tifffile.imread(picture.fp, key=0), 0, -1)
    return None


def read_dicom(path: str, check_size: Callable[[int, int], None]) -> np.ndarray:
    """The first frame, through the file's own window if it has one."""
    try:
        from pydicom import dcmread, pixels
    except ImportError as error:
        raise ValueError("DICOM needs the extra dicom: pip install '.[dicom]'") from error
    header = dcmread(path, stop_before_pixels=True)
    check_size(header.Columns, header.Rows)
    values, bits = pixels.pixel_array(path, index=0), header.BitsStored
    if header.PhotometricInterpretation == "PALETTE COLOR":
        return pixels.apply_color_lut(values, header)
    ends = np.array([0, 2**bits - 1]) - header.PixelRepresentation * 2 ** (bits - 1)
    if values.ndim == 2 and header.get("WindowWidth"):
        centre, width = (float(np.ravel(v)[0]) for v in (header.WindowCenter, header.WindowWidth))
        values = pixels.apply_modality_lut(values, header)
        ends = np.array([centre - width / 2, centre + width / 2 - 1])
    black, white = ends[::-1] if header.PhotometricInterpretation == "MONOCHROME1" else ends
    deep = np.atleast_3d(_sixteen_bits(values, black, white))
    return deep if bits > 8 else np.round(deep / 257).astype(np.uint8)


def patient_of(path: str) -> str:
    """A DICOM file's PatientID; "" for any other."""
    if not path.lower().endswith(DICOM_ENDINGS):
        return ""
    from pydicom import dcmread

    return str(dcmread(path, specific_tags=["PatientID"]).get("PatientID", ""))
