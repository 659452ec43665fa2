"""Tests run on eight CPU devices, forbid implicit rank promotion, and touch no user folder."""

import os
import shutil
from importlib import metadata

os.environ["JAX_PLATFORMS"] = os.environ.get("TURING_TEST_PLATFORM", "cpu")
os.environ["HF_HUB_OFFLINE"] = "1"
# Compiling is most of the suite's time, and the networks are too small to need fast code.
# JAX 0.10 still has the older emitters, which save another third.
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0" + (
    " --xla_cpu_use_fusion_emitters=false" * metadata.version("jax").startswith("0.10.")
)

import jax
import pytest
from safetensors.numpy import save_file

from tests.helpers import tiny, vit_weights
from turing_jax import experiment

jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_numpy_rank_promotion", "raise")


@pytest.fixture(scope="session", autouse=True)
def private_folders(tmp_path_factory):
    base = tmp_path_factory.getbasetemp()
    # The workers share it, so that each program is compiled once.
    cache = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "cache"
    os.environ["XDG_CACHE_HOME"] = str(cache)
    os.environ["TURING_DATA_DIR"] = str(cache / "data")
    jax.config.update("jax_compilation_cache_dir", str(cache / "compiled"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


@pytest.fixture(scope="session")
def tiny_run(tmp_path_factory):
    """A finished run of `tiny()`. Read it; to change it, take `run_copy`."""
    workdir = tmp_path_factory.mktemp("tiny")
    experiment.run(tiny(), workdir)
    return workdir


@pytest.fixture(autouse=True)
def undrawn_plots(monkeypatch):
    """Drawing is a fifth of a tiny run. Shared runs and commands still draw theirs."""
    monkeypatch.setattr("turing_jax.report.page._plot", lambda _: {"url": "", "title": ""})


@pytest.fixture
def run_copy(tiny_run, tmp_path):
    return shutil.copytree(tiny_run, tmp_path / "run")


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.setenv("TURING_DATA_DIR", str(tmp_path / "data"))
    (tmp_path / "data").mkdir()
    return tmp_path / "data"


@pytest.fixture(scope="session")
def small_vit(tmp_path_factory):
    """Settings that shrink `photos` to a narrow ViT with random weights, on four patches."""
    path = tmp_path_factory.mktemp("vit") / "model.safetensors"
    save_file(vit_weights(), path)
    small = {"model.pretrained": str(path), "model.width": 64, "data.image_size": 28}
    return small | {"model.dtype": "float32"}  # on any processor; test_precisions.py has the others


@pytest.fixture(scope="module")
def browser():
    """The system's Chromium, or else Playwright's own."""
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))
