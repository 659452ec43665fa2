"""The docs' examples run, and the names that they promise are there."""

import csv
import importlib
import json
import os
import re
import shlex
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
from PIL import Image
from scipy.special import logsumexp

import turing_jax
from tests.helpers import (
    ROOT,
    TINY,
    TURING,
    arrays_in,
    command,
    digits,
    documented,
    save_digits,
    save_pictures,
    scenes,
    tiny,
)
from turing_jax import experiment
from turing_jax.data.dataset import load_dataset
from turing_jax.methods import METHODS
from turing_jax.posthoc.detectors import DETECTORS

RELEASED = {
    "": "fit fit_features load TuringError",
    ".config": "Config base_config load_config override",
    ".experiment": "run",
    ".data.dataset": "load_dataset",
    ".methods": "METHODS",
    ".methods.base": "Method cross_entropy",
    ".models.gp": "LinearHead",
    ".posthoc.detectors": "DETECTORS",
    ".posthoc.detectors.base": "Detector ClassMeans",
    ".posthoc.neighbours": "unit",
    ".report.summary": "summary",
    ".report.paper_figures": "spiral_maps spiral_plane",
    ".runtime.process": "tune",
}


def test_released_imports_work():
    for module, names in RELEASED.items():
        assert all(
            hasattr(importlib.import_module(f"turing_jax{module}"), n) for n in names.split()
        )


@pytest.mark.slow
def test_the_examples_of_fitting_run(tmp_path):
    fitting, embeddings, own_backbone = documented("python.md")
    (tmp_path / "examples.py").write_text(
        f"{fitting}assert (verdicts.prediction == digits.target[1500:]).mean() > 0.85\n"
        f"{embeddings}assert (verdicts.prediction == digits.target[1500:]).mean() > 0.85\n"
        f"{own_backbone}assert (model.predict(images).prediction == digits.target).mean() > 0.85\n"
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("XLA_FLAGS")  # these networks are large enough to need fast code
        result = command("examples", cwd=tmp_path)
    assert result.returncode == 0, result.stderr


def test_the_examples_of_a_method_and_of_onnx_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (method,) = [code for code in documented("architecture.md") if "(Method)" in code]
    onnx = documented("export.md")[0]
    exec(method, names := {})
    monkeypatch.setitem(METHODS, "smoothed", names["Smoothed"])
    settings = TINY | {"method": "smoothed", "data.ood": ""}
    model = turing_jax.fit(digits("train")[0].repeat(3, -1), digits("train")[1], settings)
    assert "smoothed" in model.scores(digits()[0][:2])
    model.export("plain.onnx")
    assert len(onnxruntime.InferenceSession("plain.onnx").get_outputs()) == 6
    model.export("pets.onnx", probabilities=True)
    Image.fromarray(digits()[0][0, ..., 0]).save("one.jpg", quality=100)
    exec(onnx, names)
    assert names["index"] == digits()[1][0]


def test_the_documented_detector_gets_fitting_saving_and_the_report(run_copy, monkeypatch):
    (code,) = [code for code in documented("architecture.md") if "Cosine(Detector)" in code]
    assert len(code.splitlines()) <= 25
    exec(code, names := {})
    with monkeypatch.context() as patch:
        patch.setitem(DETECTORS, "cosine", names["Cosine"])
        figures = experiment.run(tiny({"posthoc.detectors": "all"}), run_copy)
        found = turing_jax.load(run_copy).scores(digits()[0])["cosine"]
        assert "<td>cosine</td>" in (run_copy / "report.html").read_text()
    np.testing.assert_allclose(found, arrays_in(run_copy / "scores.npz")["test/cosine"], atol=1e-5)
    assert figures["ood"]["digits_unseen"]["cosine"]["auroc"] > 0.7
    with pytest.warns(UserWarning, match="detector cosine is not installed"):
        assert "cosine" not in turing_jax.load(run_copy).scorer.score_names


def test_the_documented_combination_of_the_exits_is_fitted_and_reported(run_copy, monkeypatch):
    (code,) = [code for code in documented("architecture.md") if "exit_variances" in code]
    assert len(code.splitlines()) <= 25
    exec(code, names := {})
    monkeypatch.setitem(DETECTORS, "wary", names["Wary"])
    figures = experiment.run(tiny({"posthoc.detectors": "wary"}), run_copy)
    model = turing_jax.load(run_copy)
    usual = model.outputs(load_dataset(tiny()).train.images[:])["exit_variances"].mean(0)
    raw = model.outputs(digits()[0])
    energies = -logsumexp(np.float64(raw["exit_logits"]), -1)
    expected = (energies + np.log(raw["exit_variances"] / usual)).mean(1)
    np.testing.assert_allclose(arrays_in(run_copy / "scores.npz")["test/wary"], expected, atol=1e-3)
    assert figures["ood"]["digits_unseen"]["wary"]["auroc"] > 0.7


def run_examples(page, folder, small=None, blocks=slice(None)):
    """The page's shell examples as they stand, but for settings that make training quick."""
    code = "".join(re.findall(r"```sh\n(.*?)```", (ROOT / page).read_text(), re.S)[blocks])
    flags = shlex.join(f"--config.{name}={value}" for name, value in (small or {}).items())
    script = f"""set -e
python() {{ {sys.executable} "$@"; }}
turing() {{ if [ $1 = train ]; then set -- "$@" {flags}; fi; python -m {TURING} "$@"; }}
{code}"""
    environment = os.environ | {"PYTHONPATH": str(ROOT), "JAX_NUM_CPU_DEVICES": "1"}
    result = subprocess.run(
        ["bash", "-c", script], cwd=folder, env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return result


@pytest.mark.slow
def test_the_way_from_photos_to_an_exported_model_runs(small_vit, tmp_path):
    names = {0: "cat", 1: "dog"}
    save_digits(tmp_path / "pets", names, each=130)
    for folder in ("photos", "labelled", "site2_photos"):
        save_digits(tmp_path / folder, names, "test")
    assert "80 images: " in run_examples("README.md", tmp_path, small_vit).stderr
    for page in ("walkthrough", "after-training", "export"):
        run_examples(f"docs/{page}.md", tmp_path, small_vit)
    rows = list(csv.DictReader((tmp_path / "out.csv").read_text().splitlines()))
    assert list(rows[0])[6:9] == ["error", "decision", "top1"]
    assert np.mean([row["top1"] in row["path"] for row in rows]) > 0.95
    assert json.loads((tmp_path / "march/metrics.json").read_text())["accuracy"] > 0.95
    assert turing_jax.load(tmp_path / "models/site2").scorer.verdict.calibration_size > 70
    assert onnxruntime.InferenceSession(tmp_path / "pets.onnx").get_inputs()[0].shape[1] == "height"


@pytest.mark.slow
def test_the_way_to_inspect_parts_runs(small_vit, tmp_path):
    pictures = scenes(34)
    for picture in pictures[22:]:
        picture.paste("red", (10, 10, 40, 40))
    folders = ["good"] * 20 + ["today"] * 4 + ["known/defective"] * 10
    save_pictures(tmp_path, {f"{name}/{at}.png": pictures[at] for at, name in enumerate(folders)})
    said = run_examples("docs/inspection.md", tmp_path, small_vit).stdout
    assert "--miss-rate=0.1 rejects" in said and len(list(tmp_path.glob("maps/*.png"))) == 4


@pytest.mark.slow
def test_the_way_to_do_research_runs(tmp_path):
    run_examples("docs/research.md", tmp_path)
    assert "| dnn | vim |" in (tmp_path / "tables/results.md").read_text()


def test_the_readmes_one_table_of_figures_is_the_manuals():
    tables = re.findall(r"(?:^\|.*\n)+", (ROOT / "README.md").read_text(), re.M)
    (figures,) = [table for table in tables if re.search(r"\d\.\d", table)]
    assert figures in (ROOT / "docs/photos.md").read_text()


def test_the_manual_stays_short():
    assert sum(len(page.read_text().split()) for page in ROOT.glob("docs/*.md")) <= 21_000


def test_every_link_leads_to_a_page_and_a_heading():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / name if name else page
            assert target.exists(), (page, name)
            headings = re.findall("^#+ (.*)", target.read_text(), re.M) if anchor else [""]
            slugs = [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
            assert anchor in slugs, (page, name, anchor)


def test_help_loads_no_numerical_library():
    for name in "train predict serve review evaluate calibrate export score compare".split():
        line = [sys.executable, "-Ximporttime", "-m", TURING, name, "--help"]
        result = subprocess.run(line, capture_output=True, text=True, check=True)
        assert result.stdout.startswith(f"usage: turing {name}")
        assert not re.search(r"\| +(jax|numpy)$", result.stderr, re.M)


def test_the_maps_of_the_code_name_files_that_exist_and_stay_short():
    for page in ("architecture.md", "paper.md"):
        for name in re.findall(r"`([a-z_/]+/\w+\.py)`", (ROOT / "docs" / page).read_text()):
            assert (ROOT / name).exists() or (ROOT / "turing_jax" / name).exists(), (page, name)
    _, photo, step, *_ = (ROOT / "docs/architecture.md").read_text().split("\n## ")
    for section, most in ((photo, 20), (step, 10)):
        assert 0 < len(re.findall(r"^\| \d+ \|", section, re.M)) <= most
