"""A run knows which code made its figures."""

import json
import linecache
import subprocess
import sys
from importlib import metadata

import numpy as np
import pytest

from tests.helpers import ROOT, arrays_in, documented, snapshot, tiny
from turing_jax import experiment
from turing_jax.experiment import provenance
from turing_jax.methods import METHODS
from turing_jax.posthoc.detectors import DETECTORS

MINE = """
import jax.numpy as jnp
from turing_jax.posthoc.detectors.base import Detector

POWER = 1
def helper(x): return jnp.abs(x) ** POWER

class Mine(Detector):
    needs = ("logits",)
    def fitted(self): return {"scale": [2.0]}
    def score(self, state, batch):
        assert "a" in {"a", "b", "c"}
        return -state["scale"][0] * helper(batch["logits"]).max(-1)
"""
CONFIG = tiny({"posthoc.detectors": "mine"})


def install(source, monkeypatch):
    """As a notebook runs a cell, whose source it leaves with `linecache`."""
    cell = f"<cell {hash(source)}>"
    monkeypatch.setitem(linecache.cache, cell, (len(source), None, source.splitlines(True), cell))
    exec(compile(source, cell, "exec"), names := {"__name__": "notebook"})
    monkeypatch.setitem(DETECTORS, "mine", names["Mine"])
    return provenance.code_record(CONFIG)["outside_sha256"]["mine"]


def test_an_edited_detector_is_fitted_and_scored_again(run_copy, monkeypatch):
    install(MINE, monkeypatch)
    experiment.run(CONFIG, run_copy)
    before, files = arrays_in(run_copy / "scores.npz")["test/mine"], snapshot(run_copy)
    install("# Only moved.\nseed = 4\n" + MINE, monkeypatch)
    experiment.run(CONFIG, run_copy)
    assert snapshot(run_copy) == files
    digest = install(MINE.replace("[2.0]", "[6.0]"), monkeypatch)
    assert experiment.run(CONFIG, run_copy)["code"]["outside_sha256"] == {"mine": digest}
    np.testing.assert_allclose(arrays_in(run_copy / "scores.npz")["test/mine"], 3 * before, 1e-5)


@pytest.mark.parametrize(
    ("old", "new"),
    [("POWER = 1", "POWER = 2"), ("jnp.abs", "jnp.exp"), ("max", "min"), ("logits", "features")],
)
def test_an_edit_to_anything_that_it_uses_changes_the_digest(old, new, monkeypatch):
    assert install(MINE, monkeypatch) != install(MINE.replace(old, new), monkeypatch)


@pytest.mark.slow
def test_another_process_finds_the_same_digest(monkeypatch, tmp_path):
    (method,) = [code for code in documented("architecture.md") if "(Method)" in code]
    script = f"{MINE}\n{method}\nfrom turing_jax.experiment.provenance import _essence\n"
    script += "print(_essence([Mine, Smoothed], set()))"
    printed = set()
    for seed in "12":
        monkeypatch.setenv("PYTHONHASHSEED", seed)
        (tmp_path / "mine.py").write_text("\n" * int(seed) + script)
        printed.add(subprocess.check_output([sys.executable, tmp_path / "mine.py"]))
    assert len(printed) == 1 and b"log_softmax" in printed.pop()


def test_an_edit_within_the_package_is_noticed_too(run_copy, monkeypatch, capsys):
    code = json.loads((run_copy / "config.json").read_text())["code"]
    head = subprocess.run(["git", "-C", ROOT, "rev-parse", "HEAD"], capture_output=True, text=True)
    assert (code["version"], code["commit"]) == (
        metadata.version("turing-jax"),
        head.stdout.strip(),
    )
    monkeypatch.setattr(provenance, "_package", lambda: code | {"package_sha256": "edited"})
    assert experiment.run(tiny(), run_copy)["code"]["package_sha256"] == "edited"
    assert "Fitting again" in capsys.readouterr().err
    assert json.loads((run_copy / "config.json").read_text())["code"] == code


def test_an_edited_method_keeps_its_weights_and_says_so(run_copy, monkeypatch):
    monkeypatch.setitem(
        METHODS, "turing", type("Edited", (METHODS["turing"],), {"__module__": "x"})
    )
    with pytest.warns(UserWarning, match="the code of turing has changed"):
        experiment.run(tiny(), run_copy)


def test_code_without_a_source_never_passes_for_unchanged(monkeypatch):
    exec(MINE, names := {"__name__": "prompt"})
    monkeypatch.setitem(DETECTORS, "mine", names["Mine"])
    assert provenance.code_record(CONFIG) != provenance.code_record(CONFIG)
