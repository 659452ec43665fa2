import hashlib

import numpy as np
import pydicom
import pytest
from PIL import Image, ImageDraw, ImageEnhance, ImageOps
from sklearn.datasets import load_sample_images

from tests.helpers import noise, save_pictures, scenes, tiny
from turing_jax import TuringError
from turing_jax.data import duplicates
from turing_jax.data.arrays import array_source, as_labels
from turing_jax.data.dataset import load_dataset
from turing_jax.serialization.legacy import runs


def photos():
    tiles = [(top, left) for top in range(0, 360, 72) for left in range(0, 560, 80)]
    scene = load_sample_images().images[0]
    patches = [scene[top : top + 64, left : left + 64] for top, left in tiles]
    return [Image.fromarray(patch) for patch in patches if patch.std((0, 1)).min() > 20]


def test_resaved_copies_stay_on_one_side_and_are_counted(tmp_path):
    originals = photos()
    for index, photo in enumerate(originals):
        folder = tmp_path / "ab"[index % 2]
        folder.mkdir(exist_ok=True)
        photo.save(folder / f"{index}_.png")
        photo.save(folder / f"{index}_.bmp")
        photo.resize((48, 48)).save(folder / f"{index}_.jpg", quality=70)
    with pytest.warns(
        UserWarning, match=f"{2 * len(originals)} training images are copies.*0_.jpg"
    ):
        dataset = load_dataset(tiny({"data.name": tmp_path}))
    parts = dataset.train, dataset.holdout, dataset.test
    sides = [{path.split("_")[0] for path in part.names} for part in parts]
    assert all(sides) and sum(map(len, sides)) == len(originals)


def dataset_of(pictures, labels, **more):
    arrays = {"train_images": np.stack(pictures), "train_labels": np.array(labels)}
    return load_dataset(solved(), array_source(arrays | more))


def solved(name="arrays", layout="auto"):
    return tiny({"method": "solved", "data.name": name, "data.layout": layout})


def test_pictures_from_a_fixed_camera_are_no_copies():
    views = np.repeat([np.asarray(photo) for photo in photos()[:2]], 10, axis=0)
    frames = np.uint8(views * 0.9 + noise(20, (64, 64, 3)) * 0.1)
    assert len(set(dataset_of(frames, np.arange(20) // 10).train.copies)) == 20


@pytest.mark.filterwarnings("error")
def test_distinct_screws_on_one_background_are_no_copies():
    rng, screws = np.random.default_rng(0), []
    for angle, *centre in rng.uniform([0, 56, 56], [6.3, 72, 72], (150, 3)):
        picture, half = (
            Image.new("L", (128, 128), 200),
            45 * np.array([np.cos(angle), np.sin(angle)]),
        )
        ImageDraw.Draw(picture).line([*(centre - half), *(centre + half)], 60, 12)
        screws.append(np.asarray(picture.resize((64, 64))) + rng.integers(0, 6, (64, 64), np.uint8))
    assert not dataset_of(screws, [0] * 150).exclusions


@pytest.mark.parametrize("frames", [3, 17, 60])
def test_frames_of_a_video_are_copies_at_any_count(frames):
    videos = np.stack(scenes(30)).repeat(frames, 0) + noise(30 * frames, (48, 64, 3)) // 24
    train = dataset_of(videos, np.arange(30).repeat(frames) % 2).train
    assert train.copies.tolist() == (frames * np.arange(30)).repeat(frames).tolist()


def test_mirrored_turned_and_brightened_copies_are_copies_and_are_listed(tmp_path):
    changes = {
        "own": lambda picture: picture,
        "mirrored": ImageOps.mirror,
        "upright": lambda picture: picture.transpose(Image.Transpose.ROTATE_90),
        "tilted": lambda picture: picture.rotate(10, Image.Resampling.BICUBIC),
        "bright": lambda picture: ImageEnhance.Brightness(picture).enhance(1.3),
    }
    pictures = {
        f"{n % 2}/{n}_{k}.jpg": change(each)
        for n, each in enumerate(scenes(30))
        for k, change in changes.items()
    }
    dataset = load_dataset(solved(save_pictures(tmp_path, pictures)))
    assert len(set(dataset.train.groups)) == 30 and len(dataset.exclusions) == 120
    assert all(each.path.split("_")[0] == each.same_as.split("_")[0] for each in dataset.exclusions)


def groups_in(folder, names, layout="auto"):
    save_pictures(folder, dict(zip(names, scenes(len(names)), strict=True)))
    return load_dataset(solved(folder, layout))


def test_the_name_before_rf_is_a_group(tmp_path):
    tags = [hashlib.md5(bytes(n)).hexdigest() for n in range(60)]
    names = [f"{n // 30}/img{n // 3}_jpg.rf.{tag}.jpg" for n, tag in enumerate(tags)]
    assert len(set(groups_in(tmp_path, names).train.groups)) == 20


@pytest.mark.parametrize(
    ("patients", "groups", "words"), [(20, 20, "are taken"), (4, 80, "are too few")]
)
def test_subfolders_are_groups_if_there_are_enough(patients, groups, words, tmp_path, capsys):
    names = [f"{'ab'[n // 40]}/patient{n % patients}/study/{n}.png" for n in range(80)]
    assert len(set(groups_in(tmp_path, names, "classes").train.groups)) == groups
    assert f"{patients} subfolders {words}" in capsys.readouterr().err


def test_a_test_image_of_a_training_patient_is_set_aside(tmp_path):
    names = [f"train/{n % 2}/p{n // 2}/{n}.png" for n in range(40)]
    dataset = groups_in(tmp_path, [*names, "test/0/p3/x.png", "test/0/p99/y.png"])
    assert dataset.test.names.tolist() == ["test/0/p99/y.png"]
    assert [each[:3] for each in dataset.exclusions] == [("test/0/p3/x.png", "test", "same group")]


def test_dicom_patients_are_groups(tmp_path, capsys):
    for index, pixels in enumerate(noise(24, (8, 8))):
        scan = pydicom.Dataset()
        scan.SOPClassUID, scan.PatientID = pydicom.uid.CTImageStorage, f"P{index // 4}"
        scan.set_pixel_data(pixels, "MONOCHROME2", 8)
        scan.save_as(tmp_path / f"{index}.dcm", enforce_file_format=True)
    assert len(set(load_dataset(solved(tmp_path)).train.groups)) == 6
    assert "6 patients are taken as groups" in capsys.readouterr().err


def test_one_picture_under_two_labels_trains_under_neither(tmp_path):
    pictures = {f"{'ab'[n % 2]}/{n}.png": each for n, each in enumerate(scenes(30))}
    marked = pictures["a/6.png"].copy()
    marked.paste("white", (20, 20, 24, 24))
    pictures |= {
        "b/same.png": pictures["a/0.png"],
        "b/mirrored.png": ImageOps.mirror(pictures["a/4.png"]),
        "b/marked.png": marked,
    }
    save_pictures(tmp_path, pictures)
    pictures["a/2.png"].save(tmp_path / "b/saved.jpg", quality=90)
    dataset = load_dataset(solved(tmp_path))
    assert set(dataset.contradicted.names) == {"a/0.png", "b/same.png"}
    # That the saved one is the same is a guess, so both train, and are left out together.
    group = dict(zip(dataset.train.names, dataset.train.groups, strict=True))
    assert len(group) == 32 and group["a/2.png"] == group["b/saved.jpg"]


@pytest.mark.parametrize("method", ["solved", "turing"])
def test_what_is_trained_on_is_left_out_of_the_other_splits_and_counted(method):
    pixels, labels = np.stack(scenes(90)), np.arange(90) % 2
    arrays = {"train_images": pixels[:50], "train_labels": labels[:50]}
    arrays |= {"val_images": pixels[46:70], "val_labels": labels[46:70]}
    arrays |= {
        "test_images": np.r_[pixels[:4] + 1, pixels[68:]],
        "test_labels": np.r_[labels[:4], labels[68:]],
    }
    dataset = load_dataset(tiny({"method": method}), array_source(arrays))
    np.testing.assert_array_equal(dataset.test.images[:], pixels[70:])
    assert dataset.exclusions.counts()["test"] == {"seen": 6}
    assert len(set(dataset.holdout.groups) & set(dataset.train.groups)) == 4 * (method == "solved")
    unlabelled = load_dataset(tiny({"method": method}), array_source(arrays | {"val_labels": None}))
    np.testing.assert_array_equal(unlabelled.ordinary.images[:], pixels[50:70])


def test_named_groups_are_never_split(tmp_path):
    for index, image in enumerate(noise(120, (8, 8))):
        folder = tmp_path / "ab"[index % 2]
        folder.mkdir(exist_ok=True)
        Image.fromarray(image).save(folder / f"patient{index // 6}-{index}.png")
    dataset = load_dataset(tiny({"data.name": tmp_path, "data.groups": r"(patient\d+)-"}))
    parts = dataset.train, dataset.holdout, dataset.test
    sides = [{path[2:].split("-")[0] for path in part.names} for part in parts]
    assert all(sides) and sum(map(len, sides)) == 20


def test_labels_of_object_dtype():
    assert as_labels(np.array([10, 2], object), 2, "y").tolist() == [10, 2]
    assert as_labels(np.array(["é".encode(), b"b"]), 2, "y").tolist() == ["é", "b"]
    for missing in (None, float("nan")):
        with pytest.raises(TuringError, match=f"no label at row 1, only {missing}"):
            as_labels(["cat", missing], 2, "y")


def test_cells_find_the_copies_that_all_pairs_find_with_work_in_proportion(monkeypatch):
    monkeypatch.setattr(duplicates, "_MOST_FOR_ALL_PAIRS", 500)
    monkeypatch.setattr(duplicates, "_MOST_IN_A_CELL", 128)
    monkeypatch.setattr(runs, "_MOST_SEARCHED_FOR_COPIES", 2000)
    rng, labels = np.random.default_rng(0), np.zeros(4000)
    x = rng.standard_normal((4000, 64))
    # Pairs, and a video that is larger than a cell.
    expected = np.r_[np.arange(3500), 1 + np.arange(200), np.zeros(300, int)]
    x = x[expected] + 0.05 * rng.standard_normal(x.shape)
    np.testing.assert_array_equal(duplicates.near_copies(x, labels, 2.0), expected)
    assert sum(len(cell) ** 2 for cell in duplicates._cells(x)) <= 6 * 128 * len(x)
    later = duplicates.near_copies(x[:3700], labels[:3700], 2.0, start=3500)
    np.testing.assert_array_equal(later, expected[:3700])
    # A run that began before there were cells goes on with the split that it had.
    np.testing.assert_array_equal(runs._among_all_pairs(x, labels, 2.0), range(4000))
