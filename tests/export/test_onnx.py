import cv2
import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
import pytest
from flax import nnx
from PIL import Image

import turing_jax
from tests.helpers import digits, documented, noise
from turing_jax import TuringError
from turing_jax.data.images.preprocess import Preprocessing
from turing_jax.data.images.rules import Rules
from turing_jax.export import convert, graph
from turing_jax.export.convert import RULES
from turing_jax.export.inputs import fit_pixels
from turing_jax.models.vit import Layout, ViT
from turing_jax.serialization.legacy.models import rules_of


def run(nodes, result, like, x, shape):
    model = convert.finish(nodes, convert.declare("x", x.dtype, shape), {"y": (result, like)})
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": x})[0]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: jax.nn.gelu(x, approximate=False),
        lambda x: x[:, np.array([3, 0, 0])],
        lambda x: jnp.arange(12.0).reshape(6, 2)[x.argmax(-1)],
        lambda x: jax.lax.top_k(x, 2)[0] + jax.lax.top_k(x, 2)[1],
    ],
)
def test_operations_of_transformers_and_neighbours(function):
    x, nodes = np.random.default_rng(0).standard_normal((5, 6), np.float32), graph.Graph("x")
    ((result, like),) = convert.emit(nodes, function, "x", jax.ShapeDtypeStruct((6,), x.dtype))
    np.testing.assert_allclose(
        run(nodes, result, like, x, [6]), function(jnp.asarray(x)), atol=1e-6
    )


@pytest.mark.parametrize(("resize", "version"), [("bilinear", 4), ("bicubic", 4), ("bicubic", 3)])
@pytest.mark.parametrize(
    ("given", "channels"), [((50, 37, 3), 1), ((9, 70, 1), 3), ((33, 8, 4), 3), ((30, 40, 3), 3)]
)
def test_the_graph_resizes_as_pillow_does(resize, version, given, channels):
    rule, x, nodes = (
        Preprocessing((16, 20, channels), resize, rules=Rules(**rules_of(version))),
        noise(2, given) // 2 + 64,
        graph.Graph("x"),
    )
    expected = np.stack([rule(image) for image in x])
    found = run(nodes, fit_pixels(nodes, "x", rule, False), expected, x, "hwc")
    assert np.abs(found - expected.astype(int)).max() <= 1 and (found == expected).mean() > 0.7


@pytest.mark.parametrize("bands", [2, 4])
@pytest.mark.parametrize("ink", [0, 4000])
def test_the_graph_shows_deep_drawings_on_transparency_as_predict_does(ink, bands):
    rule, nodes = Preprocessing((8, 8, 3), levels=(0, 4000)), graph.Graph("x")
    x = np.full((2, 8, 8, bands), ink, np.uint16)
    x[..., -1] = [np.eye(8) * 65535, np.zeros((8, 8))]
    expected = np.stack([rule(image) for image in x])
    assert np.ptp(expected[0]) == 255 and expected[1].min() == 255
    found = run(nodes, fit_pixels(nodes, "x", rule, True), expected, x, "hwc")
    np.testing.assert_array_equal(found, expected)


def test_a_plain_export_resizes_and_a_portable_one_has_no_text(tiny_run, tmp_path):
    model, path = turing_jax.load(tiny_run), str(tmp_path / "m.onnx")
    large = digits()[0][:20].repeat(5, 1).repeat(5, 2)
    ours = model.predict(large, error_rate=0.1)
    model.export(path)
    assert "Resize" not in {node.op_type for node in onnx.load(path).graph.node}
    prediction, *_, flagged, _ = onnxruntime.InferenceSession(path).run(None, {"pixels": large})
    assert (prediction == ours.prediction).all() and (flagged == ours.flagged).all()
    model.export(path, error_rate=0.1, portable=True)
    network = cv2.dnn.readNetFromONNX(path)
    network.setInput(large)
    assert (network.forward("accepted").ravel() == (ours.decision == "accept")).all()


def test_an_export_that_disagrees_on_its_probe_is_not_left(tiny_run, tmp_path, monkeypatch):
    (tmp_path / "m.onnx").write_text("the one before")
    monkeypatch.setitem(RULES, "sub", RULES["add"])
    with pytest.raises(TuringError, match="on a probe, the export gives"):
        turing_jax.load(tiny_run).export(tmp_path / "m.onnx")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["the one before"]


def test_the_documented_check_notices_a_runtime_of_16_bits(tiny_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    turing_jax.load(tiny_run).export("pets.onnx")
    Image.fromarray(digits()[0][0, ..., 0]).save("one.jpg")
    snippet, _, opencv = documented("export.md")
    exec(snippet + opencv, {})
    exported = onnx.load("pets.onnx")
    for each in exported.graph.initializer:
        if (values := onnx.numpy_helper.to_array(each)).dtype == np.float32 and values.ndim > 1:
            each.raw_data = values.astype(jnp.bfloat16).astype(np.float32).tobytes()
    onnx.save(exported, "pets.onnx")
    with pytest.raises(AssertionError):
        exec(snippet, {})


def test_the_documented_snippet_on_a_turned_photo_and_a_grey_model(tiny_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, exif = turing_jax.load(tiny_run), Image.Exif()
    model.export("pets.onnx", error_rate=0.1, probabilities=True)
    exif[0x0112] = 6
    snippet = documented("export.md")[0]
    for image in digits()[0][:6, ..., 0]:
        photo = Image.fromarray(image).resize((40, 30), Image.Resampling.NEAREST).convert("RGB")
        photo.transpose(Image.Transpose.ROTATE_90).save("one.jpg", exif=exif, quality=95)
        exec(snippet, theirs := {})
        ours = model.predict(["one.jpg"], error_rate=0.1)
        assert (theirs["index"], theirs["flagged"]) == (ours.class_index, ours.flagged)
        (decision,) = theirs["session"].run(["decision"], {"pixels": theirs["pixels"]})
        assert decision.tolist() == ours.decision.tolist()


@pytest.mark.parametrize("framing", ["crop", "stretch"])
@pytest.mark.parametrize("given", [(50, 37, 3), (9, 70, 1), (16, 16, 3), (31, 40, 3)])
def test_the_graph_frames_as_published_classifiers_do(framing, given):
    rule = Preprocessing((16, 16, 3), "bicubic", framing=framing, short_side=19)
    x, nodes = noise(2, given) // 2 + 64, graph.Graph("x")
    expected = np.stack([rule(image) for image in x])
    found = run(nodes, fit_pixels(nodes, "x", rule, False), expected, x, "hwc")
    assert np.abs(found - expected.astype(int)).max() <= 1 and (found == expected).mean() > 0.7


def test_an_int8_product_is_near_for_rows_of_any_size_and_sign():
    rng, nodes = np.random.default_rng(0), graph.Graph("x")
    kernel, x = (
        rng.standard_normal((256, 40), np.float32),
        rng.standard_normal((5, 256), np.float32),
    )
    x = np.stack([1e4 * x[0], 1e-4 * x[1], abs(x[2]), -abs(x[3]), 0 * x[4]])
    like = jax.ShapeDtypeStruct((256,), x.dtype)
    found = run(nodes, *convert.emit_in_int8(nodes, lambda x: x @ kernel, "x", like), x, [256])
    exact = np.float64(x) @ kernel
    errors = np.linalg.norm(found - exact, axis=1) / (np.linalg.norm(exact, axis=1) + 1e-9)
    assert errors.max() < 0.03 and errors[:4].min() > 0.003


def test_a_large_token_does_not_coarsen_the_others_in_a_narrowing_int8_product():
    rng, nodes = np.random.default_rng(0), graph.Graph("x")
    kernel = rng.standard_normal((256, 40), np.float32)
    x = rng.standard_normal((2, 3, 256), np.float32) * np.float32([[1], [1e3], [1]])

    def product(tokens):
        return (tokens.reshape(-1, 256) @ kernel).reshape(-1, 3, 40)

    emitted = convert.emit_in_int8(nodes, product, "x", jax.ShapeDtypeStruct((3, 256), x.dtype))
    exact = np.float64(x) @ kernel
    errors = np.linalg.norm(run(nodes, *emitted, x, [3, 256]) - exact, axis=-1)
    assert (errors / np.linalg.norm(exact, axis=-1)).max() < 0.03


def test_a_vit_is_exported_with_whole_norms_and_attention(capfd):
    rng, nodes = np.random.default_rng(0), graph.Graph("x")
    vit, x = ViT(Layout(128, 1, 4, 0.1), (8, 8, 3), rng), np.float32(noise(3, (8, 8, 3)) / 64)
    like = jax.ShapeDtypeStruct(x.shape[1:], x.dtype)
    (emitted,) = convert.emit(nodes, lambda x: nnx.clone(vit)(x)["block1"], "x", like)
    kinds = [node.op_type for node in nodes.nodes]
    assert (kinds.count("LayerNormalization"), kinds.count("Softmax")) == (3, 1)
    np.testing.assert_allclose(run(nodes, *emitted, x, like.shape), vit(x)["block1"], atol=1e-5)
    assert "not used by any node" not in capfd.readouterr().err
