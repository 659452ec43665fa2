"""Without the hardware: the accelerators' code paths lower, and keep their precision."""

import re

import jax
import numpy as np
import pytest

from tests.helpers import tiny
from turing_jax.config import load_config, override
from turing_jax.data.readers import Pictures
from turing_jax.heads.encoders import FrozenBackbone
from turing_jax.heads.scorer import Description
from turing_jax.kinds import network_scorer
from turing_jax.methods import METHODS
from turing_jax.models.state import get_arrays, with_arrays
from turing_jax.runtime.devices import make_mesh
from turing_jax.training.feed import Augmentation
from turing_jax.training.step import initial_state, make_optimiser, make_step

SMALL = {"model.backbone": "resnet14", "model.width": 4, "ensemble.size": 2}


def lowered(function, platform, *arguments):
    return function.trace(*arguments).lower(lowering_platforms=(platform,)).as_text()


def products(text):
    return re.findall(r"stablehlo\.(?:dot_general|convolution).*", text)


def forward(module):
    return jax.jit(lambda arrays, x: with_arrays(module, arrays)(x))


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("name", METHODS)
def test_the_step_and_the_scorer(name, platform, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: platform)
    config = tiny(SMALL | {"method": name})
    description = Description(config, [0, 1, 2], Pictures((8, 8, 1)), (0.5,), (0.2,))
    method, optimiser = description.build_method(), make_optimiser(config, 10)
    augment, mesh = Augmentation(True, 1, 2, (0.5,), (0.2,)), make_mesh(jax.devices()[:2])
    images, labels = np.zeros((2, 4, 8, 8, 1), np.uint8), np.zeros((2, 4), np.int32)
    step = make_step(method, optimiser, augment, 0, mesh)
    found = products(lowered(step, platform, initial_state(method, optimiser), images, labels))
    assert any("bf16" in line for line in found)
    heads = [line for line in found if "dot_general" in line]
    assert heads and all("HIGHEST" in line and "bf16" not in line for line in heads)

    scorer = network_scorer(method, description)
    found = products(lowered(forward(scorer), platform, get_arrays(scorer), images[0]))
    assert found and all("HIGHEST" in line and "bf16" not in line for line in found)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_the_embedder(platform, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: platform)
    config = override(load_config("photos"), {"model.width": 8})
    embedder = FrozenBackbone(
        Description(config, [0], Pictures((28, 28, 3)), (0.5,) * 3, (0.2,) * 3)
    )
    pixels = np.zeros((2, 28, 28, 3), np.uint8)
    found = products(lowered(forward(embedder), platform, get_arrays(embedder), pixels))
    assert found and all("HIGHEST" in line for line in found)
