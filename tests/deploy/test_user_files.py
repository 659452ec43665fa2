"""Files as people really save them."""

import csv
import json
import os
import re
import resource
import shutil
import struct
import zipfile
from unittest.mock import Mock

import numpy as np
import pytest
from PIL import Image

import turing_jax
from tests.helpers import (
    TINY,
    TURING,
    arrays_in,
    command,
    digits,
    error_line,
    finish,
    noise,
    save_digits,
    start,
    tiny,
)
from turing_jax import TuringError, experiment
from turing_jax.commands import predict
from turing_jax.data.discovery.files import find_pictures
from turing_jax.data.images import preprocess
from turing_jax.experiment.run_folder import read_run
from turing_jax.report.summary import summary
from turing_jax.runtime.process import share
from turing_jax.runtime.spreadsheets import as_csv

NAMES = {0: "<script>alert(1)", 1: "=1+1", 2: "café au lait", 3: "猫 $x^$"}


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    """A run on pictures of mixed sizes and awkward names."""
    root = tmp_path_factory.mktemp("own")
    save_digits(root / "pictures", NAMES, each=80)
    for index, path in enumerate(find_pictures(root / "pictures")):
        Image.open(path).resize((16 + index % 3 * 9, 16 + index % 5)).save(path)
    shutil.copytree(root / "pictures/=1+1", root / "<b>$_$猫")
    settings = {"data.name": root / "pictures", "data.ood": root / "<b>$_$猫", "data.image_size": 8}
    with pytest.warns(UserWarning, match="猫 images have fitted or calibrated the model") as said:
        experiment.run(tiny(settings), root / "run")
    assert not [each for each in said if "Glyph" in str(each.message)]
    return root


def test_one_resize_rule_serves_evaluation_files_and_arrays(own):
    split = json.loads((own / "run/split.json").read_text())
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


@pytest.mark.slow
def test_one_truncated_file_among_a_thousand(own, tmp_path):
    for index in range(1000):
        shutil.copy(own / "pictures/=1+1/0.png", tmp_path / f"{index}.png")
    (tmp_path / "500.png").write_bytes((tmp_path / "500.png").read_bytes()[:70])
    (tmp_path / "1.png").rename(tmp_path / "=2+2.png")
    result = command(
        TURING,
        "predict",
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
        np.testing.assert_allclose(predictor.predict(single).uncertainty, expected[:1], atol=1e-4)
    assert len(predictor.predict(grey[:0])) == 0
    for wrong, words in [
        (grey / 255, "holds floats"),
        (noise(2, (3, 8, 8)), "channel-first"),
        (grey.reshape(5, 64), "flattened"),
        (grey.astype(np.uint16) * 257, "outside 0..255"),
    ]:
        with pytest.raises(TuringError, match=words):
            predictor.predict(wrong)


def test_a_cut_split_file_is_written_again(own, tmp_path):
    run = shutil.copytree(own / "run", tmp_path / "run")
    os.truncate(run / "split.json", 30)
    experiment.run(read_run(run)[0], run)
    assert (run / "split.json").read_text() == (own / "run/split.json").read_text()


@pytest.mark.parametrize("fault", [MemoryError, KeyError, struct.error])
def test_whatever_one_file_raises_costs_one_row(fault, own, tmp_path, monkeypatch):
    Image.new("RGBA", (9, 9)).save(tmp_path / "large.png")
    monkeypatch.setattr(preprocess.Image, "alpha_composite", Mock(side_effect=fault))
    good = own / "pictures/=1+1/0.png"
    found = turing_jax.load(own / "run").predict([good, tmp_path / "large.png", Image.open(good)])
    assert ["large.png" in error for error in found.error] == [False, True, False]
    assert np.isnan(found.probabilities).all(1).tolist() == [False, True, False]


def test_a_carriage_return_stays_in_its_cell_and_a_tilde_is_home(own, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(predict, "tune", lambda **_: None)
    path = shutil.copy(own / "pictures/=1+1/0.png", tmp_path / "a\r=1+1.png")
    predict.main([f"--model={own}/run", "--output=~/out.csv", str(path)])
    with (tmp_path / "out.csv").open(newline="") as file:
        assert [row[0] for row in csv.reader(file)] == ["path", str(path)]


@pytest.mark.slow
def test_dim_16_bit_scans_learn_as_8_bit_ones_do_from_paths_of_mixed_sizes(tmp_path):
    def saved(split):
        pixels, labels = digits(split)
        paths = [tmp_path / f"{split}{index}.png" for index in range(len(pixels))]
        for index, (image, path) in enumerate(zip(pixels, paths, strict=True)):
            dim = np.round(image[..., 0] / 255 * 120).astype(np.uint16)
            Image.fromarray(dim.repeat(1 + (index == 0), 0)).save(path)
        return paths, labels

    settings = {name: value for name, value in TINY.items() if name != "data.ood"}
    turing_jax.fit(*saved("train"), settings).save(tmp_path / "model")
    model, (paths, labels) = turing_jax.load(tmp_path / "model"), saved("test")
    assert model.description.reader.levels == (0, 120)
    found = model.predict(paths)
    eight_bits = turing_jax.fit(*digits("train"), settings).predict(digits()[0])
    assert (found.prediction == labels).mean() > (eight_bits.prediction == labels).mean() - 0.02
    from_arrays = model.predict([np.asarray(Image.open(path)) for path in paths])
    np.testing.assert_array_equal(from_arrays.uncertainty, found.uncertainty)


def test_a_small_colour_set_gets_the_lowest_rate_that_it_can_keep(tmp_path):
    pixels, labels = digits("train")
    rows = np.concatenate([np.flatnonzero(labels == digit)[:40] for digit in range(3)])
    rgba = np.concatenate([pixels[rows].repeat(3, -1), np.full_like(pixels[rows], 255)], -1)
    settings = TINY | {"data.ood": "", "data.shifts": "blur"}
    with pytest.warns(
        UserWarning, match="9 calibration images or groups are too few .* the rate is 10%"
    ):
        model = turing_jax.fit(rgba, labels[rows], settings, workdir=tmp_path)
    figures = json.loads((tmp_path / "metrics.json").read_text())
    assert figures["verdict"]["false_alarm_rate"] == 0.1 and "generated_shifts" in figures["ood"]
    with pytest.warns(UserWarning, match="the rate is 10%"):
        assert model.predict(noise(5)).flagged.all()
    with pytest.raises(TuringError, match="at least 1/10"):
        model.predict(noise(5), false_alarm_rate=0.05)
    assert model.predict(noise(5), false_alarm_rate=share("1/10")).flagged.all()
    with pytest.raises(TuringError, match="channel-first"):
        model.predict(noise(3, (8, 8)))


@pytest.mark.slow
def test_an_80_megapixel_picture_under_a_memory_cap_costs_at_most_its_row(own, tmp_path):
    Image.new("RGBA", (8900, 8900)).save(tmp_path / "large.png", compress_level=1)
    process = start(
        TURING, "predict", f"--model={own}/run", "--format=csv", tmp_path, own / "pictures/=1+1"
    )
    resource.prlimit(process.pid, resource.RLIMIT_DATA, (1_500_000_000,) * 2)
    rows = list(csv.DictReader(finish(process).stdout.splitlines()))
    assert len(rows) == 81 and not any(row["error"] for row in rows[1:])


def test_what_cannot_be_a_picture_costs_one_row_each(own, tmp_path):
    shutil.copy(own / "pictures/=1+1/0.png", tmp_path / "z.png")
    os.mkfifo(tmp_path / "b.png")
    os.mkfifo(tmp_path / "pipe.npy")
    Image.new("L", (8, 8)).save(tmp_path / "c.cr2", "TIFF")
    Image.fromarray(np.full((8, 8), 4000, np.uint16)).save(tmp_path / "d.png")
    (tmp_path / ("deep/" * 70)).mkdir(parents=True)
    for name, rows in {"e": 10**12, "f": 10**30}.items():
        with (tmp_path / f"{name}.npy").open("wb") as file:
            form = {"descr": "|u1", "fortran_order": False, "shape": (rows, 8, 8)}
            np.lib.format.write_array_header_1_0(file, form)
        with zipfile.ZipFile(tmp_path / f"{name}.npz", "w") as archive:
            archive.write(tmp_path / f"{name}.npy", "test_images.npy")
    found = turing_jax.load(own / "run").predict([tmp_path, *sorted(tmp_path.glob("*.np?"))])
    causes = [
        "a pipe",
        "16 bits",
        "",
        "raw file",
        "limit of 64 folders",
        *["damaged"] * 4,
        "a pipe",
    ]
    for error, cause in zip(found.error, causes, strict=True):
        assert cause in error and bool(cause) == bool(error)


def test_text_stays_text_where_cells_part_at_semicolons_or_text_can_be_reversed(tmp_path, capsys):
    names = {0: "a;=1+1;b", 1: 'c\t"@d', 2: "e\u202ef\x1b[2J"}
    config = tiny({"data.name": save_digits(tmp_path / "data", names), "data.ood": ""})
    said = summary(experiment.run(config, tmp_path / "run")) + capsys.readouterr().err
    for text in (said, (tmp_path / "run/report.html").read_text()):
        assert "\\u202e" in text and "\u202e" not in text and "\x1b[2J" not in text
    for separator in ",;\t":
        rows = csv.reader(as_csv([["x", *names.values()]]).splitlines(), delimiter=separator)
        assert not [cell for row in rows for cell in row if cell.strip('"')[:1] in tuple("=@")]


def test_drift_suggests_swapped_channels(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(predict, "tune", lambda **_: None)
    (train, labels), test = digits("train"), digits()[0][:60]
    tint = np.array([1, 0.6, 0.2])
    model = turing_jax.fit(np.uint8(train * tint), labels, TINY | {"data.ood": ""})
    model.save(tmp_path / "model")
    np.save(tmp_path / "x.npy", np.uint8(test * tint[::-1]))
    predict.main([f"--model={tmp_path}/model", f"{tmp_path}/x.npy"])
    assert re.search("Drift.*such as OpenCV's BGR", capsys.readouterr().err)
