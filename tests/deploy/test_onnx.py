import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest
from PIL import Image

import turing_jax
from tests.helpers import digits, documented, noise
from turing_jax.data.onnx_resizing import fit_pixels
from turing_jax.data.pictures import Preprocessing
from turing_jax.deploy.onnx_graph import convert, graph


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
        Preprocessing((16, 20, channels), resize, version=version),
        noise(2, given) // 2 + 64,
        graph.Graph("x"),
    )
    expected = np.stack([rule(image) for image in x])
    found = run(nodes, fit_pixels(nodes, "x", rule), expected, x, "hwc")
    assert np.abs(found - expected.astype(int)).max() <= 1 and (found == expected).mean() > 0.7


def test_the_documented_snippet_on_a_turned_photo_and_a_grey_model(tiny_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, exif = turing_jax.load(tiny_run), Image.Exif()
    model.export("pets.onnx", error_rate=0.1, any_size=True)
    exif[0x0112] = 6
    (snippet,) = [code for code in documented("after-training.md") if "onnxruntime" in code]
    for image in digits()[0][:6, ..., 0]:
        photo = Image.fromarray(image).resize((40, 30), Image.Resampling.NEAREST).convert("RGB")
        photo.transpose(Image.Transpose.ROTATE_90).save("one.jpg", exif=exif, quality=95)
        exec(snippet, theirs := {})
        ours = model.predict(["one.jpg"], error_rate=0.1)
        assert (theirs["index"], theirs["flagged"]) == (ours.class_index, ours.flagged)
        (decision,) = theirs["session"].run(["decision"], {"pixels": theirs["pixels"]})
        assert decision.tolist() == ours.decision.tolist()
