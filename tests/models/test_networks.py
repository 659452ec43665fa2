import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import save_file

from tests.helpers import tiny
from turing_jax import TuringError
from turing_jax.config import load_config, override
from turing_jax.data.readers import Pictures
from turing_jax.heads.scorer import Description
from turing_jax.methods.turing.network import default_positions
from turing_jax.models.backbones import check_backbone
from turing_jax.models.convolution import plain_convolve
from turing_jax.models.layers import BatchNorm, ConvNorm, fold
from turing_jax.models.resnet import LAYOUTS, Layout, ResNet
from turing_jax.models.state import get_arrays, set_mode, with_arrays
from turing_jax.models.weights import load_pretrained, read_weights

RNG = np.random.default_rng


def layers_of(module):
    return [node for _, node in nnx.iter_graph(module) if isinstance(node, ConvNorm)]


@pytest.mark.parametrize(
    ("name", "published"),
    [
        ("resnet18", 11_689_512),
        ("resnet34", 21_797_672),
        ("resnet50", 25_557_032),
        ("resnet101", 44_549_160),
        ("resnet152", 60_192_808),
    ],
)
def test_parameter_counts_are_torchvisions(name, published):
    network = ResNet(LAYOUTS[name], (224, 224, 3), RNG(0), imagenet_stem=True)
    assert network.blocks[-1].output_shape[:2] == (7, 7)
    classifier = 1000 * (network.blocks[-1].output_shape[-1] + 1)
    assert (
        sum(p.size for p in jax.tree.leaves(nnx.state(network, nnx.Param))) + classifier
        == published
    )


def test_exit_positions():
    assert default_positions(6) == [2, 3, 4, 5, 6]
    assert default_positions(16) == [3, 6, 9, 12, 15]


def test_batch_norm_matches_numpy():
    x, norm = RNG(0).normal(3, 2, (16, 4, 4, 5)).astype(np.float32), BatchNorm(5)
    mean, variance = x.mean((0, 1, 2)), x.var((0, 1, 2))
    np.testing.assert_allclose(norm(x), (x - mean) / np.sqrt(variance + 1e-5), atol=1e-4)
    np.testing.assert_allclose(norm.variance.get_value(), 0.9 + 0.1 * variance, rtol=1e-4)


def test_spectral_batch_norm_bounds_its_gain():
    norm = BatchNorm(2, bound=3.0)
    norm.gain.set_value(np.float32([12, -4]))
    np.testing.assert_allclose(norm.affine(np.zeros(2), np.ones(2))[0], [3, -1], rtol=1e-4)


def explicit_norm(kernel, shape, stride):
    basis = np.eye(np.prod(shape), dtype=np.float32).reshape(-1, *shape)
    matrix = np.asarray(plain_convolve(basis, kernel, stride)).reshape(len(basis), -1)
    return np.linalg.svd(matrix.astype(np.float64), compute_uv=False)[0]


@pytest.mark.parametrize(("bottleneck", "side"), [(False, 6), (True, 9)])
def test_every_convolution_is_bounded_as_its_svd_says(bottleneck, side):
    layout = Layout((1, 1), 3, bottleneck)
    bounds = {"stem_bound": 0.3, "block_bound": 0.3, "imagenet_stem": bottleneck}
    layers = layers_of(ResNet(layout, (side, side, 2), RNG(0), **bounds))
    assert {layer.stride for layer in layers} == {1, 2}
    for layer in layers:
        iterate = nnx.jit(ConvNorm.bounded_kernel)
        for _ in range(150):
            kernel = iterate(layer)
        shape = layer.spectral.vector.shape[1:]
        assert explicit_norm(layer.kernel.get_value(), shape, layer.stride) > 0.4
        assert explicit_norm(kernel, shape, layer.stride) == pytest.approx(0.3, rel=0.02)


def test_a_layer_below_the_bound_is_left_alone():
    layer = ConvNorm((6, 6, 2), 3, 3, 1, 50.0, RNG(0))
    np.testing.assert_array_equal(layer.bounded_kernel(), layer.kernel.get_value())
    set_mode(layer, training=False)
    before = jax.tree.map(np.array, get_arrays(layer))
    np.testing.assert_array_equal(layer(jnp.ones((1, 6, 6, 2))), layer(jnp.ones((1, 6, 6, 2))))
    jax.tree.map(np.testing.assert_array_equal, get_arrays(layer), before)


def build(settings):
    config = tiny({"model.backbone": "resnet14", "model.width": 4} | settings)
    return Description(config, [0, 1, 2], Pictures((8, 8, 1)), (0.5,), (0.2,)).build_method()


@pytest.mark.parametrize(("reach", "bounded"), [("auto", 0), ("first", 1), ("all", 15)])
def test_spectral_norm_is_a_switch_on_any_method(reach, bounded):
    layers = layers_of(build({"model.spectral_norm": reach}))
    assert sum(layer.spectral is not None for layer in layers) == bounded


def test_the_authors_release_as_settings():
    method = build(
        {
            "exits.positions": "",
            "exits.on_stem": 1,
            "exits.last_head": "linear",
            "exits.combine_last": 1,
        }
    )
    assert method.positions == (0, 2, 3, 4, 5, 6)
    assert len(method.head_facts()["weight"]) == 7
    assert type(method.head).__name__ == "LinearHead"


def test_bfloat16_stays_in_the_backbone():
    method = build({"model.dtype": "bfloat16"})
    outputs = jax.eval_shape(lambda x: nnx.clone(method)(x), jnp.zeros((4, 8, 8, 1)))
    assert {stage.dtype for stage in outputs.stages.values()} == {jnp.dtype("bfloat16")}
    assert {x.dtype for x in jax.tree.leaves(outputs.heads)} == {jnp.dtype("float32")}


def small_resnet(**options):
    return ResNet(Layout((1, 1), 4, False), (8, 8, 3), RNG(0), **options)


def test_folding_changes_no_output():
    network, x = (
        small_resnet(stem_bound=0.5, block_bound=0.5),
        RNG(1).random((4, 8, 8, 3), np.float32),
    )
    run = nnx.jit(lambda network, x: network(x)["block2"])
    run(network, x)
    set_mode(network, training=False)
    expected = run(network, x)
    fold(network)
    assert all(layer.norm is None for layer in layers_of(network))
    np.testing.assert_allclose(run(network, x), expected, atol=1e-5)


def test_rematerialisation_changes_no_gradient_or_statistic():
    def differentiate(network):
        def loss(arrays):
            copy = with_arrays(network, arrays)
            return copy(RNG(1).random((4, 8, 8, 3), np.float32))["block2"].sum(), get_arrays(copy)

        return jax.jit(jax.grad(loss, has_aux=True))(get_arrays(network))

    plain, remade = (differentiate(small_resnet(remat=remat)) for remat in (False, True))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-3, atol=1e-3), plain, remade)


def test_pretrained_weights_land_in_their_layers(tmp_path):
    rng, weights = RNG(0), {"fc.bias": np.zeros(3, np.float32)}
    for convolution, norm, shape in [
        ("conv1", "bn1", (4, 3, 7, 7)),
        ("layer1.0.conv1", "layer1.0.bn1", (4, 4, 3, 3)),
        ("layer1.0.conv2", "layer1.0.bn2", (4, 4, 3, 3)),
        ("layer2.0.conv1", "layer2.0.bn1", (8, 4, 3, 3)),
        ("layer2.0.conv2", "layer2.0.bn2", (8, 8, 3, 3)),
        ("layer2.0.downsample.0", "layer2.0.downsample.1", (8, 4, 1, 1)),
    ]:
        weights[f"{convolution}.weight"] = rng.random(shape, np.float32)
        for part in ("weight", "bias", "running_mean", "running_var"):
            weights[f"{norm}.{part}"] = rng.random(shape[0], np.float32)
    save_file(weights, tmp_path / "w.safetensors")
    network = small_resnet(imagenet_stem=True)
    load_pretrained(network, read_weights(str(tmp_path / "w.safetensors")))
    assert network.stem.kernel[1, 5, 2, 3] == weights["conv1.weight"][3, 2, 1, 5]
    variance = network.blocks[1].shortcut.norm.variance.get_value()
    np.testing.assert_array_equal(variance, weights["layer2.0.downsample.1.running_var"])
    with pytest.raises(TuringError, match="does not fit model.backbone, at layer3"):
        load_pretrained(network, weights | {"layer3.0.conv1.weight": np.zeros(1)})
    with pytest.raises(TuringError, match="download its model.safetensors yourself"):
        read_weights("timm/resnet18.a1_in1k")


def test_a_frozen_backbone_is_never_bounded():
    frozen = {"method": "sngp", "model.freeze": True}
    assert not any(layer.spectral or layer.norm.bound for layer in layers_of(build(frozen)))
    with pytest.raises(TuringError, match="must be none with a frozen backbone"):
        check_backbone(tiny(frozen | {"model.spectral_norm": "all"}))


def test_the_releases_network_reads_its_blocks_before_their_relu():
    small = {"model.backbone": "resnet14", "model.width": 32}
    config = override(load_config("cifar10_release"), small)
    release, activated = (
        Description(each, [0, 1, 2], Pictures((8, 8, 3))).build_method()
        for each in (config, override(config, {"model.before_relu": False}))
    )
    x = RNG(0).standard_normal((4, 8, 8, 3), np.float32)
    before, after = (jax.jit(lambda x, m=m: nnx.clone(m)(x))(x) for m in (release, activated))
    assert before.stages["stem"].shape[-1] == 16 and before.stages["block3"].min() < 0
    for name, stage in before.stages.items():
        np.testing.assert_allclose(np.maximum(stage, 0), after.stages[name], atol=1e-4)
    np.testing.assert_allclose(before.logits, after.logits, atol=1e-4)
    # From 64 to 128 channels: the fan out is 9 * 128, and the fan in half of that.
    kernel = release.backbone.blocks[4].layers[0].kernel.get_value()
    assert kernel.std() == pytest.approx((2 / (9 * 128)) ** 0.5, rel=0.02)
    assert abs(kernel).max() > 3 * kernel.std()
