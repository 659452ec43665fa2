"""The work that `benchmarks.accelerator` does once on the device and once on the CPU."""

import io
import sys
from pathlib import Path

import jax
import numpy as np
from sklearn.datasets import load_sample_images

import turing_jax
from turing_jax import experiment
from turing_jax.config import Config, load_config, override
from turing_jax.data.dataset import load_dataset
from turing_jax.data.datasets.builtin import SOURCES
from turing_jax.data.readers import Pictures
from turing_jax.data.samples import Images
from turing_jax.errors import Interrupted
from turing_jax.heads.encoders import FrozenBackbone
from turing_jax.heads.forward import BatchedForward
from turing_jax.heads.scorer import Description
from turing_jax.models.state import get_arrays
from turing_jax.runtime.devices import local_mesh, mesh_for
from turing_jax.runtime.process import tune
from turing_jax.training.checkpoints import Checkpoints
from turing_jax.training.feed import Augmentation, Feed
from turing_jax.training.loop import train

Arrays = dict[str, np.ndarray]

_SMALL = {
    "model.width": 8,
    "exits.positions": "2,4",
    "ensemble.size": 2,
    "duq.centroid_size": 16,
    "train.epochs": 2,
    "train.batch_size": 64,
    "posthoc.detectors": "all",
    "data.ood": "",
}


def start(device_per_core: bool) -> str:
    sys.stderr = io.StringIO()  # the progress bars of a dozen tiny runs
    tune(device_per_core=device_per_core)
    return f"{jax.device_count()} x {jax.devices()[0].device_kind}, JAX {jax.__version__}"


def _config(method: str, dtype: str) -> Config:
    return override(load_config("digits"), _SMALL | {"method": method, "model.dtype": dtype})


def _change(config: Config, store: Checkpoints, images: int) -> np.ndarray:
    """How training on this many images moves all the weights, as one vector."""
    part = load_dataset(config).train.select(np.arange(images))
    method = Description(config, [*range(7)], Pictures((8, 8, 1)), (0.3,), (0.4,)).build_method()
    before = get_arrays(method)
    feed = Feed(part.images, part.labels, config, mesh_for(config.train.batch_size))
    train(method, feed, Augmentation(True, 1, 2, (0.3,), (0.4,)), config, store)
    after = get_arrays(method)
    return np.concatenate([np.ravel(after[k] - v) for k, v in before.items() if "kernel" in k])


def one_step(method: str, dtype: str, folder: Path) -> Arrays:
    config = override(_config(method, dtype), {"train.epochs": 1})
    with jax.default_matmul_precision("highest" if dtype == "float32" else "default"):
        return {"update": _change(config, Checkpoints(folder), config.train.batch_size)}


class _StopsOnce(Checkpoints):
    def save(self, step: int, arrays: dict[str, np.ndarray]) -> None:
        super().save(step, arrays)
        raise Interrupted("stopped on purpose", 0)


def eight_steps(folder: Path, interrupt: bool) -> Arrays:
    steps = {"checkpoint_every": 4, "steps_per_dispatch": 4, "learning_rate": 0.01}
    config = override(_config("turing", "float32"), {"train": steps})
    with jax.default_matmul_precision("highest"):
        try:
            return {
                "weights": _change(config, (_StopsOnce if interrupt else Checkpoints)(folder), 256)
            }
        except Interrupted:
            return eight_steps(folder, interrupt=False)


def make_run(method: str, dtype: str, folder: Path) -> None:
    experiment.run(_config(method, dtype), folder)


def scores(folder: Path) -> Arrays:
    split = SOURCES["digits"].read("test")
    assert split is not None
    return turing_jax.load(folder).scores(split.images[:])


def solved_scores(dtype: str) -> Arrays:
    """A narrow ViT's embeddings of noise, and the scores of exits that are solved on them."""
    config, reader = override(load_config("photos"), {"model.width": 64}), Pictures((28, 28, 3))
    embedder = FrozenBackbone(Description(config, [0], reader, (0.5,) * 3, (0.25,) * 3, dtype))
    pixels = np.random.default_rng(0).integers(0, 256, (128, 28, 28, 3), np.uint8)
    found = BatchedForward(embedder, ["embedding"], 32, local_mesh())(Images(pixels))
    model = turing_jax.fit_features(found["embedding"][:96], np.arange(96) % 3)
    return found | model.scores(found["embedding"][96:])


def _crops(count: int, seed: int) -> np.ndarray:
    """Of two real scenes in turn, so that the row's parity is its class."""
    scenes, rng = load_sample_images().images, np.random.default_rng(seed)
    corners = enumerate(rng.integers(0, (200, 400), (count, 2)))
    return np.array([scenes[at % 2][y : y + 224, x : x + 224] for at, (y, x) in corners])


def fit_recipe(recipe: str, weights: str, folder: Path) -> None:
    settings = {"model.pretrained": weights, "inspect.turns": "no", "inspect.points": 256}
    pixels, labels = _crops(40, 0), np.arange(40) % 2
    rows = slice(0, 16, 2) if recipe == "inspect" else slice(None)
    turing_jax.fit(pixels[rows], labels[rows], settings, config=recipe, workdir=folder)


def verdicts(folder: Path) -> Arrays:
    """Of ordinary pictures, and of some that are upside down, or have a black square."""
    pixels = _crops(8, 1)
    pixels[4:6], pixels[6:, 80:120, 80:120] = pixels[4:6, ::-1], 0
    found = turing_jax.load(folder).predict(pixels, embed=True)
    answers = {"uncertainty": found.uncertainty, "class": 1.0 + found.class_index}
    return answers | {"embedding": found.embedding}
