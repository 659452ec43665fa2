"""DICOM against pydicom's own pipeline, and files of several frames."""

import importlib.util
import sys
from pathlib import Path

import numpy as np
import pillow_heif
import pydicom
import pytest
import tifffile
from PIL import Image
from pydicom import pixels

import turing_jax
from tests.helpers import TINY, digits, noise, tiny
from turing_jax import TuringError
from turing_jax.data.dataset import load_dataset
from turing_jax.data.discovery.files import find_pictures
from turing_jax.data.images import decode
from turing_jax.data.images.preprocess import Preprocessing, read_picture
from turing_jax.data.images.rules import Rules
from turing_jax.serialization.legacy.models import rules_of

SAMPLES = Path(pydicom.__file__).parent / "data/test_files"
RAMP = np.arange(24 * 32, dtype=np.uint16).reshape(24, 32)


def save_scan(path, values, **tags):
    scan = pydicom.Dataset()
    scan.SOPClassUID = pydicom.uid.CTImageStorage
    scan.set_pixel_data(values, "MONOCHROME2", 8 * values.itemsize)
    scan.update(tags)
    scan.save_as(path, enforce_file_format=True)
    return path


def shown(path, **options):
    return np.asarray(read_picture(path, **options), int)


def by_pydicom(scan, frame):
    """Return its values, and the span of them from black to white."""
    values, span = pixels.pixel_array(scan, index=frame), 2.0**scan.BitsStored - 1
    if scan.PhotometricInterpretation == "PALETTE COLOR":
        colours = pixels.apply_color_lut(values, scan)
        return np.float64(colours), np.iinfo(colours.dtype).max
    if values.ndim == 2:
        values = pixels.apply_voi_lut(pixels.apply_modality_lut(values, scan), scan)
        unbounded = "WindowWidth" not in scan and scan.BitsAllocated > 8
        span = np.ptp(values) or 1 if unbounded else span * scan.get("RescaleSlope", 1)
    return np.float64(values) * (-1 if scan.PhotometricInterpretation == "MONOCHROME1" else 1), span


@pytest.mark.filterwarnings("ignore")
def test_each_of_pydicoms_samples_is_read_as_it_shows_it_or_refused_by_its_cause():
    read = 0
    for path in filter(lambda name: not name.endswith(".icc"), find_pictures(SAMPLES)):
        for index, frame in enumerate(list(decode.header_of(path).frames)[:3]):
            try:
                theirs, span = by_pydicom(pydicom.dcmread(path, force=True), index)
            except Exception as error:
                with pytest.raises(TuringError) as refusal:
                    read_picture(path + frame)
                causes = (
                    "holds no picture",
                    "damaged",
                    "TransferSyntaxUID",
                    " ".join(str(error).split())[:30],
                )
                assert any(cause in str(refusal.value) for cause in causes), (path, error)
                continue
            assert np.ptp(shown(path + frame) - 255 * theirs / span) <= 1.01, path
            read += 1
    assert read > 85


def test_one_slice_is_one_picture_however_it_is_stored(tmp_path):
    a = save_scan(tmp_path / "a.dcm", RAMP, RescaleSlope=1, RescaleIntercept=-1024)
    b = save_scan(tmp_path / "IM0001", np.int16(RAMP) - 1024, RescaleSlope=1, RescaleIntercept=0)
    assert list(map(Path, find_pictures(tmp_path))) == [b, a]
    np.testing.assert_array_equal(shown(a), shown(b))
    np.testing.assert_array_equal(shown(a), np.round(RAMP / RAMP.max() * 255))
    stored_model = Preprocessing((24, 32, 1), rules=Rules(**rules_of(3)))
    np.testing.assert_array_equal(stored_model(a)[..., 0], np.round(RAMP / 257))


def test_a_sigmoid_window_and_a_table_of_values(tmp_path):
    window = {"WindowCenter": 300, "WindowWidth": 200, "VOILUTFunction": "SIGMOID"}
    expected = 255 / (1 + np.exp(-4 * (RAMP - 300.0) / 200))
    assert abs(shown(save_scan(tmp_path / "a.dcm", RAMP, **window)) - expected).max() <= 0.5
    table = pydicom.Dataset()
    table.add_new("LUTDescriptor", "US", [256, 100, 8])
    table.add_new("LUTData", "US", [level**2 // 255 for level in range(256)])
    found = shown(save_scan(tmp_path / "b.dcm", RAMP, VOILUTSequence=[table]))
    np.testing.assert_array_equal(found, (np.int64(RAMP) - 100).clip(0, 255) ** 2 // 255)


def test_a_missing_decoder_is_named_by_our_extra(tmp_path, monkeypatch):
    planes = np.stack([RAMP * 80] * 3)
    tifffile.imwrite(
        tmp_path / "a.tif", planes, photometric="rgb", planarconfig=2, compression="lzw"
    )
    assert abs(shown(tmp_path / "a.tif") - RAMP[..., None] / 257 * 80).max() <= 0.5

    def lacking(*_, **__):
        raise ValueError("<COMPRESSION.LZW: 5> requires the 'imagecodecs' package")

    monkeypatch.setattr(importlib.util, "find_spec", lambda _: None)
    monkeypatch.setattr(tifffile.TiffPage, "asarray", lacking)
    monkeypatch.setattr(pixels.get_decoder(pydicom.uid.JPEGLSLossless), "_available", {})
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    (tmp_path / "a.jpg").write_bytes(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic")
    files = tmp_path / "a.tif", SAMPLES / "MR_small_jpeg_ls_lossless.dcm", tmp_path / "a.jpg"
    for path, extra in zip(files, ("codecs", "codecs", "heic"), strict=True):
        with pytest.raises(TuringError, match=f"needs the extra {extra}"):
            read_picture(path)


def save_frames(path, frames):
    first, *others = map(Image.fromarray, frames)
    if path.suffix == ".dcm":
        save_scan(path, frames)
    elif path.suffix == ".heic":
        file = pillow_heif.from_pillow(first)
        for each in others:
            file.add_from_pillow(each)
        file.save(path, quality=-1)
    else:
        first.save(path, save_all=True, append_images=others, lossless=True)
    return path


@pytest.mark.parametrize("ending", ["dcm", "tif", "gif", "png", "webp", "heic"])
def test_each_frame_gets_a_row(ending, tiny_run, tmp_path):
    frames, model = np.r_[digits()[0][:1], noise(3)][..., 0], turing_jax.load(tiny_run)
    path = save_frames(tmp_path / f"scan.{ending}", frames)
    found = model.predict(tmp_path)
    assert found.path.tolist() == [f"{path}[{n}]" for n in range(4)]
    assert found.flagged.tolist() == [False, True, True, True]
    assert all(
        abs(shown(name).reshape(8, 8, -1)[..., 0] - f).max() <= 1
        for name, f in zip(found.path, frames, strict=True)
    )


def test_a_thumbnail_or_a_depth_map_is_no_frame(tmp_path):
    picture, small = noise(1, (32, 48))[0], noise(1, (8, 12))[0]
    with tifffile.TiffWriter(tmp_path / "a.tif") as file:
        file.write(small)
        file.write(picture)
        file.write(picture // 2, subfiletype=1)
    assert list(decode.header_of(f"{tmp_path}/a.tif").frames) == ["[1]"]
    np.testing.assert_array_equal(shown(f"{tmp_path}/a.tif[1]"), picture)
    save_frames(tmp_path / "b.mpo", np.stack([picture, picture // 2]))
    assert list(decode.header_of(f"{tmp_path}/b.mpo").frames) == [""]


def test_a_file_that_is_cut_or_has_too_many_frames_costs_its_row(tiny_run, tmp_path, monkeypatch):
    whole = save_frames(tmp_path / "a.tif", noise(4, (8, 8))).read_bytes()
    (tmp_path / "a.tif").write_bytes(whole[: len(whole) // 2])
    monkeypatch.setattr(decode, "MOST_ANIMATION_FRAMES", 3)
    save_frames(tmp_path / "b.gif", noise(4, (8, 8)))
    save_scan(tmp_path / "c.dcm", RAMP, NumberOfFrames=10**9)
    errors = turing_jax.load(tiny_run).predict(tmp_path).error
    causes = ("cut short", "limit of 3 frames", "limit of 5,000 frames")
    assert all(cause in error for cause, error in zip(causes, errors, strict=True))


@pytest.mark.slow
def test_a_files_frames_share_its_label_and_are_one_group(tmp_path):
    images, labels = digits("train")
    paths = [tmp_path / f"{n % 2}/{n}.tif" for n in range(30)]
    for n, path in enumerate(paths):
        path.parent.mkdir(exist_ok=True)
        save_frames(path, images[labels == n % 2][n // 2 * 4 :][:4, ..., 0])
    for _ in ("decoded", "cached"):
        dataset = load_dataset(tiny({"data.name": tmp_path}))
        parts = [{n[:-3] for n in p.names} for p in (dataset.train, dataset.holdout, dataset.test)]
        assert sum(map(len, parts)) == 30 and len(dataset.train) == 4 * len(parts[0])
    model = turing_jax.fit(paths[:20], [0, 1] * 10, TINY | {"data.ood": "", "train.epochs": 20})
    figures = model.evaluate(paths[20:], [0, 1] * 5)
    assert figures["accuracy"] > 0.9 and figures["groups"] == 10
