"""Each shipped recipe, in miniature, from picture files to verdicts.

The other tests compile without optimisation, for speed. The slow ones here compile as users do.
"""

import json

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import save_file

import turing_jax
from tests.helpers import (
    TURING,
    arrays_in,
    command,
    noise,
    rows_in,
    save_digits,
    save_pictures,
    vit_weights,
)
from tests.inspection.parts import blotted, miniature, texture
from tests.models.test_vit import as_siglip
from turing_jax import experiment
from turing_jax.config import load_config, override, shipped_configs

CLASSES = {0: "zero", 1: "one", 4: "four"}
STEM = "embeddings.patch_embeddings.projection.weight"
FROM_SCRATCH = {
    **{"model.backbone": "mlp", "model.width": 32, "exits.positions": "0,1", "exits.width": 16},
    **{"gp.features": 64, "gp.length_scale": 3.0, "sngp.features": 64, "ensemble.size": 2},
    **{"train.epochs": 30, "train.batch_size": 32, "train.learning_rate": 0.03},
    **{"data.crop": 1, "data.cutout": 2, "data.holdout": 0.2, "eval.shift_images": 8},
    "duq.centroid_size": 16,
    "duq.length_scale": 0.5,
    "duq.momentum": 0.9,
}
RESNET = {"model.backbone": "resnet14", "model.width": 8, "exits.positions": "2,4"}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Digits and strays; and good parts, with some that are blotted."""
    root = tmp_path_factory.mktemp("recipes")
    save_digits(root / "digits/train", CLASSES, each=130)
    save_digits(root / "digits/test", CLASSES, "test", each=20)
    strays = {f"{n}.png": Image.fromarray(each[..., 0]) for n, each in enumerate(noise(20))}
    save_pictures(root / "strays", strays)
    parts = {f"parts/{'train' if n < 30 else 'test'}/good/{n}.png": texture(n) for n in range(50)}
    parts |= {f"blotted/{n}.png": blotted(texture(100 + n), 8 * n, 40) for n in range(10)}
    return save_pictures(root, {name: Image.fromarray(each) for name, each in parts.items()})


def resnet18_weights(width):
    """Random ones under timm's names."""
    rng, weights, inputs = np.random.default_rng(0), {}, width

    def layer(convolution, norm, *shape):
        weights[f"{convolution}.weight"] = rng.normal(0, np.prod(shape[1:]) ** -0.5, shape)
        for name, value in {"weight": 1, "bias": 0, "running_mean": 0, "running_var": 1}.items():
            weights[f"{norm}.{name}"] = np.full(shape[0], value)

    layer("conv1", "bn1", width, 3, 7, 7)
    for stage, block in np.ndindex(4, 2):
        at, outputs = f"layer{stage + 1}.{block}", width * 2**stage
        layer(f"{at}.conv1", f"{at}.bn1", outputs, inputs, 3, 3)
        layer(f"{at}.conv2", f"{at}.bn2", outputs, outputs, 3, 3)
        if inputs != outputs:
            layer(f"{at}.downsample.0", f"{at}.downsample.1", outputs, inputs, 1, 1)
        inputs = outputs
    return {name: np.float32(values) for name, values in weights.items()}


def published_classifier(files, small_vit, folder):
    """The narrow ViT, under a last layer that least squares fits to its class tokens."""
    weights, timm = vit_weights(), {"input_size": [3, 28, 28], "crop_pct": 1.0}
    settings = {"model.backbone": "dinov2_small", "model.width": 64, "model.pretrained": folder}
    model = turing_jax.fit(files / "digits", None, small_vit, config="photos")
    paths = sorted(files.glob("digits/train/*/*"))
    tokens, names = 8 * model.embed(paths)[:, :64], sorted(CLASSES.values())
    targets = 10 * np.eye(3)[[names.index(path.parent.name) for path in paths]]
    solution = np.float32(np.linalg.lstsq(np.c_[tokens, np.ones(len(paths))], targets, 1e-3)[0])
    head = {"classifier.weight": solution[:-1].T.copy(), "classifier.bias": solution[-1]}
    save_file(weights | head, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"pretrained_cfg": timm, "label_names": names}))
    return settings | {"data.holdout": 0.2}


def shrunk(recipe, files, small_vit, folder):
    """The settings that make a recipe small, with random weights in place of published ones."""
    if recipe == "photos":
        return small_vit | {"model.dtype": "auto"}
    if recipe == "inspect":
        return miniature(small_vit, {"model.dtype": "auto"})
    if recipe == "pretrained":
        return published_classifier(files, small_vit, folder)
    if recipe == "photos_large":
        weights = vit_weights()
        weights[STEM] = np.pad(weights[STEM], [(0, 0), (0, 0), (1, 1), (1, 1)])
        save_file(as_siglip(weights), folder / "model.safetensors")
        return {"model.pretrained": folder, "model.width": 64, "data.image_size": 32}
    if recipe == "folder":
        save_file(resnet18_weights(8), folder / "model.safetensors")
        return {"model.pretrained": folder, "model.width": 8, "data.image_size": 32}
    if recipe == "spiral":
        return {"train.epochs": 60, "data.holdout": 0.2}
    return FROM_SCRATCH


def sources(recipe, files):
    """The data, and pictures that its model should flag."""
    names = ("parts", "blotted") if recipe == "inspect" else ("digits", "strays")
    return [files / name for name in names]


def assert_good_verdicts(run, paths, predictions, flagged, strays_flagged):
    """They are right, and they are those that the run measured."""
    truths = [{"good": "ok"}.get(path.parent.name, path.parent.name) for path in paths]
    assert np.mean(np.array(predictions) == truths) >= 0.85
    assert np.mean(flagged) <= 0.2 and np.mean(strays_flagged) >= 0.8
    rate = json.loads((run / "metrics.json").read_text())["verdict"]["false_alarm_rate"]
    names = json.loads((run / "split.json").read_text())["test"]
    measured = dict(
        zip(names, arrays_in(run / "scores.npz")["test/p_value"] <= rate + 1e-6, strict=True)
    )
    found = {"/".join(path.parts[-3:]): flag for path, flag in zip(paths, flagged, strict=True)}
    assert {name: found[name] for name in names} == measured


@pytest.mark.parametrize("recipe", shipped_configs())
def test_a_recipe_goes_from_files_to_verdicts(recipe, files, small_vit, tmp_path):
    (data, strays), run = sources(recipe, files), tmp_path / "run"
    settings = shrunk(recipe, files, small_vit, tmp_path) | {"data.name": data, "data.ood": ""}
    experiment.run(override(load_config(recipe), settings | {"log.holdout_images": 0}), run)
    model, paths = turing_jax.load(run), sorted(data.glob("test/*/*"))
    found, strays_flagged = model.predict(paths), model.predict(strays).flagged
    assert model.task == ("inspection" if recipe == "inspect" else "classification")
    assert_good_verdicts(run, paths, found.prediction, found.flagged, strays_flagged)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", shipped_configs())
def test_so_do_the_commands_with_xlas_default_optimisation(
    recipe, files, small_vit, tmp_path, monkeypatch
):
    (data, strays), run = sources(recipe, files), tmp_path / "run"
    settings = shrunk(recipe, files, small_vit, tmp_path) | {"data.ood": ""}
    settings |= RESNET if recipe in ("cifar10", "cifar10_release") else {}
    flags, paths = [f"--config.{k}={v}" for k, v in settings.items()], sorted(data.glob("test/*/*"))
    monkeypatch.delenv("XLA_FLAGS")
    for line in (
        ("train", data, run, f"--config={recipe}", *flags),
        ("predict", f"--model={run}", f"--output={tmp_path}/out.csv", *paths, strays),
    ):
        result = command(TURING, *line)
        assert result.returncode == 0, result.stderr
    rows = rows_in(tmp_path / "out.csv")
    flagged, count = [row["flagged"] == "True" for row in rows], len(paths)
    predictions = [row["prediction"] for row in rows[:count]]
    assert_good_verdicts(run, paths, predictions, flagged[:count], flagged[count:])
