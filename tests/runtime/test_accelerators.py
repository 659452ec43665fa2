"""What is decided for a GPU, a TPU or a Ray cluster, with stand-ins for the hardware."""

import os
import sys
import threading
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from tests.helpers import TURING, command, error_line, noise
from turing_jax.commands import train
from turing_jax.config import load_config, override
from turing_jax.data.readers import Pictures
from turing_jax.deploy import ray_predict
from turing_jax.deploy.ray_predict import Workers, workers_for
from turing_jax.heads.encoders import PatchTokens
from turing_jax.heads.scorer import Description
from turing_jax.models import vit
from turing_jax.runtime import devices, process

PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"


def pretend(monkeypatch, **facts):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(jax, "devices", lambda: [SimpleNamespace(**facts)])


@pytest.mark.parametrize(
    ("recipe", "kept"), [("photos", "false"), ("inspect", "false"), ("digits", None)]
)
def test_only_training_a_network_takes_most_of_the_gpu(recipe, kept, monkeypatch):
    class Tuned(Exception):
        pass

    def stop(*_):
        raise Tuned

    monkeypatch.setattr(os, "environ", {"JAX_NUM_CPU_DEVICES": "8"})
    monkeypatch.setattr(process, "keep_freed_memory", lambda: None)
    monkeypatch.setattr(train, "import_without", stop)
    with pytest.raises(Tuned):
        train.main(["pets", "nowhere", f"--config={recipe}"])
    assert os.environ.get(PREALLOCATE) == kept


def test_a_device_that_cannot_be_had_is_one_line(tiny_run, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "tpu")
    assert "JAX_PLATFORMS=cpu" in error_line(
        command(TURING, "predict", f"--model={tiny_run}", "x.png")
    )


def test_a_full_device_is_one_line(tmp_path):
    (tmp_path / "full.py").write_text(
        "import jax.numpy as jnp\n"
        "from turing_jax.runtime.process import run_command\n"
        "run_command(lambda: jnp.zeros((2**25, 2**25)).block_until_ready())\n"
    )
    assert "memory is full" in error_line(command("full", cwd=tmp_path))


@pytest.mark.parametrize(
    ("facts", "narrow", "fused"),
    [
        ({"device_kind": "Quadro RTX 6000", "compute_capability": "7.5"}, False, False),
        ({"device_kind": "GRID T4-16Q", "compute_capability": "7.5"}, False, False),
        ({"device_kind": "GRID A100-40C", "compute_capability": "8.0"}, True, True),
        ({"device_kind": "NVIDIA B200", "compute_capability": "10.0"}, True, True),
        ({"device_kind": "AMD Instinct MI250X", "compute_capability": "gfx90a"}, True, False),
        ({"device_kind": "TPU v4"}, True, False),
    ],
)
def test_precision_goes_by_capability(facts, narrow, fused, monkeypatch):
    pretend(monkeypatch, **facts)
    assert (devices.in_bfloat16("auto"), devices.fuses_attention()) == (narrow, fused)


def test_fused_attention_gets_its_axes_as_jax_wants_them(monkeypatch):
    parts = list(np.random.default_rng(0).standard_normal((3, 2, 7, 3, 8), np.float32))
    expected, theirs, asked = vit._attended(parts, False, True), jax.nn.dot_product_attention, []

    def in_xla(*arrays, implementation):
        asked.append((implementation, arrays[0].dtype))
        return theirs(*arrays)

    monkeypatch.setattr(vit, "fuses_attention", lambda: True)
    monkeypatch.setattr(jax.nn, "dot_product_attention", in_xla)
    np.testing.assert_allclose(vit._attended(parts, True, True), expected, atol=0.03)
    assert asked == [("cudnn", "bfloat16")]


def test_an_accelerators_batch_is_bounded_by_its_tokens(monkeypatch):
    config = override(load_config("inspect"), {"model.width": 8})
    encoders = [PatchTokens(Description(config, [0], Pictures((n, n, 3)))) for n in (448, 1148)]
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr("turing_jax.heads.encoders.local_mesh", lambda: SimpleNamespace(size=1))
    assert [each.batch_size(32) for each in encoders] == [32, 4]


def test_beside_an_accelerator_the_next_chunk_is_decoded_meanwhile(monkeypatch):
    decoded, original = [threading.Event() for _ in range(3)], Pictures._decoded
    remaining = iter(decoded)

    def watched(self, chunk):
        next(remaining).set()
        return original(self, chunk)

    monkeypatch.setattr(Pictures, "_decoded", watched)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    chunks = Pictures((8, 8, 1)).stream(pixels := noise(5), 2)
    first = next(chunks)
    assert decoded[1].wait(60) and not decoded[2].is_set()
    np.testing.assert_array_equal(np.concatenate([c.images[:] for c in (first, *chunks)]), pixels)


@pytest.mark.parametrize(
    ("nodes", "usable", "wanted", "expected"),
    [
        ([{"CPU": 16, "GPU": 1}] * 4, ["GPU"], None, Workers(4, 16, "GPU")),
        ([{"CPU": 16, "GPU": 1}] * 4, [], None, Workers(64, 1, "")),
        ([{"CPU": 32, "GPU": 4}, {"CPU": 8}], ["GPU"], None, Workers(4, 8, "GPU")),
        ([{"CPU": 112, "TPU": 4}], ["TPU"], None, Workers(4, 28, "TPU")),
        ([{"CPU": 112, "TPU": 4}], [], 7, Workers(7, 16, "")),
    ],
)
def test_ray_shares_out_the_cores_and_asks_only_for_devices_that_jax_can_use(
    nodes, usable, wanted, expected
):
    assert workers_for(nodes, usable, wanted) == expected


def test_a_ray_worker_without_a_device_keeps_off_the_accelerators(monkeypatch):
    tuned = []
    monkeypatch.setenv("NPROC", "2")
    monkeypatch.setattr(ray_predict, "tune", lambda **options: tuned.append(options["cpu_only"]))
    monkeypatch.setattr(ray_predict.warnings, "simplefilter", lambda _: None)
    monkeypatch.setitem(sys.modules, "ray", SimpleNamespace(get=lambda _: b"N."))
    for device in ("", "TPU"):
        ray_predict._Worker([None], Workers(1, 2, device), ".", {})
    assert tuned == [True, False]
