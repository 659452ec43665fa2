"""Folders as people really lay them out."""

import itertools
import os
import random
import warnings
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.helpers import digits, noise, save_digits, tiny
from turing_jax import TuringError, experiment
from turing_jax.data import cache
from turing_jax.data.dataset import load_dataset, load_ood
from turing_jax.data.discovery.files import find_pictures
from turing_jax.data.discovery.listing import read_listing
from turing_jax.data.discovery.manifest import Hints
from turing_jax.data.images import preprocess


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
    save_digits(tmp_path / "Validation", {1: "1"}, "test", each=3)
    save_digits(tmp_path / "test", {2: "2", 3: "10"}, "test", each=2)
    dataset = dataset_of(tmp_path)
    assert dataset.class_names == ["1", "2", "10"]
    assert (len(dataset.train), len(dataset.holdout)) == (120, 3)
    assert [dataset.class_names[label] for label in dataset.test.labels] == ["10", "10", "2", "2"]
    save_digits(tmp_path / "test", {4: "zebra"}, "test", each=1)
    with pytest.raises(TuringError, match="class 'zebra' that training lacks"):
        dataset_of(tmp_path)


def test_the_cache_decodes_only_what_changed(tmp_path, monkeypatch):
    paths, decoded = list(find_pictures(save_digits(tmp_path, {0: "a"}, each=3))), []
    real = preprocess.read_picture
    monkeypatch.setattr(preprocess, "read_picture", lambda *a: decoded.append(a[0]) or real(*a))

    def read():
        decoded.clear()
        return cache.pictures(tmp_path, paths, preprocess.Preprocessing((8, 8, 1)))[0]

    expected = [np.asarray(Image.open(path))[..., None] for path in paths]
    read()
    np.testing.assert_array_equal(read(), expected)
    assert not decoded
    folder = cache._entry("pictures", (tmp_path, preprocess.Preprocessing((8, 8, 1))))
    with open(folder / "pixels.npy", "r+b") as file:
        file.seek(-20, os.SEEK_END)
        file.write(b"x" * 20)
    np.testing.assert_array_equal(read(), expected)
    Image.new("L", (8, 8), 7).save(paths[1])
    np.testing.assert_array_equal(read(), [expected[0], np.full((8, 8, 1), 7), expected[2]])
    assert decoded == [paths[1]]
    monkeypatch.setattr(cache, "VERSION", cache.VERSION + 1)
    assert len(read()) == len(decoded) == 3


def lay_out(root, *names):
    """One picture for each name; a name that ends in a slash is a folder for two."""
    files = [f for n in names for f in ([n + "0.png", n + "1.png"] if n[-1] == "/" else [n])]
    for index, name in enumerate(files):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(noise(1, (8, 8), index)[0]).save(root / name, "PNG")


def classes_in(root, layout="auto"):
    splits = read_listing(root, Hints(layout)).splits.items()
    return {role: sorted({str(entry.label) for entry in entries}) for role, entries in splits}


PETS = ["cat", "dog"]


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("training_set", "test_set"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("Train Set", "Test Set"),
        ("PetImages/pets_train", "PetImages/pets_test"),
        ("train2017", "eval"),
    ],
)
def test_splits_are_found_whatever_their_names(train, test, tmp_path):
    lay_out(tmp_path, *(f"{split}/{name}/" for split in (train, test) for name in PETS))
    assert classes_in(tmp_path) == {"train": PETS, "test": PETS}


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("bus/ car/ train/steam/ train/diesel/", {"train": ["bus", "car", "train"]}),
        ("flask/ test_tube/ train/", {"train": ["flask", "test_tube", "train"]}),
        ("PetImages/cat/ PetImages/dog/", {"train": PETS}),
        ("cat/train/ cat/test/ dog/train/ dog/test/", {"train": PETS, "test": PETS}),
        ("train/cat/ train/dog/ dev/cat/", {"train": PETS, "val": ["cat"]}),
        ("cat/a.mpo cat/b dog/c.jpg_large", {"train": PETS}),
        ("train/good/ test/good/ test/bent/", {"train": ["good"], "test": ["bent", "good"]}),
    ],
)
def test_layouts(names, expected, tmp_path):
    lay_out(tmp_path, *names.split())
    assert classes_in(tmp_path) == expected


def test_unclear_roles_are_named_with_the_setting_that_settles_them(tmp_path):
    lay_out(tmp_path, "a/cat/", "a/dog/", "b/cat/", "b/dog/")
    with pytest.raises(TuringError, match="a, b in .* roles are unclear; set data.layout"):
        classes_in(tmp_path)
    assert classes_in(tmp_path, "classes") == {"train": ["a", "b"]}
    assert classes_in(tmp_path, "train=b,test=a") == {"train": PETS, "test": PETS}


def test_what_is_not_used_is_named(tmp_path):
    lay_out(tmp_path, "train/cat/", "train/dog/", "val/cat/", "valid/cat/", "train/cat/raw.cr2")
    (tmp_path / "train/bird").mkdir()
    with pytest.warns(UserWarning) as caught:
        said = read_listing(tmp_path, Hints()).describe()
    assert "train: 4 pictures; cat 2, dog 2" in said
    for words in ("raw.cr2", "used: val;", "no classes: bird"):
        assert any(words in str(warning.message) for warning in caught)


@pytest.mark.parametrize("seed", range(40))
def test_in_any_layout_a_picture_has_its_class_or_is_named(seed, tmp_path):
    rng, truth = random.Random(seed), {}
    classes = rng.sample(["cat", "Dog", "bus", "test_tube", "2", "é 猫", "train"], 3)
    names = [["train", "Training_Set", "x_train"], ["test", "eval", "TEST"], ["val", "dev", "misc"]]
    splits = [rng.choice(each) for each in names[: rng.randint(1, 3)]] if seed % 3 else [""]
    wrapper = rng.choice(["", "data", "a/b"])
    for split, name in itertools.product(splits, classes):
        for index in range(2):
            ending = rng.choice(
                [".png", ".PNG", ".jpeg", ".mpo", "", ".png.bak", ".nef"][: 1 + 6 * index]
            )
            below = rng.choice(["", "", f"{name} batch"])
            truth[Path(wrapper, split, name, below, f"{len(truth)}x{ending}").as_posix()] = (
                name,
                split,
            )
    lay_out(tmp_path, *truth)
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            listing = read_listing(tmp_path, Hints())
        except TuringError as error:
            assert "data.layout" in str(error) and "train" in classes
            return
    used = {entry.name: entry.label for entries in listing.splits.values() for entry in entries}
    said = listing.describe() + "".join(str(warning.message) for warning in caught)
    for path, (name, split) in truth.items():
        assert used[path] == name if path in used else path in said or f"used: {split};" in said


def test_a_validation_folder_without_labels_calibrates_the_verdict(tmp_path):
    save_digits(tmp_path / "data/train", {0: "a", 1: "b"}, each=60)
    (tmp_path / "data/val").mkdir()
    for index, image in enumerate(digits()[0][digits()[1] < 2][:70]):
        Image.fromarray(image[..., 0]).save(tmp_path / f"data/val/{index}.png")
    figures = experiment.run(tiny({"data.name": tmp_path / "data"}), tmp_path / "run")
    assert figures["set_aside"] == {"validation": {"outlier": 1}}
    assert figures["verdict"]["calibration_images"] == 69 + 10  # and half of the hold-out


def test_a_crop_that_cannot_fit_is_refused_before_decoding(tmp_path, monkeypatch):
    save_digits(tmp_path / "data", {0: "a", 1: "b"}, each=3)
    monkeypatch.setattr(cache, "pictures", None)
    with pytest.raises(TuringError, match="data.crop=8 is too large"):
        experiment.run(tiny({"data.name": tmp_path / "data", "data.crop": 8}), tmp_path / "run")


def test_class_names_may_be_typed_decomposed_and_a_set_named_in_latin_1(tmp_path):
    save_digits(tmp_path / "data", {0: "café", 1: "b", 2: "c"}, each=10)
    strays = save_digits(tmp_path / os.fsdecode(b"caf\xe9"), {5: "x"}, each=2)
    config = tiny(
        {"data.name": tmp_path / "data", "data.classes": "cafe\u0301,b", "data.ood": strays}
    )
    dataset = load_dataset(config)
    assert dataset.class_names == ["b", "café"]
    assert list(load_ood(config, dataset)) == ["caf_xe9"]
