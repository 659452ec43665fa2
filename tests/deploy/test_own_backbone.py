import warnings
from collections import OrderedDict

import jax
import numpy as np
import onnxruntime
import pytest
from flax import nnx

import turing_jax
from tests.helpers import TINY, digits, snapshot
from turing_jax import TuringError
from turing_jax.methods.base import stage_shapes
from turing_jax.models.backbones import check_order
from turing_jax.models.state import set_mode


class OwnBackbone(nnx.Module):
    def __init__(self, rngs, activation=nnx.relu):
        self.activation = activation
        self.first = nnx.Conv(1, 8, (3, 3), rngs=rngs)
        self.norm = nnx.BatchNorm(8, momentum=0.9, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)
        self.second = nnx.Linear(128, 32, rngs=rngs)

    def __call__(self, x):
        early = nnx.max_pool(nnx.relu(self.norm(self.first(x))), (2, 2), (2, 2))
        late = self.activation(self.second(self.dropout(early).reshape(x.shape[0], -1)))
        return {"early": early, "late": late}


@pytest.mark.slow
def test_fit_save_load_and_export_on_ones_own_backbone(tmp_path):
    (pixels, labels), names = digits("train"), np.array(list("abcdefg"))
    # A class of one image must leave every score finite.
    rows = np.r_[np.flatnonzero(labels < 6), np.flatnonzero(labels == 6)[0]]
    settings = {k: v for k, v in TINY.items() if not k.startswith(("model", "data"))}
    with jax.numpy_rank_promotion("allow"):
        fitted = turing_jax.fit(
            pixels[rows, :, :, 0],
            names[labels[rows], None],
            settings,
            backbone=OwnBackbone(nnx.Rngs(0)),
            workdir=tmp_path / "run",
        )
        other, before = OwnBackbone(nnx.Rngs(0), nnx.tanh), snapshot(tmp_path)
        with pytest.raises(TuringError, match="computes something other"):
            turing_jax.load(tmp_path / "run", backbone=other)
        with pytest.raises(TuringError, match="computes something other"):
            given = pixels[rows, :, :, 0], names[labels[rows], None]
            turing_jax.fit(*given, settings, backbone=other, workdir=tmp_path / "run")
        assert snapshot(tmp_path) == before
        fitted.save(tmp_path / "model")
        loaded = turing_jax.load(tmp_path / "model", backbone=OwnBackbone(nnx.Rngs(1)))
        loaded.export(tmp_path / "m.onnx")
        test, truth = digits()
        verdicts = loaded.predict(test)
        np.testing.assert_array_equal(verdicts.uncertainty, fitted.predict(test).uncertainty)
    assert (verdicts.prediction == names[truth])[truth < 6].mean() > 0.9
    (found,) = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(
        ["uncertainty"], {"pixels": test}
    )
    np.testing.assert_allclose(found, verdicts.uncertainty, atol=1e-3, equal_nan=False)
    with pytest.raises(TuringError, match="needs your module"):
        turing_jax.load(tmp_path / "model")


class Jitted(nnx.Module):
    def __init__(self, kind, rngs):
        self.kind = kind
        self.layers = nnx.List([nnx.Linear(8, 8, use_bias=False, rngs=rngs) for _ in range(3)])

    @nnx.jit
    def __call__(self, x):
        early = self.layers[0](x[..., 0])
        middle = self.layers[1](early)
        return self.kind(early=early, middle=middle, late=self.layers[2](middle))


def test_stages_that_jit_has_sorted_are_refused_and_ordered_ones_keep_their_order():
    with pytest.raises(TuringError, match="returns middle after the deeper late.*OrderedDict"):
        turing_jax.fit(*digits(), backbone=Jitted(dict, nnx.Rngs(0)))
    ordered = Jitted(OrderedDict, nnx.Rngs(0))
    check_order(ordered, (8, 8, 1))
    assert list(stage_shapes(ordered, (8, 8, 1))) == ["early", "middle", "late"]


def test_only_batch_norm_sees_the_batch_axis():
    rngs = nnx.Rngs(0)
    kinds = nnx.BatchNorm, nnx.LayerNorm, nnx.RMSNorm, nnx.InstanceNorm
    layers = nnx.Sequential(*(kind(4, rngs=rngs) for kind in kinds), nnx.GroupNorm(4, 2, rngs=rngs))
    set_mode(layers, training=True, axis_name="batch")
    assert [layer.axis_name for layer in layers.layers] == ["batch", None, None, None, None]


def test_an_ensemble_on_one_backbone_warns_that_its_members_are_alike():
    settings = {"method": "ensemble", "ensemble.size": 2}
    stopping = warnings.catch_warnings(action="error", category=UserWarning)
    with stopping, pytest.raises(UserWarning, match="hardly differ"):
        turing_jax.fit(*digits(), settings, backbone=Jitted(OrderedDict, nnx.Rngs(0)))
