"""Folders as other tools export them: masks, products, spellings, and names that clash."""

import warnings

import numpy as np
import pytest
from PIL import Image

import turing_jax
from tests.data.test_folders import classes_in, lay_out
from tests.helpers import digits, save_pictures, scenes, tiny
from turing_jax import TuringError, experiment
from turing_jax.config import load_config, override
from turing_jax.data.dataset import load_dataset
from turing_jax.data.discovery.listing import read_listing
from turing_jax.data.discovery.manifest import Hints
from turing_jax.report.summary import summary

MASK = Image.fromarray(np.uint8(np.eye(8) * 255))


@pytest.mark.parametrize(
    ("pictures", "masks"),
    [
        ("good/ crack/", "ground_truth/0.png ground_truth/crack/1.png"),
        ("good/ crack/", "crack/0_mask.png crack/0_mask_1.png good/1_GT.bmp"),
        ("good/images/ crack/images/", "good/masks/0.png crack/masks/a.png"),
        ("good/ crack/", "masks/0.png masks/1.png"),
    ],
)
def test_masks_are_passed_over_and_that_is_said(pictures, masks, tmp_path):
    lay_out(tmp_path, *pictures.split())
    save_pictures(tmp_path, dict.fromkeys(masks.split(), MASK))
    with warnings.catch_warnings(action="error"):
        said = read_listing(tmp_path, Hints()).describe()
    assert "all: 4 pictures; crack 2, good 2" in said and "passed over, as masks" in said


def test_photos_of_masks_are_a_class(tmp_path):
    lay_out(tmp_path, "mask/", "no_mask/", "masks/", "hats/a_mask.png")
    assert classes_in(tmp_path) == {"train": ["hats", "mask", "masks", "no_mask"]}


@pytest.mark.parametrize(
    "names", ["train/OK/ train/NG/ test/ok/ test/ng/", "OK/ OK/a.png ok/b.png NG/ NG_/c.png"]
)
def test_spellings_of_a_class_are_matched_with_a_note(names, tmp_path):
    lay_out(tmp_path, *(name.replace("_", " ") for name in names.split()))
    assert all(each == ["NG", "OK"] for each in classes_in(tmp_path).values())
    assert "'ok' as 'OK'" in read_listing(tmp_path, Hints()).describe()


def test_letters_that_differ_in_case_are_asked_about(tmp_path):
    lay_out(tmp_path, "A/", "a/")
    with pytest.raises(TuringError, match="differ only in case.*data.layout=classes"):
        classes_in(tmp_path)
    assert classes_in(tmp_path, "classes") == {"train": ["A", "a"]}


def test_several_products_are_refused_with_the_folder_of_one(tmp_path):
    parts = ("train/good/", "test/good/", "test/bent/", "ground_truth/bent/")
    lay_out(tmp_path, *(f"mvtec/{name}/{part}" for name in ("bottle", "screw") for part in parts))
    with pytest.raises(
        TuringError, match="bottle, screw each .*=inspect .* one, as .*mvtec/bottle"
    ):
        classes_in(tmp_path)
    with warnings.catch_warnings(action="error"):
        found = classes_in(tmp_path / "mvtec/bottle")
    assert found == {"train": ["good"], "test": ["bent", "good"]}


@pytest.mark.slow
def test_one_class_has_its_folders_name_and_defects_alone_can_test_it(small_vit, tmp_path):
    pictures = iter(scenes(60))
    folders = {"set/train/good": 24, "set/test/bent": 4, "new/ok": 6, "new/NG": 6, "new2/good": 6}
    for folder, count in folders.items():
        save_pictures(tmp_path / folder, {f"{n}.png": next(pictures) for n in range(count)})
    config = override(load_config("photos"), small_vit | {"data.name": tmp_path / "set"})
    said = summary(experiment.run(config, tmp_path / "run"))
    assert "There is no test set" in said and "of images of unknown classes" in said
    (tmp_path / "set/train/good").rename(tmp_path / "OK")
    model = turing_jax.fit(tmp_path / "OK", settings=small_vit, config="photos")
    assert model.class_names == ["OK"]
    assert model.evaluate(tmp_path / "new")["unseen"] == {"NG": 6}
    assert model.evaluate(tmp_path / "new2")["classes"]["OK"]["images"] == 6
    with pytest.raises(TuringError, match="NG, OK may hold defects"):
        model.calibrate(tmp_path / "new")


def test_a_folder_with_a_public_sets_name_is_asked_about(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    public = load_dataset(tiny()).digest
    save_pictures(
        tmp_path / "digits", {f"{'ab'[n % 2]}/{n}.png": p for n, p in enumerate(scenes(20))}
    )
    with pytest.raises(TuringError, match="write ./digits for the folder, or public:digits for"):
        load_dataset(tiny())
    assert load_dataset(tiny({"data.name": "public:digits"})).digest == public
    assert load_dataset(tiny({"data.name": "./digits"})).class_names == ["a", "b"]


@pytest.mark.parametrize("blank", ["", " "])
def test_blank_text_is_no_label(blank):
    with pytest.raises(TuringError, match="no label at row 2"):
        turing_jax.fit(digits()[0][:4], ["a", "b", blank, "a"])
