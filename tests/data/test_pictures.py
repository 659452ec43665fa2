"""Picture files as people really save them."""

import io
import struct
import sys
import zlib

import imagecodecs
import numpy as np
import pillow_heif
import pydicom
import pytest
import tifffile
from PIL import Image, ImageCms, PngImagePlugin

from tests.helpers import noise
from turing_jax import TuringError
from turing_jax.data.discovery.files import find_pictures
from turing_jax.data.discovery.manifest import Entry, Listing
from turing_jax.data.images.preprocess import Preprocessing, read_picture
from turing_jax.data.images.rules import Rules
from turing_jax.serialization.legacy.models import rules_of

RAMP = np.indices((24, 32)).transpose(1, 2, 0) @ np.array([[9, 0, 3], [0, 7, 4]])


COLOUR = Image.fromarray(RAMP.astype(np.uint8))


GREY = COLOUR.convert("L")


def tensor(path):
    return Preprocessing((24, 32, 3))(path).astype(int)


@pytest.mark.parametrize(
    ("name", "picture", "original"),
    [
        *[(f"a.{ending}", COLOUR, COLOUR) for ending in ("png", "PNG", "bmp", "tiff", "webp")],
        ("rgba.png", COLOUR.convert("RGBA"), COLOUR),
        ("grey.png", GREY, GREY),
        ("palette.png", GREY.convert("P"), GREY),
        *[(f"16.{e}", Image.fromarray(np.uint16(GREY) * 257), GREY) for e in ("png", "tif", "pgm")],
    ],
)
def test_lossless_formats_give_one_tensor(name, picture, original, tmp_path):
    picture.save(tmp_path / name, lossless=True)
    (path,) = find_pictures(tmp_path)
    assert np.abs(tensor(path) - np.asarray(original.convert("RGB"))).max() <= 1


def test_rotated_and_cmyk_jpegs(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    COLOUR.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "a.jpg", exif=exif, quality=95)
    COLOUR.convert("CMYK").save(tmp_path / "b.jpg", quality=95)
    for name in ("a.jpg", "b.jpg"):
        assert np.abs(tensor(tmp_path / name) - RAMP).mean() < 3


@pytest.mark.filterwarnings("ignore:Image size")
@pytest.mark.parametrize("side", [9_000, 12_000, 60_000])
def test_a_huge_picture_is_refused_from_its_header(side, tmp_path):
    GREY.save(file := io.BytesIO(), "PNG")
    png = bytearray(file.getvalue())
    png[16:24] = struct.pack(">II", side, side)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    (tmp_path / "huge.png").write_bytes(png)
    with pytest.raises(TuringError, match="huge.png: it has more than the limit of 80,000,000"):
        read_picture(str(tmp_path / "huge.png"))


LEVELS = np.asarray(GREY).astype(np.uint16)


def assert_shows(path, picture, levels=1):
    assert np.abs(tensor(path) - np.asarray(picture.convert("RGB"))).max() <= levels


def test_a_malformed_tag_does_not_stop_a_jpeg_from_being_turned(tmp_path):
    tags = struct.pack("<HHHI4sHHI4sI", 2, 0x112, 3, 1, b"\6", 0x11A, 2, 3, b"72", 0)
    turned = COLOUR.transpose(Image.Transpose.ROTATE_90)
    turned.save(tmp_path / "a.jpg", exif=b"Exif\0\0II*\0\x08\0\0\0" + tags, quality=95)
    assert np.abs(tensor(tmp_path / "a.jpg") - RAMP).mean() < 3


@pytest.mark.parametrize(
    ("pixels", "options", "picture"),
    [
        (np.rot90(np.asarray(GREY)), {"extratags": [(274, "H", 1, 6)]}, GREY),
        (np.rot90(LEVELS * 257), {"extratags": [(274, "H", 1, 6)]}, GREY),
        (65535 - LEVELS * 257, {"photometric": "miniswhite"}, GREY),
        (
            np.moveaxis(RAMP * 257, 2, 0).astype("u2"),
            {"photometric": "rgb", "planarconfig": 2},
            COLOUR,
        ),
    ],
)
def test_tiffs_that_pillow_misreads(pixels, options, picture, tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", pixels, **options)
    assert_shows(tmp_path / "a.tif", picture)
    assert_shows(Image.open(tmp_path / "a.tif"), picture)


def test_a_12_bit_tiff(tmp_path):
    bits = np.unpackbits(np.round(LEVELS / 255 * 4095).astype(">u2").view("u1")).reshape(-1, 16)
    packed = np.packbits(bits[:, 4:]).tobytes()
    tags = {256: 32, 257: 24, 258: 12, 259: 1, 262: 1, 273: 8, 278: 24, 279: len(packed)}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    header = b"II*\0" + struct.pack("<I", 8 + len(packed))
    (tmp_path / "a.tif").write_bytes(header + packed + b"\x08\0" + entries + bytes(4))
    assert_shows(tmp_path / "a.tif", GREY)


@pytest.mark.parametrize("dtype", ["i1", "i2", "i4", "u4"])
def test_integers_of_unknown_range_are_refused(dtype, tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", LEVELS.astype(dtype))
    with pytest.raises(TuringError, match="-bit integers, whose range is unknown"):
        tensor(tmp_path / "a.tif")


def test_a_colour_profile_is_applied(tmp_path):
    # sRGB with red and blue exchanged, under another name.
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    profile = profile.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")
    profile = profile.replace("sRGB".encode("utf-16-be"), "sBGR".encode("utf-16-be"))
    Image.merge("RGB", COLOUR.split()[::-1]).save(tmp_path / "a.png", icc_profile=profile)
    assert_shows(tmp_path / "a.png", COLOUR)


def test_a_pngs_gamma_is_applied_and_its_xmp_is_no_obstacle(tmp_path):
    info = PngImagePlugin.PngInfo()
    info.add(b"gAMA", (100_000).to_bytes(4))
    info.add_itxt("XML:com.adobe.xmp", "x" * 1_400_000, zip=True)
    Image.new("L", (32, 24), 55).save(tmp_path / "a.png", pnginfo=info)
    assert_shows(tmp_path / "a.png", Image.new("L", (32, 24), 128))  # 21.6% of the light


def test_heic(tmp_path):
    pillow_heif.from_pillow(COLOUR).save(tmp_path / "a.heic", quality=95)
    assert np.abs(tensor(tmp_path / "a.heic") - RAMP).mean() < 3


def test_dicom_with_and_without_its_extra(tmp_path, monkeypatch):
    scan = pydicom.Dataset()
    scan.SOPClassUID = pydicom.uid.CTImageStorage
    scan.set_pixel_data((255 - LEVELS) * 2 + 1000, "MONOCHROME1", 12)
    scan.RescaleSlope, scan.RescaleIntercept = 1, -1000
    scan.WindowCenter, scan.WindowWidth = 255.5, 511
    scan.save_as(tmp_path / "a.dcm", enforce_file_format=True)
    assert_shows(tmp_path / "a.dcm", GREY)
    monkeypatch.setitem(sys.modules, "pydicom", None)
    with pytest.raises(TuringError, match="needs the extra dicom"):
        tensor(tmp_path / "a.dcm")


def test_an_opened_picture_is_read_as_its_file(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    COLOUR.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "a.jpg", exif=exif)
    COLOUR.convert("P").save(tmp_path / "b.png")
    for path in tmp_path.iterdir():
        for picture in (Image.open(path), Image.open(io.BytesIO(path.read_bytes()))):
            np.testing.assert_array_equal(tensor(picture), tensor(path))


def test_a_large_jpeg_shrinks_while_it_is_decoded_and_looks_the_same(tmp_path):
    COLOUR.resize((1600, 1200), Image.Resampling.BICUBIC).save(tmp_path / "a.jpg", quality=95)
    assert read_picture(tmp_path / "a.jpg", least_side=48).size == (200, 150)
    shrunk, size = Preprocessing((24, 32, 3)).decode(tmp_path / "a.jpg")
    assert size == (1200, 1600)
    whole = Preprocessing((24, 32, 3), rules=Rules(**rules_of(2)))(tmp_path / "a.jpg")
    assert np.abs(whole.astype(int) - shrunk).max() <= 2


@pytest.mark.parametrize("planar", [False, True])
def test_three_bands_that_are_marked_as_grey(planar, tmp_path):
    bands = np.moveaxis(np.uint8(RAMP), 2, 0) if planar else np.uint8(RAMP)
    options = {"photometric": "minisblack", "extrasamples": [0, 0], "planarconfig": 1 + planar}
    tifffile.imwrite(tmp_path / "a.tif", bands, **options)
    assert_shows(tmp_path / "a.tif", COLOUR, 0)
    tifffile.imwrite(
        tmp_path / "b.tif", np.uint8(RAMP).repeat(2, -1), photometric=1, planarconfig=1
    )
    with pytest.raises(TuringError, match="it has 6 bands"):
        tensor(tmp_path / "b.tif")


@pytest.mark.parametrize("ink", [0, 255])
def test_a_drawing_on_transparency_shows(ink, tmp_path):
    stroke = np.uint8(np.eye(24, 32) * 255)
    Image.fromarray(np.dstack([np.full_like(stroke, ink), stroke])).save(tmp_path / "a.png")
    assert_shows(tmp_path / "a.png", Image.fromarray(stroke if ink else 255 - stroke), 0)
    assert Preprocessing((24, 32, 1), rules=Rules(**rules_of(3)))(tmp_path / "a.png").min() == ink


def test_a_profile_is_judged_by_what_it_does(tmp_path):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")
    curve = srgb.index(b"para")  # becomes a power of 1
    linear = srgb[:curve] + b"para" + bytes(8) + (2**16).to_bytes(4) + srgb[curve + 16 :]
    reversed_ = Image.merge("RGB", COLOUR.split()[::-1])
    reversed_.save(tmp_path / "a.png", icc_profile=swapped)
    assert_shows(tmp_path / "a.png", COLOUR)
    np.testing.assert_array_equal(
        Preprocessing((24, 32, 3), rules=Rules(**rules_of(3)))(tmp_path / "a.png"), reversed_
    )
    Image.new("RGB", (32, 24), (55,) * 3).save(tmp_path / "b.png", icc_profile=linear)
    assert_shows(tmp_path / "b.png", Image.new("L", (32, 24), 128))
    COLOUR.save(tmp_path / "c.png", icc_profile=srgb)
    assert_shows(tmp_path / "c.png", COLOUR, 0)


def test_display_p3_by_its_code(tmp_path):
    green, info = Image.new("RGB", (32, 24), (100, 200, 80)), PngImagePlugin.PngInfo()
    codes = {"color_primaries": 12, "transfer_characteristics": 13, "matrix_coefficients": 6}
    pillow_heif.from_pillow(green).save(tmp_path / "a.heic", quality=-1, chroma=444, **codes)
    info.add(b"cICP", bytes([12, 13, 0, 1]))
    green.save(tmp_path / "a.png", pnginfo=info)
    for name, levels in {"a.png": 1, "a.heic": 4}.items():  # HEIC rounds to YCbCr
        assert_shows(tmp_path / name, Image.new("RGB", (32, 24), (45, 203, 56)), levels)


def test_heic_leaves_pillows_openers_alone_and_needs_a_safe_library(tmp_path, monkeypatch):
    pillow_heif.from_pillow(COLOUR).save(tmp_path / "a.jpg", quality=95)
    monkeypatch.setitem(Image.OPEN, "HEIF", own := object())
    assert np.abs(tensor(tmp_path / "a.jpg") - RAMP).mean() < 3 and Image.OPEN["HEIF"] is own
    monkeypatch.setattr(pillow_heif, "libheif_version", lambda: "1.23.0")
    with pytest.raises(TuringError, match="libheif 1.23.0 is unsafe"):
        tensor(tmp_path / "a.jpg")


def test_a_large_jpeg_gives_the_same_pixels_from_bytes(tmp_path):
    Image.fromarray(noise(1, (1200, 1600, 3))[0]).save(tmp_path / "a.jpg")
    opened = Image.open(io.BytesIO((tmp_path / "a.jpg").read_bytes()))
    for _ in range(2):
        np.testing.assert_array_equal(tensor(opened), tensor(tmp_path / "a.jpg"))


@pytest.mark.parametrize("bands", [1, 2, 3, 4])
@pytest.mark.parametrize("form", ["png", "tif", "lzw.tif"])
def test_a_12_bit_camera_gets_one_range_and_is_refused_by_an_8_bit_model(bands, form, tmp_path):
    values = np.uint16(RAMP if bands > 2 else LEVELS[..., None]) * 16
    stored = np.dstack([values, np.full((24, 32), 65535, np.uint16)])[..., :bands]
    path = tmp_path / f"a.{form}"
    if form == "png":
        path.write_bytes(imagecodecs.png_encode(np.ascontiguousarray(stored)))
    else:
        options = {"extrasamples": [2] * (1 - bands % 2), "compression": 5 if "lzw" in form else 1}
        tifffile.imwrite(path, stored.squeeze(), photometric=1 + (bands > 2), **options)
    black, white = levels = Listing({"train": [Entry(path, "")]}).surveyed().survey.levels
    assert white - black < 4400
    expected = ((np.int64(values) - black) * 255 / (white - black)).clip(0, 255)
    assert abs(Preprocessing((24, 32, 3), levels=levels)(path) - expected).max() <= 0.5
    with pytest.raises(TuringError, match="16 bits but its brightest value is"):
        tensor(path)


def test_a_side_past_the_limit_is_refused_from_the_header(tmp_path):
    Image.new("1", (1, 200_001)).save(tmp_path / "a.png")
    (tmp_path / "a.png").write_bytes((tmp_path / "a.png").read_bytes()[:60])
    with pytest.raises(TuringError, match="longer than the limit of 200,000 pixels"):
        tensor(tmp_path / "a.png")
