import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest
from safetensors.numpy import save_file
from scipy.special import erf, softmax

import turing_jax
from tests.helpers import digits, vit_weights
from turing_jax import TuringError
from turing_jax.models.state import prepared
from turing_jax.models.vit import Layout, ViT
from turing_jax.models.weights import _bicubic, load_vit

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


def test_published_weights_give_the_published_network(monkeypatch):
    monkeypatch.setattr("turing_jax.models.vit._MOST_ATTENDING_AT_ONCE", 8)  # once it is prepared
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


def as_siglip(weights):
    """The same blocks under SigLIP's names, with no class token, and its head."""
    renames = {
        "patch_embeddings.projection": "patch_embedding",
        "layernorm": "post_layernorm",
        ".norm": ".layer_norm",
        "attention.output.dense": "self_attn.out_proj",
        ".layer.": ".layers.",
        **{f"attention.attention.{n}": f"self_attn.{n[0]}_proj" for n in ("query", "key", "value")},
    }
    rng, found = np.random.default_rng(1), {}
    for name, values in weights.items():
        for old, new in renames.items():
            name = name.replace(old, new)
        found |= {} if "lambda" in name or "cls_" in name else {name: values}
    found["embeddings.position_embedding.weight"] = found.pop("embeddings.position_embeddings")[
        0, 1:
    ]
    width = len(weights["layernorm.bias"])
    shapes = {"attention.in_proj_": (3, 1), "attention.out_proj.": (1, 1)}
    for name, (rows, columns) in (shapes | {"mlp.fc1.": (4, 1), "mlp.fc2.": (1, 4)}).items():
        found[f"head.{name}weight"] = rng.normal(0, width**-0.5, (rows * width, columns * width))
        found[f"head.{name}bias"] = rng.normal(0, 0.5, rows * width)
    found |= {f"head.layernorm.{part}": rng.normal(1, 0.2, width) for part in ("weight", "bias")}
    found["head.probe"] = rng.normal(size=(1, 1, width))
    return {f"vision_model.{name}": np.float32(values) for name, values in found.items()}


def test_siglips_head_pools_the_patches_as_published():
    weights, rng = as_siglip(vit_weights(WIDTH)), np.random.default_rng(0)
    network = ViT(Layout(WIDTH, 12, 14, 1e-6, True, class_token=False), (42, 42, 3), rng)
    load_vit(network, weights)
    x = jnp.asarray(rng.standard_normal((1, 42, 42, 3), np.float32))
    pooled, *patches = np.float64(jax.jit(lambda x: network(x)["block3"])(x)[0])
    w = {name.removeprefix("vision_model.head."): np.float64(v) for name, v in weights.items()}

    def linear(x, name):
        return x @ w[f"{name}weight"].T + w[f"{name}bias"]

    query = linear(w["probe"].ravel(), "attention.in_proj_").reshape(3, 2, 64)[0]
    _, keys, values = linear(np.array(patches), "attention.in_proj_").T.reshape(3, 2, 64, 9)
    mixed = np.hstack([values[h] @ softmax(query[h] @ keys[h] / 8) for h in (0, 1)])
    x = linear(mixed, "attention.out_proj.")
    normed = (x - x.mean()) / np.sqrt(x.var() + 1e-6) * w["layernorm.weight"] + w["layernorm.bias"]
    hidden = linear(normed, "mlp.fc1.")
    hidden *= (1 + np.tanh(np.sqrt(2 / np.pi) * (hidden + 0.044715 * hidden**3))) / 2
    np.testing.assert_allclose(pooled, x + linear(hidden, "mlp.fc2."), atol=1e-4)


def test_bfloat16_products_are_near_and_their_sums_are_float32():
    rng, weights = np.random.default_rng(0), vit_weights(WIDTH)
    network = ViT(Layout(WIDTH, 12, 14, 1e-6), (42, 42, 3), rng)
    load_vit(network, weights)
    network.set_attributes(products="bfloat16")
    x, narrow = rng.standard_normal((1, 42, 42, 3), np.float32), prepared(network)
    found, expected = jax.jit(lambda x: narrow(x)["block12"])(x)[0], reference(weights, x[0])
    assert found.dtype == np.float32 and (found != found.astype(jnp.bfloat16)).any()
    assert 1e-4 < np.linalg.norm(found - expected) / np.linalg.norm(expected) < 2**-7


@pytest.mark.slow
def test_photos_large_is_fitted_and_exported(tmp_path):
    weights = vit_weights()
    stem = "embeddings.patch_embeddings.projection.weight"
    weights[stem] = np.pad(weights[stem], [(0, 0), (0, 0), (1, 1), (1, 1)])
    save_file(as_siglip(weights) | {"text_model.x": np.zeros(1)}, tmp_path / "model.safetensors")
    settings = {"model.pretrained": str(tmp_path), "model.width": 64, "data.image_size": 32}
    pixels, labels = digits("train")
    settings |= {"model.dtype": "float32"}
    model = turing_jax.fit(pixels[:300].repeat(2, 2), labels[:300], settings, config="photos_large")
    assert model.description.reader.shape == (32, 32, 3) and model.description.mean == (0.5,) * 3
    found = model.predict(digits()[0])
    assert (found.prediction == digits()[1]).mean() > 0.8
    model.export(tmp_path / "m.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    (exported,) = session.run(["prediction"], {"pixels": digits()[0]})
    assert (exported == found.prediction).mean() > 0.98
