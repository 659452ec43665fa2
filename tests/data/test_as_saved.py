"""Files and arrays as other tools hand them over: read rightly, or refused by their cause."""

import json
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import save_file
from scipy.special import expit, log_softmax, softmax

import turing_jax
from tests.data.test_additions import read, review
from tests.data.test_folders import classes_in, lay_out
from tests.experiment.test_published import write_lists
from tests.helpers import blobs, digits, noise, save_pictures, scenes, tiny, vit_weights
from turing_jax import TuringError, fit_detector, fit_features
from turing_jax.config import load_config, override
from turing_jax.data.arrays import as_labels
from turing_jax.data.dataset import load_dataset, load_ood
from turing_jax.data.discovery.masks import read_mask
from turing_jax.data.discovery.reviews import read_rows
from turing_jax.models.backbones import load_weights

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", ["no_label", "_unlabeled", "Unlabelled"])
def test_a_labelling_tools_folder_of_the_unlabelled_is_no_class(name, tmp_path):
    lay_out(tmp_path, "cat/", f"{name}/")
    with pytest.raises(TuringError, match="may be a class.*data.layout=classes"):
        classes_in(tmp_path)
    lay_out(tmp_path, "dog/")
    with pytest.warns(UserWarning, match="2 pictures have no label"):
        assert classes_in(tmp_path) == {"train": ["cat", "dog"]}
    assert name in classes_in(tmp_path, "classes")["train"]


@pytest.mark.parametrize("split", ["train/", ""])
def test_fiftyones_labels_are_named(split, tmp_path):
    lay_out(tmp_path, f"{split}data/")
    Path(f"{split}labels.json").write_text('{"classes": ["a", "b"], "labels": {"0": 0, "1": 1}}')
    with pytest.raises(TuringError, match=f"{split}labels.json, which is not read"):
        classes_in(tmp_path)


@pytest.mark.parametrize("saved", [str.title, "Reviewed in March\n\n{}".format])
def test_a_reviews_table_may_have_other_headings_and_a_title(saved, tmp_path):
    names = [f"{name}/{n}.png" for name in ("cat", "dog") for n in range(4)]
    save_pictures(tmp_path / "pets", dict(zip(names, scenes(8), strict=True)))
    review(table := tmp_path / "r.csv", {"pets/cat/0.png": None, "pets/cat/1.png": "dög"})
    expected, (header, rest) = read_rows(table), table.read_text().split("\n", 1)
    table.write_text(f"{saved(header)}\n{rest}")
    assert read_rows(table) == expected
    assert "cat/0.png" not in read("pets", "r.csv").train.names
    table.write_text(table.read_text(), "cp1252")
    for call in (lambda: read_rows(table), lambda: read("pets", "r.csv")):
        with pytest.raises(TuringError, match="not CSV in UTF-8"):
            call()


def test_a_mask_marks_all_that_is_not_zero_but_for_a_lossy_files_noise():
    values = np.zeros((64, 64), np.uint8)
    values[3:13, 3:13], values[21:31, 3:13], values[43:53, 35:45] = 1, 2, 4
    for name, pixels in {
        "a.png": values,
        "b.png": np.uint16(values),
        "c.jpg": 255 * (values > 0),
    }.items():
        Image.fromarray(pixels.astype(np.uint8) if name == "c.jpg" else pixels).save(
            name, quality=85
        )
        np.testing.assert_array_equal(read_mask(name), values > 0)


def test_a_folder_of_masks_for_one_picture_gives_their_union(tmp_path):
    names = ["train/good/0.png", "train/good/1.png", "test/good/000.png", "test/bent/000.png"]
    pictures, marks = dict(zip(names, scenes(4), strict=True)), np.zeros((2, 48, 64), np.uint8)
    marks[0, :9, :9], marks[1, 30:, 50:] = 255, 254
    pictures |= {f"ground_truth/bent/000/00{n}.png": Image.fromarray(marks[n]) for n in (0, 1)}
    config = override(load_config("inspect"), {"data.name": save_pictures(tmp_path, pictures)})
    ((part,),) = load_ood(config, load_dataset(config)).values()
    np.testing.assert_array_equal(read_mask(part.samples.masks[0]), marks.any(0))


@pytest.fixture
def lists(tmp_path):
    (pixels, labels), wide = digits("train"), noise(2, (8, 16, 1))
    sets = {
        "train_cifar10": (pixels[:60], labels[:60]),
        "test_cifar10": (pixels[60:80], labels[60:80]),
    }
    return write_lists(tmp_path, sets | {"test_texture": (wide, [-1, -1])})


def test_openoods_pictures_are_cropped_and_get_no_bars(lists):
    config = tiny({"data.name": lists, "data.ood": ""})
    (part,) = load_ood(config, load_dataset(config))["texture"]
    np.testing.assert_array_equal(part.samples.images[:], noise(2, (8, 16, 1))[:, :, 4:12])


def test_a_list_is_read_past_a_blank_line_or_else_refused(lists, tmp_path):
    path, config = lists / "train_cifar10.txt", tiny({"data.name": tmp_path})
    text = path.read_text("utf-8-sig")
    path.write_text("\n" + text)
    dataset = load_dataset(config)
    assert (len(dataset.train + dataset.holdout), len(dataset.test)) == (60, 20)
    path.write_text(text, "utf-16")
    with pytest.raises(TuringError, match="train_cifar10.txt, line 1"):
        load_dataset(config)


def test_imagenet200s_labels_are_not_taken_for_imagenets_first(lists, tmp_path):
    for path in lists.glob("*cifar10.txt"):
        path.rename(str(path).replace("_cifar10", "_imagenet200"))
    head = {"classifier.weight": np.ones((1000, 8), "f4"), "classifier.bias": np.ones(1000, "f4")}
    save_file(head, "model.safetensors")
    settings = {"data.name": lists, "model.pretrained": "model.safetensors", "data.image_size": 16}
    with pytest.raises(TuringError, match="number their 200 classes from 0.*has 1000"):
        load_dataset(override(load_config("pretrained"), settings))


@pytest.mark.parametrize(
    ("backbone", "stated"),
    [
        ("resnet50", {"architecture": "resnetblur50"}),
        ("dinov2_small", {"num_attention_heads": 12}),
        ("siglip2_base", {"vision_config": {"hidden_act": "quick_gelu"}}),
    ],
)
def test_another_networks_weights_are_refused_by_their_config(backbone, stated):
    save_file(vit_weights(), "model.safetensors")
    Path("config.json").write_text(json.dumps(stated))
    settings = {"model.backbone": backbone, "model.pretrained": "model.safetensors"}
    with pytest.raises(TuringError, match=f"config.json of .* states .*backbone={backbone} has"):
        load_weights(override(load_config("photos"), settings), [])


def test_one_logit_is_a_binary_classifiers():
    (x, _), weights = blobs(50, 0), blobs(48, 1, dims=1)[0] / 9
    logits = x @ weights + 0.5
    found = fit_detector("msp", logits=logits).score(logits=logits)
    np.testing.assert_allclose(found, expit(-abs(logits[:, 0])), atol=1e-5)
    found = fit_detector("fdbd", features=x, weights=weights, bias=[0.5]).score(features=x)
    distances = abs(logits[:, 0]) / np.linalg.norm(weights)
    np.testing.assert_allclose(found, -distances / np.linalg.norm(x - x.mean(0), axis=1), atol=1e-4)


def test_normalised_logits_and_a_wild_row_are_named():
    x, labels = blobs(50, 0, dims=4)
    assert fit_detector("msp").score(logits=log_softmax(x, 1)).std() > 0.1
    for normalised, words in ((log_softmax, "log-probabilities"), (softmax, "are probabilities")):
        with pytest.raises(TuringError, match=words):
            fit_detector("energy", logits=normalised(x, 1))
        with pytest.raises(TuringError, match=words):
            fit_detector("energy").score(logits=normalised(x, 1))
    x[37] *= 1e6
    batches = [{"features": x[at : at + 1], "labels": labels[at : at + 1]} for at in range(50)]
    with pytest.raises(TuringError, match="in the features, row 37 holds"):
        fit_detector("mahalanobis", batches)


def test_the_label_minus_one_is_asked_about_unless_the_task_is_binary():
    x, labels = blobs(90, 1)
    with pytest.raises(TuringError, match="mark strays. For strays, set data.classes=0,1;"):
        fit_features(x, labels - 1)
    for classes in ([0, 1], [-1, 0, 1]):
        assert fit_features(x, labels - 1, {"data.classes": classes}).class_names == classes
    assert fit_features(x, np.where(labels, 1, -1)).class_names == [-1, 1]


class Tensor:
    """As PyTorch's behave in a list."""

    ndim = 0

    def __init__(self, value):
        self.item = lambda: value


def test_scalar_tensors_and_generators_are_taken_as_lists_are(small_vit, tmp_path):
    for kind in (Tensor, jnp.asarray):
        assert as_labels([kind(3), kind(0)], 2, "labels").tolist() == [3, 0]
    save_pictures(tmp_path, {f"{n}.png": each for n, each in enumerate(scenes(8))})
    labels = (n % 2 for n in range(8))
    model = turing_jax.fit(tmp_path.glob("*.png"), labels, small_vit, config="photos")
    assert model.class_names == [0, 1] and model.scorer.verdict.calibration_size == 8


def test_a_video_is_named_as_one(tiny_run, tmp_path):
    Path("clip.mp4").write_bytes(b"\0\0\0\x18ftypmp42\0\0\0\0mp42isom" + bytes(99))
    errors = turing_jax.load(tiny_run).predict(["clip.mp4", tmp_path]).error
    assert len(errors) == 2 and all(
        "video is not read; docs/inspection.md" in each for each in errors
    )
