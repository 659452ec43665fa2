"""The same promises from folders of pictures, on a narrow ViT with random weights."""

import shutil

import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageOps
from safetensors.numpy import save_file

import turing_jax
from tests.helpers import (
    digits,
    noise,
    rows_in,
    save_pictures,
    scenes,
    vit_weights,
)
from turing_jax import TuringError, experiment
from turing_jax.config import load_config, override, shipped_configs
from turing_jax.data.dataset import load_dataset
from turing_jax.data.ood import shifted
from turing_jax.data.readers import Pictures


def photos(count, seed):
    """Reddish and bluish scenes in turn, under their classes' folders."""
    tints = {"red": [1.3, 1, 0.7], "blue": [0.7, 1, 1.3]}
    pairs = zip(list(tints) * count, scenes(count, seed), strict=False)
    return {
        f"{k}/secret{seed}-{n}.png": Image.fromarray(np.uint8(np.asarray(p) * tints[k]))
        for n, (k, p) in enumerate(pairs)
    }


@pytest.fixture(scope="module")
def train(small_vit):
    def train(folder, workdir, settings=None):
        settings = small_vit | {"data.name": folder, "data.image_size": 42} | (settings or {})
        return experiment.run(override(load_config("photos"), settings), workdir)

    return train


@pytest.fixture(scope="module")
def root(tmp_path_factory, train):
    root = tmp_path_factory.mktemp("pictures")
    save_pictures(root / "data/train", photos(80, 0))
    save_pictures(root / "data/val", photos(20, 1))
    save_pictures(root / "fresh", photos(200, 2))
    train(root / "data", root / "run")
    return root


def test_its_own_pictures_are_known_in_any_format_and_size(root, tmp_path):
    model = turing_jax.load(root / "run")
    saved = {name.replace(".png", ".jpg"): p.resize((96, 72)) for name, p in photos(80, 0).items()}
    for folder in (root / "data", root / "data/train", save_pictures(tmp_path / "saved", saved)):
        with pytest.raises(TuringError, match="have already fitted or calibrated"):
            model.evaluate(folder)
    save_pictures(tmp_path / "saved", photos(30, 2))
    figures = model.evaluate(tmp_path / "saved", ood=root / "data/val", output=tmp_path / "out")
    assert figures["images"] == {"test": 30} and not figures["ood"]
    assert figures["set_aside"] == {"test": {"seen": 80}, "val": {"seen": 20}}
    assert {row["path"] for row in rows_in(tmp_path / "out/set_aside.csv")} >= saved.keys()
    assert "80 test images have fitted" in (tmp_path / "out/report.html").read_text()


def test_names_and_pictures_stay_in_the_run_folder(root, tmp_path):
    handed = shutil.copytree(root / "run/model", tmp_path / "model")
    for path in handed.iterdir():
        assert b"secret" not in path.read_bytes() and bytes(root) not in path.read_bytes()
    one = [root / "fresh/red/secret2-0.png"]
    assert "/secret" in turing_jax.load(root / "run").predict(one, explain=True).nearest[0, 0]
    assert (
        turing_jax.load(handed)
        .predict(one, explain=True)
        .nearest[0, 0]
        .startswith("training image")
    )
    turing_jax.load(root / "run").evaluate(root / "fresh", output=tmp_path / "out")
    page = (tmp_path / "out/report.html").read_text()
    assert "secret2-" in page and "secret0-" not in page and str(root / "data") not in page


def test_a_roboflow_export_keeps_the_rate(root, train, tmp_path):
    changes = [
        lambda p: p,
        ImageOps.mirror,
        lambda p: p.rotate(180),
        lambda p: ImageEnhance.Brightness(p).enhance(1.1),
    ]
    pictures = {
        f"{name[:-4]}_jpg.rf.{number:032x}.png": change(picture)
        for name, picture in photos(80, 0).items()
        for number, change in enumerate(changes)
    }
    figures = train(save_pictures(tmp_path / "data", pictures), tmp_path / "run")
    assert figures["verdict"]["calibration_images"] == 80
    assert turing_jax.load(tmp_path / "run").predict(root / "fresh").flagged.mean() < 0.12


def test_a_harmless_change_passes_and_ruin_is_flagged(root):
    model = turing_jax.load(root / "run")
    pixels = model.description.reader.read(root / "fresh").images[:]
    usual = model.predict(pixels).flagged.mean()
    assert model.predict(shifted(pixels, "jpeg", 1)).flagged.mean() < usual + 0.1
    assert model.predict(pixels // 10).flagged.all()


def test_bad_pictures_and_contradictions_head_the_doubtful_list(train, tmp_path):
    pictures = photos(80, 0) | {
        f"red/black{n}.png": Image.fromarray(noise(1, (48, 64), n)[0] // 8) for n in range(4)
    }
    pictures["blue/again.png"] = pictures["red/secret0-0.png"]
    figures = train(save_pictures(tmp_path / "data", pictures), tmp_path / "run")
    listed = [(row["path"], row["reason"]) for row in rows_in(tmp_path / "run/doubtful_labels.csv")]
    assert listed[:4] == [(f"red/black{n}.png", "outlier") for n in range(4)]
    assert listed[4:6] == [("blue/again.png", "two labels"), ("red/secret0-0.png", "two labels")]
    assert figures["train"]["images"] == figures["images"]["test"] == 83


def test_one_class_is_not_calibrated_on_good_and_defective_folders(root, train, tmp_path):
    train(root / "data/train/red", tmp_path / "run")
    model = turing_jax.load(tmp_path / "run")
    for given in (root / "fresh", [root / "fresh/red", root / "fresh/blue"]):
        with pytest.raises(TuringError, match="give the folder of good images alone"):
            model.calibrate(given)
    assert model.calibrate(root / "fresh/red").predict(root / "fresh/blue").flagged.all()
    assert "nan" not in (tmp_path / "run/report.html").read_text().split()


@pytest.mark.slow
def test_other_groups_or_weights_are_solved_again_and_the_model_before_is_kept(
    root, train, tmp_path
):
    folder, ids = shutil.copytree(root / "data/train", tmp_path / "data"), []
    weights = tmp_path / "model.safetensors"
    for each, scale in ((1, 1), (1, 1), (2, 1), (2, 0.5)):
        rows = [f"{name},{name.split('/')[0]},g{n // each}" for n, name in enumerate(photos(80, 0))]
        (folder / "labels.csv").write_text("\n".join(["path,label,group", *rows]))
        save_file({name: scale * values for name, values in vit_weights().items()}, weights)
        figures = train(folder / "labels.csv", tmp_path / "run", {"model.pretrained": weights})
        assert figures["verdict"]["calibration_images"] == 80 // each
        ids.append(turing_jax.load(tmp_path / "run").id)
    assert ids[0] == ids[1] and len(set(ids)) == 3
    assert turing_jax.load(tmp_path / "run/model.previous").id == ids[2]


def test_a_network_with_no_groups_to_calibrate_on_is_refused_before_training(tmp_path):
    pixels, labels = digits("train")
    for test, words in (
        (None, "too few distinct images or groups"),
        (digits(), "left to calibrate on, too few"),
    ):
        with pytest.raises(TuringError, match=words):
            turing_jax.fit(
                pixels, labels, groups=np.arange(len(pixels)) % 2, test=test, workdir=tmp_path
            )
    assert not (tmp_path / "checkpoints").exists()


def test_only_the_cifar_recipes_flip():
    flipping = {name for name in shipped_configs() if load_config(name).data.flip}
    assert flipping == {name for name in shipped_configs() if name.startswith("cifar")}


@pytest.mark.parametrize(
    ("size", "setting", "shape"),
    [
        ((4096, 256), 224, (56, 896)),
        ((320, 240), 224, (196, 266)),
        ((99, 300), 224, (378, 126)),
        ((100, 96), 224, (224, 224)),
        ((50, 50), "448x112", (112, 448)),
    ],
)
def test_a_model_takes_its_shape_from_the_training_pictures(size, setting, shape, tmp_path):
    save_pictures(tmp_path, {f"{n}.png": each for n, each in enumerate(scenes(3, size=size))})
    config = override(load_config("photos"), {"data.name": tmp_path, "data.image_size": setting})
    assert load_dataset(config).reader.shape == (*shape, 3)


def test_a_square_stays_a_square_and_a_bar_a_bar():
    for width in (90, 270):
        picture = Image.new("L", (width, 90))
        picture.paste(255, (width // 3, 30, 2 * width // 3, 60))
        down, across = (Pictures((63, 63, 1))(picture)[..., 0] > 190).nonzero()
        assert (np.ptp(across) + 1) / (np.ptp(down) + 1) == pytest.approx(width / 90, rel=0.1)
