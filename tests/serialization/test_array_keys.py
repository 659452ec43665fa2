"""Stored arrays are found by their declared keys, whatever the attributes are called."""

import numpy as np
import pytest
from flax import nnx

import turing_jax
from tests.helpers import ROOT, tiny
from turing_jax.heads.scorer import DetectorSet
from turing_jax.methods import METHODS
from turing_jax.methods.base import Blueprint
from turing_jax.models.state import Arrays, declared_keys, get_arrays, restore, stored_as


def undeclared(module):
    """The package's own attributes on the way to an array, that have no declared key."""
    nodes = dict(nnx.iter_graph(module))
    paths = [path for path, node in nodes.items() if isinstance(node, nnx.Variable | Arrays)]
    steps = {(type(nodes[path[:at]]), path[at]) for path in paths for at in range(len(path))}
    return [
        (kind.__name__, attribute)
        for kind, attribute in steps
        # The keys of these two are given as text, and are no attributes in the source.
        if kind.__module__.startswith("turing_jax.") and not issubclass(kind, Arrays | DetectorSet)
        if attribute not in declared_keys(kind)
    ]


@pytest.mark.parametrize(
    "name", ["sngp_v7", "inspect_v5", "products_v8", "siglip_v7", "release_v5", "published_v7"]
)
def test_every_attribute_of_a_model_has_a_declared_key(name):
    assert not undeclared(turing_jax.load(ROOT / "tests/fixtures" / name).scorer)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("backbone", ["mlp", "resnet14"])
def test_so_has_every_attribute_of_a_checkpoint(method, backbone):
    config = tiny({"model.backbone": backbone, "model.width": 2, "model.spectral_norm": "all"})
    network = METHODS[method](Blueprint(config, (8, 8, 1), 3, np.random.default_rng(0)))
    assert not undeclared(network)
    network.surplus = nnx.Param(np.zeros(1))
    assert undeclared(network) == [(type(network).__name__, "surplus")]


def test_renamed_attributes_read_what_was_stored_under_the_old_names():
    class Before(nnx.Module):
        def __init__(self):
            self.kernel, self.state = nnx.Param(np.ones(2)), Arrays(mean=[3.0])

    class After(nnx.Module):
        array_keys = stored_as(weights="kernel", fitted="state")

        def __init__(self):
            self.weights, self.fitted = nnx.Param(np.zeros(2)), Arrays()

    restore(after := After(), get_arrays(Before()))
    assert after.weights.get_value().tolist() == [1, 1] and after.fitted["mean"] == 3
    assert get_arrays(after).keys() == {"kernel", "state/mean"}
