"""The recipe `pretrained` on a narrow ViT with random weights, and OpenOOD's lists."""

import json
import re
import shutil

import numpy as np
import onnxruntime
import pytest
from PIL import Image
from safetensors.numpy import save_file
from sklearn.metrics import roc_auc_score, roc_curve

import turing_jax
from tests.helpers import arrays_in, digits, noise, save_digits, scenes, tiny, vit_weights
from tests.models.test_vit import reference
from turing_jax import TuringError, experiment
from turing_jax.config import load_config, override
from turing_jax.data.classes import of_a_classifier
from turing_jax.data.dataset import load_dataset, load_ood
from turing_jax.data.images.preprocess import Preprocessing
from turing_jax.experiment.compare_runs import read_runs
from turing_jax.models import weights
from turing_jax.report.comparison import cells
from turing_jax.report.summary import summary

NAMES = ["zero, nought", "one", "crane", "crane", "never seen"]
TIMM = {"input_size": [3, 42, 42], "crop_pct": 0.875, "mean": [0.5] * 3, "std": [0.25] * 3}
HEAD = {
    "classifier.weight": noise(5, (128,)) / np.float32(500),
    "classifier.bias": np.ones(5, "f4"),
}


def write_lists(root, sets):
    """As OpenOOD's download has them. `sets` gives each list's pixels and labels."""
    (lists := root / "benchmark_imglist/cifar10").mkdir(parents=True)
    for name, (pixels, labels) in sets.items():
        (root / "images_classic" / name).mkdir(parents=True)
        for row, image in enumerate(pixels):
            Image.fromarray(image[..., 0]).save(root / "images_classic" / name / f"a {row}.png")
        lines = [f"{name}/a {row}.png {label}\r\n" for row, label in enumerate(labels)]
        (lists / f"{name}.txt").write_text("".join(lines) + "\n", "utf-8-sig")
    return lists


@pytest.fixture(scope="module")
def lists(tmp_path_factory):
    (pixels, labels), (tested, truth) = digits("train"), digits()
    known, inside = np.flatnonzero(labels < 4), truth < 4
    return write_lists(
        tmp_path_factory.mktemp("openood"),
        {
            "train_cifar10": (pixels[known[:120]], labels[known[:120]]),
            "val_cifar10": (pixels[known[120:180]], labels[known[120:180]]),
            "test_cifar10": (tested[inside][:50], truth[inside][:50]),
            "test_cifar100": (tested[truth == 4][:30], [-1] * 30),
            "test_tin": (tested[truth == 5][:10], [-1] * 10),
            "test_svhn": (noise(20), [-1] * 20),
            "test_cifar10c": (noise(3, seed=1), [0] * 3),
        },
    )


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    folder = tmp_path_factory.mktemp("classifier")
    save_file(vit_weights(128) | HEAD, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"pretrained_cfg": TIMM, "label_names": NAMES}))
    return {"model.backbone": "dinov2_small", "model.width": 128, "model.pretrained": str(folder)}


def recipe(settings):
    return override(load_config("pretrained"), settings)


@pytest.mark.slow
def test_a_published_classifier_keeps_its_logits_and_gets_openoods_means(
    lists, published, tmp_path
):
    config, run = recipe(published | {"data.name": lists}), tmp_path / "run"
    figures, model = experiment.run(config, run), turing_jax.load(run)
    assert model.class_names == ["zero, nought", "one", "crane (2)", "crane (3)", "never seen"]
    assert figures["train"]["steps"] == 0 and not (run / "checkpoints").exists()
    assert experiment.run(config, run) == figures

    (picture,) = scenes(1, size=(90, 60))
    pixels = np.asarray(picture.resize((72, 48), Image.Resampling.BICUBIC))[3:45, 15:57]
    token = reference(vit_weights(128), (pixels / 255 - 0.5) / 0.25)[0]
    logits = HEAD["classifier.weight"] @ token + 1
    np.testing.assert_allclose(model.outputs([picture])["logits"][0], logits, atol=1e-3)

    scores, aurocs, alarms = arrays_in(run / "scores.npz"), [], []
    for name in ("cifar100", "tin"):
        values = np.r_[scores["test/vim"], scores[f"{name}/vim"]]
        flagged, caught, _ = roc_curve(np.arange(len(values)) >= 50, values)
        aurocs.append(roc_auc_score(np.arange(len(values)) >= 50, values))
        alarms.append(flagged[np.argmax(caught >= 0.95)])
    row = rf"vim +{100 * np.mean(aurocs):.2f} +{100 * np.mean(alarms):.2f}"
    assert re.search(row, summary(figures)) and "far-OOD (1 of 4 sets) AUROC" in summary(figures)
    assert "near-OOD FPR95" in (run / "report.html").read_text()
    (cell,) = [c for c in cells(read_runs([run]), scores=["vim"]) if c.column == "near-OOD"]
    assert cell.mean == pytest.approx(np.mean(aurocs))

    new = model.evaluate(lists)
    assert new["accuracy"] == figures["accuracy"] and new["images"]["test"] == 50
    model.export(tmp_path / "m.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    (found,) = session.run(["uncertainty"], {"pixels": np.asarray(picture)[None]})
    np.testing.assert_allclose(found, model.predict([picture]).uncertainty, rtol=0.02)


@pytest.mark.parametrize("above", [False, True])
def test_lists_are_a_source_for_any_method(lists, above):
    name = lists.parent.parent if above else lists
    config = tiny({"data.name": name, "data.ood": "svhn", "data.train_limit": 100})
    dataset = load_dataset(config)
    assert [len(part) for part in (dataset.train, dataset.holdout, dataset.test)] == [100, 60, 50]
    pixels, labels = digits()
    np.testing.assert_array_equal(dataset.test.images[:], pixels[labels < 4][:50])
    np.testing.assert_array_equal(dataset.test.labels, labels[labels < 4][:50])
    assert (dataset.test.root / dataset.test.names[0]).is_file()
    sizes = {name: len(parts[0].samples) for name, parts in load_ood(config, dataset).items()}
    assert sizes == {"cifar100": 30, "tin": 10, "svhn": 20}


@pytest.mark.parametrize(
    ("line", "words"),
    [("x.png\n", "line 1: it must be a picture's path and a number"), ("x.png 1\n", "names x.png")],
)
def test_a_bad_list_is_named(lists, line, words, tmp_path):
    root = shutil.copytree(lists.parent.parent, tmp_path / "data")
    (root / "benchmark_imglist/cifar10/val_cifar10.txt").write_text(line)
    with pytest.raises(TuringError, match=f"val_cifar10.txt,? {words}"):
        load_dataset(tiny({"data.name": root}))


def test_labels_name_published_classes():
    classes = ["tench, Tinca tinca", "goldfish", "great white shark, man-eater"]
    found = of_a_classifier(["Tench", "great_white_shark", "1", "cat"], classes)
    assert found == {"Tench": classes[0], "great_white_shark": classes[2], "1": classes[1]}
    ids = ["n01484850", "n01440764", "n01443537"]
    assert of_a_classifier(ids, classes)["n01484850"] == classes[2]
    assert of_a_classifier(ids[:2], classes) == of_a_classifier("abc", classes) == {}
    assert of_a_classifier("cab", list("012")) == {"a": "0", "b": "1", "c": "2"}


def test_what_a_published_classifier_cannot_take_is_refused(published, small_vit, tmp_path):
    with pytest.raises(TuringError, match="has no class 'cat'; label the images with its names"):
        turing_jax.fit(scenes(4), ["one", "cat"] * 2, published, config="pretrained")
    headless = small_vit | {"model.backbone": "dinov2_small"}
    with pytest.raises(TuringError, match="these weights have no classifier"):
        turing_jax.fit(scenes(4), [0, 1] * 2, headless, config="pretrained")
    with pytest.raises(TuringError, match="not known how .* resizes pictures"):
        weights.published_resizing(small_vit["model.pretrained"])


def test_transformers_resizing_stretches_and_decodes_in_full(tmp_path):
    save_file(HEAD, tmp_path / "model.safetensors")
    (tmp_path / "preprocessor_config.json").write_text('{"size": 32}')
    scenes(1, size=(1600, 900))[0].save(path := tmp_path / "large.jpg")
    expected = Image.open(path).resize((32, 32), Image.Resampling.BILINEAR)
    found = Preprocessing(**weights.published_resizing(str(tmp_path)))(path)
    np.testing.assert_array_equal(found, expected)


def test_cropping_a_long_strip_enlarges_only_its_middle():
    strip = np.zeros((1, 100_001, 3), np.uint8)
    strip[:, 49_990:50_010] = 200
    assert (Preprocessing((224, 224, 3), framing="crop", short_side=235)(strip) == 200).all()


def test_lists_of_ones_own_are_searched_for_copies_and_yield_to_class_folders(lists, tmp_path):
    root = shutil.copytree(
        lists.parent.parent / "images_classic", tmp_path / "images_classic"
    ).parent
    for role in ("train", "test"):
        shutil.copy(lists / f"{role}_cifar10.txt", root / f"{role}_mine.txt")
    dataset = load_dataset(tiny({"data.name": root}))
    assert dataset.class_names == [0, 1, 2, 3] and dataset.train.sketches is not None
    save_digits(root, {0: "zero", 1: "one"})
    shutil.rmtree(root / "images_classic")
    assert load_dataset(tiny({"data.name": root})).class_names == ["one", "zero"]
