"""Files as people really save them."""

import csv
import io
import json
import os
import shutil
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

import turing_jax
from tests.helpers import arrays_in, command, digits, error_line, noise, save_digits, tiny
from turing_jax import TuringError, experiment
from turing_jax.data import cache
from turing_jax.data.dataset import load_dataset
from turing_jax.data.pictures import find_pictures, fit_picture, read_picture

RAMP = np.indices((24, 32)).transpose(1, 2, 0) @ np.array([[9, 0, 3], [0, 7, 4]])
COLOUR = Image.fromarray(RAMP.astype(np.uint8))
GREY = COLOUR.convert("L")


def tensor(path):
    return fit_picture(read_picture(str(path)), (24, 32, 3)).astype(int)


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


def dataset_of(folder):
    return load_dataset(tiny({"data.name": str(folder)}))


def test_clutter_is_passed_over(tmp_path):
    clean = dataset_of(save_digits(tmp_path, {0: "train", 1: "ship"}))
    for name in (
        ".DS_Store README.md ship/Thumbs.db ship/._a.jpg __MACOSX/ship/a.jpg docs/notes.txt "
        ".ipynb_checkpoints/a.png ship/.ipynb_checkpoints/a.png"
    ).split():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("no picture")
    assert dataset_of(tmp_path).digest == clean.digest
    assert clean.class_names == ["ship", "train"]
    for part, each in ((clean.train, 26), (clean.holdout, 6), (clean.test, 8)):
        assert np.bincount(part.labels).tolist() == [each, each]


def test_labels_follow_the_saved_names(tmp_path):
    save_digits(tmp_path / "train", {1: "1", 2: "2", 3: "10"})
    save_digits(tmp_path / "Validation", {1: "1"}, each=3)
    save_digits(tmp_path / "test", {2: "2", 3: "10"}, "test", each=2)
    dataset = dataset_of(tmp_path)
    assert dataset.class_names == ["1", "2", "10"]
    assert (len(dataset.train), len(dataset.holdout)) == (120, 3)
    assert [dataset.class_names[label] for label in dataset.test.labels] == ["10", "10", "2", "2"]
    save_digits(tmp_path / "test", {4: "zebra"}, "test", each=1)
    with pytest.raises(TuringError, match="class 'zebra' that training lacks"):
        dataset_of(tmp_path)


def test_the_cache_is_reused_until_a_file_or_the_cache_changes(tmp_path, monkeypatch):
    paths = list(find_pictures(save_digits(tmp_path, {0: "a"}, each=3)))
    first = cache.decoded(tmp_path, paths, (8, 8, 1))
    expected = np.array(first)
    with monkeypatch.context() as patch:
        patch.setattr(cache, "read_picture", None)
        np.testing.assert_array_equal(cache.decoded(tmp_path, paths, (8, 8, 1)), expected)
    with open(first.filename, "r+b") as file:
        file.seek(-20, os.SEEK_END)
        file.write(b"x" * 20)
    np.testing.assert_array_equal(cache.decoded(tmp_path, paths, (8, 8, 1)), expected)
    Image.new("L", (8, 8), 7).save(paths[1])
    assert (cache.decoded(tmp_path, paths, (8, 8, 1))[1] == 7).all()


NAMES = {0: "<script>alert(1)", 1: "=1+1", 2: "café au lait", 3: "猫 $x^$"}


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    """A run on pictures of mixed sizes and awkward names."""
    root = tmp_path_factory.mktemp("own")
    save_digits(root / "pictures", NAMES, each=80)
    for index, path in enumerate(find_pictures(root / "pictures")):
        Image.open(path).resize((16 + index % 3 * 9, 16 + index % 5)).save(path)
    shutil.copytree(root / "pictures/=1+1", root / "<b>$_$")
    settings = {"data.name": root / "pictures", "data.ood": root / "<b>$_$", "data.image_size": 8}
    experiment.run(tiny(settings), root / "run")
    return root


def test_one_resize_rule_serves_evaluation_files_and_arrays(own):
    split = json.loads((own / "run/model/split.json").read_text())
    paths, predictor = (
        [own / "pictures" / name for name in split["test"]],
        turing_jax.load(own / "run"),
    )
    expected = arrays_in(own / "run/scores.npz")["test/fused"]
    from_files = predictor.predict_files(paths)
    from_arrays = predictor.predict([np.asarray(Image.open(path)) for path in paths])
    np.testing.assert_allclose(from_files.uncertainty, expected, atol=1e-3)
    np.testing.assert_array_equal(from_arrays.uncertainty, from_files.uncertainty)
    assert np.mean(from_files.prediction == [path.parent.name for path in paths]) > 0.8


def test_names_stay_text_in_the_page(own):
    page = (own / "run/report.html").read_text()
    assert "<script" not in page and "<b>$" not in page
    assert "&lt;script&gt;alert(1)" in page and "&lt;b&gt;$_$" in page
    assert 'src="http' not in page


def test_one_truncated_file_among_a_thousand(own, tmp_path):
    for index in range(1000):
        shutil.copy(own / "pictures/=1+1/0.png", tmp_path / f"{index}.png")
    (tmp_path / "500.png").write_bytes((tmp_path / "500.png").read_bytes()[:70])
    (tmp_path / "1.png").rename(tmp_path / "=2+2.png")
    result = command(
        "turing_jax.predict",
        f"--model={own}/run",
        "--output=out.csv",
        "=2+2.png",
        ".",
        cwd=tmp_path,
    )
    assert "1 of 1001 inputs were not scored" in error_line(result)
    rows = list(csv.DictReader((tmp_path / "out.csv").read_text().splitlines()))
    assert ",".join(rows[0]) == "path,prediction,confidence,uncertainty,p_value,flagged,error"
    assert (rows[0]["path"], rows[0]["prediction"]) == ("'=2+2.png", "'=1+1")
    (failed,) = [row for row in rows if row["error"]]
    assert "500.png" in failed["error"] and failed["prediction"] == ""
    assert len(rows) == 1001


def test_training_names_a_truncated_file_before_the_first_step(tmp_path):
    folder = save_digits(tmp_path / "pictures", {0: "a", 1: "b"})
    (folder / "b/7.png").write_bytes((folder / "b/7.png").read_bytes()[:70])
    with pytest.raises(TuringError, match="cannot read .*b/7.png"):
        experiment.run(tiny({"data.name": folder}), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_array_layouts(tiny_run):
    predictor, grey = turing_jax.load(tiny_run), digits()[0][:5]
    expected = predictor.predict(grey).uncertainty
    for same in (grey[..., 0], grey.repeat(3, axis=-1), grey.astype(np.int64), list(grey)):
        np.testing.assert_array_equal(predictor.predict(same).uncertainty, expected)
    for single in (grey[:1], grey[:1, :, :, 0], grey[0], grey[0, :, :, 0]):
        np.testing.assert_array_equal(predictor.predict(single).uncertainty, expected[:1])
    assert len(predictor.predict(grey[:0])) == 0
    assert fit_picture(GREY, (4, 4, 3)).shape == (4, 4, 3)
    for wrong, words in [
        (grey / 255, "holds floats"),
        (noise(2, (3, 8, 8)), "channel-first"),
        (grey.astype(np.uint16) * 257, "outside 0..255"),
    ]:
        with pytest.raises(TuringError, match=words):
            predictor.predict(wrong)
