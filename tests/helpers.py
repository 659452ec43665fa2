"""Miniature settings and data."""

import csv
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
from PIL import Image

from turing_jax.config import load_config, override
from turing_jax.data.datasets.builtin import SOURCES

ROOT = Path(__file__).parent.parent
TURING = "turing_jax.commands.cli"
TINY = {
    "model.backbone": "mlp",
    "model.width": 32,
    "exits.positions": "0,1",
    "exits.width": 16,
    "gp.projection": 16,
    "gp.features": 64,
    "gp.length_scale": 3.0,
    "data.ood": "digits_unseen",
    "train.epochs": 3,
    "log.holdout_images": 0,  # a program less to compile; commands keep the default
}


def tiny(settings=None):
    return override(load_config("digits"), TINY | (settings or {}))


def digits(split="test"):
    found = SOURCES["digits"].read(split)
    return found.images[:], found.labels


def noise(count, shape=(8, 8, 1), seed=0):
    return np.random.default_rng(seed).integers(0, 256, (count, *shape), np.uint8)


def save_digits(folder, names, split="train", each=40):
    """Write digit i into the class folder names[i]."""
    pixels, labels = digits(split)
    for digit, name in names.items():
        (folder / name).mkdir(parents=True)
        for index, image in enumerate(pixels[labels == digit][:each]):
            Image.fromarray(image[..., 0]).save(folder / name / f"{index}.png")
    return folder


def main_arguments(workdir, settings=None):
    settings = TINY | {"log.holdout_images": -1} | (settings or {})
    flags = [f"--config.{name}={value}" for name, value in settings.items()]
    return ["turing_jax.main", "--config=digits", f"--workdir={workdir}", *flags]


def start(*arguments, devices=1, **options):
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices), "PYTHONPATH": str(ROOT)}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    line = [sys.executable, "-m", *map(str, arguments)]
    return subprocess.Popen(line, env=environment, **pipes, **options)


def finish(process):
    try:
        out, err = process.communicate(timeout=400)
    finally:
        process.kill()
    return subprocess.CompletedProcess(process.args, process.returncode, out, err)


def command(*arguments, **options):
    return finish(start(*arguments, **options))


def error_line(result):
    """Check that a command failed with one line of error, and return it."""
    assert result.returncode != 0
    assert "Traceback" not in result.stderr, result.stderr
    (line,) = [line for line in result.stderr.splitlines() if line.startswith("error:")]
    return line


def arrays_in(path):
    with np.load(path) as file:
        return dict(file)


def snapshot(folder):
    files = [path for path in folder.rglob("*") if path.is_file() and path.name != ".lock"]
    return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in files}


def vit_weights(width=64, grid=3):
    """Random weights under the names of transformers' DINOv2."""
    rng, weights = np.random.default_rng(0), {}

    def layer(name, *shape):
        scale = np.prod(shape[1:]) ** -0.5
        weights[f"{name}.weight"] = (
            rng.normal(0, scale, shape) if shape[1:] else rng.uniform(0.5, 1.5, shape)
        )
        weights[f"{name}.bias"] = rng.normal(0, 0.1, shape[0])

    layer("embeddings.patch_embeddings.projection", width, 3, 14, 14)
    layer("layernorm", width)
    weights["embeddings.cls_token"] = rng.normal(0, 0.1, (1, 1, width))
    weights["embeddings.position_embeddings"] = rng.normal(0, 1, (1, 1 + grid**2, width))
    for at in (f"encoder.layer.{index}." for index in range(12)):
        for name in ("attention.query", "attention.key", "attention.value", "output.dense"):
            layer(f"{at}attention.{name}", width, width)
        layer(at + "mlp.fc1", 4 * width, width)
        layer(at + "mlp.fc2", width, 4 * width)
        for number in "12":
            layer(f"{at}norm{number}", width)
            weights[f"{at}layer_scale{number}.lambda1"] = rng.uniform(0.1, 0.4, width)
    return {name: np.float32(values) for name, values in weights.items()}


def documented(page):
    """The Python examples of a page in docs/, or of another Markdown file."""
    return re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S)


def blobs(count, seed, classes=(0, 1, 2), dims=48, apart=1.0):
    """Embeddings around the same centres, whatever the seed."""
    rng, centres = np.random.default_rng(seed), np.random.default_rng(0).normal(size=(8, dims))
    labels = rng.choice(classes, count)
    return apart * centres[labels] + rng.normal(size=(count, dims)), labels


def scenes(count, seed=0, size=(64, 48)):
    """Distinct colour pictures, smooth as photos are."""
    coarse = noise(count, (9, 12, 3), seed) // 2 + 40
    return [Image.fromarray(each).resize(size, Image.Resampling.BICUBIC) for each in coarse]


def save_pictures(folder, pictures):
    for name, picture in pictures.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        picture.save(folder / name)
    return folder


def rows_in(path):
    return list(csv.DictReader(path.read_text().splitlines()))
