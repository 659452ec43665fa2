"""bfloat16 products and the int8 export, on digits and a narrow ViT with random weights."""

import shutil

import numpy as np
import onnxruntime
import pytest

import turing_jax
from tests.helpers import ROOT, TURING, command, digits, error_line, save_digits
from turing_jax import TuringError, experiment
from turing_jax.config import load_config, override
from turing_jax.experiment.rescoring import export_int8
from turing_jax.runtime import devices

NAMES = {0: "zero", 1: "one", 4: "four"}


def on_a_processor_with(monkeypatch, *instructions):
    monkeypatch.setattr(devices, "instructions", lambda: instructions)


@pytest.mark.parametrize(
    ("instructions", "narrow"),
    [(("avx2", "avx512_vnni"), False), (("avx512_bf16",), True), (("bf16",), True)],
)
def test_auto_follows_the_processor_and_the_other_settings_do_not(
    instructions, narrow, monkeypatch
):
    on_a_processor_with(monkeypatch, *instructions)
    found = [devices.in_bfloat16(dtype) for dtype in ("auto", "float32", "bfloat16")]
    assert found == [narrow, False, True]


def test_a_stored_model_stays_in_float32(monkeypatch):
    def embedded(*instructions):
        on_a_processor_with(monkeypatch, *instructions)
        return turing_jax.load(ROOT / "tests/fixtures/added_v6").embed(digits()[0][:2])

    np.testing.assert_array_equal(embedded("amx_bf16"), embedded())


@pytest.mark.slow
def test_a_model_that_is_fitted_in_bfloat16_keeps_its_verdicts_elsewhere(
    small_vit, tmp_path, monkeypatch
):
    on_a_processor_with(monkeypatch, "amx_bf16")
    folder, settings = (
        save_digits(tmp_path / "data", NAMES, each=100),
        small_vit | {"model.dtype": "auto"},
    )
    turing_jax.fit(folder, None, settings, config="photos", workdir=tmp_path / "run")
    narrow = turing_jax.load(tmp_path / "run").predict(digits()[0], embed=True)
    on_a_processor_with(monkeypatch)
    model = turing_jax.load(tmp_path / "run")
    wide = model.predict(digits()[0], embed=True)
    assert 1e-4 < np.linalg.norm(narrow.embedding - wide.embedding, axis=1).mean() < 0.02
    assert (narrow.flagged == wide.flagged).mean() >= 0.98 and 0.2 < wide.flagged.mean() < 0.8
    model.export(tmp_path / "m.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    assert (session.run(["flagged"], {"pixels": digits()[0]})[0] == wide.flagged).mean() >= 0.98
    # The cache must not hand the other precision's embeddings to a new fit.
    again = turing_jax.fit(folder, None, settings, config="photos")
    assert again.id != model.id


@pytest.mark.slow
def test_int8_is_calibrated_through_its_own_graph(small_vit, tmp_path):
    save_digits(tmp_path / "data/train", NAMES, each=100)
    save_digits(tmp_path / "data/test", NAMES, "test")
    settings = small_vit | {"data.name": tmp_path / "data", "data.image_size": "28x28"}
    run, path = tmp_path / "run", tmp_path / "m.onnx"
    wide = experiment.run(override(load_config("photos"), settings), run)
    figures, model = export_int8(run, path), turing_jax.load(run)
    assert figures["accuracy"] >= wide["accuracy"] - 0.01 and figures["model"] != wide["model"]
    model.export(tmp_path / "wide.onnx")
    assert (tmp_path / "wide.onnx").stat().st_size - path.stat().st_size > 2.5 * 12 * 12 * 64**2

    session = onnxruntime.InferenceSession(path)
    pixels = model.description.reader.read(tmp_path / "data").images[:]
    scores, flagged = session.run(["uncertainty", "flagged"], {"pixels": pixels})
    assert flagged.mean() == pytest.approx(figures["verdict"]["sets"]["test"]["flagged"])
    assert flagged.mean() < 0.15
    alone = [session.run(["uncertainty"], {"pixels": each[None]})[0][0] for each in pixels[:20]]
    np.testing.assert_allclose(alone, scores[:20], atol=2e-3)
    strays = digits()[0][digits()[1] == 6]
    assert session.run(["flagged"], {"pixels": strays})[0].mean() > 0.5

    copy = shutil.copytree(run / "model", tmp_path / "alone")
    result = command(TURING, "export", "--int8", f"--model={copy}", f"--output={path}")
    assert "needs a run's folder" in error_line(result)
    (tmp_path / "data/train/one/3.png").unlink()
    with pytest.raises(TuringError, match="have changed; train it again"):
        export_int8(run, path)


def test_int8_needs_a_frozen_vit(tiny_run, tmp_path):
    with pytest.raises(TuringError, match="is for a frozen ViT"):
        export_int8(tiny_run, tmp_path / "m.onnx")
