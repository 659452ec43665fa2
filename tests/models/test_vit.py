import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import erf, softmax

import turing_jax
from tests.helpers import digits, vit_weights
from turing_jax import TuringError
from turing_jax.models.pretrained import _bicubic, load_vit
from turing_jax.models.state import prepared
from turing_jax.models.vit import Layout, ViT

WIDTH = 128  # two heads


def reference(weights, x):
    """The last stage, in float64, with the layers kept apart as they are published."""
    w = {name: np.float64(values) for name, values in weights.items()}

    def norm(x, name):
        centred = x - x.mean(-1, keepdims=True)
        unit = centred / np.sqrt(centred.var(-1, keepdims=True) + 1e-6)
        return unit * w[f"{name}.weight"] + w[f"{name}.bias"]

    def linear(x, name):
        return x @ w[f"{name}.weight"].T + w[f"{name}.bias"]

    stem = "embeddings.patch_embeddings.projection"
    x = np.einsum("rhcwi,oihw->rco", x.reshape(3, 14, 3, 14, 3), w[f"{stem}.weight"])
    x = np.vstack([w["embeddings.cls_token"][0], x.reshape(9, -1) + w[f"{stem}.bias"]])
    x = x + w["embeddings.position_embeddings"][0]
    for at in (f"encoder.layer.{index}." for index in range(12)):
        q, k, v = (
            np.split(linear(norm(x, at + "norm1"), f"{at}attention.attention.{name}"), 2, axis=1)
            for name in ("query", "key", "value")
        )
        mixed = np.hstack([softmax(q[h] @ k[h].T / 8, axis=1) @ v[h] for h in (0, 1)])
        x = x + w[at + "layer_scale1.lambda1"] * linear(mixed, at + "attention.output.dense")
        hidden = linear(norm(x, at + "norm2"), at + "mlp.fc1")
        hidden = hidden * (1 + erf(hidden / 2**0.5)) / 2
        x = x + w[at + "layer_scale2.lambda1"] * linear(hidden, at + "mlp.fc2")
    return norm(x, "layernorm")


def test_published_weights_give_the_published_network():
    rng, weights = np.random.default_rng(0), vit_weights(WIDTH)
    network = ViT(Layout(WIDTH, 12, 14, 1e-6), (42, 42, 3), rng)
    load_vit(network, weights)
    x = rng.standard_normal((2, 42, 42, 3), np.float32)
    for form in (network, prepared(network)):
        found = jax.jit(lambda x, form=form: form(x)["block12"])(jnp.asarray(x))
        np.testing.assert_allclose(found[1], reference(weights, x[1]), atol=1e-4)
    with pytest.raises(TuringError, match="does not fit model.backbone, at encoder.layer.12"):
        load_vit(network, weights | {"encoder.layer.12.norm1.bias": np.zeros(1)})


def test_positions_are_interpolated_with_keys_kernel_at_minus_three_quarters():
    np.testing.assert_allclose(_bicubic(8, 4)[1, 1:5], np.array([-3, 19, 19, -3]) / 32)
    np.testing.assert_allclose(_bicubic(37, 16).sum(1), 1)


@pytest.mark.slow
def test_a_trained_method_fine_tunes_it_and_its_exits_pool_tokens(small_vit):
    settings = small_vit | {"model.backbone": "dinov2_small", "exits.positions": "2"}
    settings |= {"train.epochs": 2, "train.learning_rate": 0.05, "data.image_size": 14}
    settings |= {"exits.last_head": "linear", "exits.head": "linear", "exits.width": 16}
    model = turing_jax.fit(*digits("train"), settings)
    assert model.scorer.head.method.exits[0].pooled_size == 2 * 64
    assert model.description.mean == (0.485, 0.456, 0.406)
    assert (model.predict(digits()[0]).prediction == digits()[1]).mean() > 0.8
    with pytest.raises(TuringError, match="set data.image_size to a multiple of 14"):
        turing_jax.fit(*digits(), settings | {"data.image_size": 20})
