import numpy as np
import onnxruntime
import pytest

import turing_jax
from tests.helpers import blobs
from turing_jax import TuringError


@pytest.mark.parametrize("settings", [{}, {"solved.exact_up_to": 400}])
def test_the_rate_is_honest_with_five_near_copies_of_each_row(settings):
    x, labels = blobs(400, 1)
    copies = x.repeat(5, 0) + np.random.default_rng(2).normal(0, 0.05, (2000, 48))
    model = turing_jax.fit_features(copies, labels.repeat(5), settings)
    fresh, truth = blobs(2000, 3)
    found = model.predict(fresh)
    assert 0.025 < found.flagged.mean() < 0.08
    assert (found.prediction == truth).mean() > 0.99
    assert model.predict(blobs(200, 4, (3, 4))[0]).flagged.mean() > 0.9


def test_several_depths_without_labels_save_load_and_export(tmp_path):
    def depths(seed, count=300):
        return [blobs(count, seed)[0][:, :8], blobs(count, seed + 1)[0]]

    turing_jax.fit_features(depths(0)).save(tmp_path / "model")
    model, (early, late) = turing_jax.load(tmp_path / "model"), depths(5, 50)
    assert set(model.predict([early + 9, late]).reason) == {"exit1"}
    assert set(model.predict([early, late * 10]).reason) == {"length"}
    found = model.predict([early, late])
    assert found.flagged.mean() < 0.2
    np.testing.assert_allclose(model.scores([early, late])["fused"], found.uncertainty, atol=1e-5)
    model.export(tmp_path / "m.onnx")
    joined = {"features": np.float32(np.hstack([early, late]))}
    (theirs,) = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(["uncertainty"], joined)
    np.testing.assert_allclose(theirs, found.uncertainty, atol=5e-3)
    for wrong, words in ((late, "model's sizes are"), ([early, late * np.nan], "NaN .* row 0")):
        with pytest.raises(TuringError, match=words):
            model.predict(wrong)


def test_evaluate_and_calibrate_take_embeddings_too(tmp_path):
    model, (x, labels) = turing_jax.fit_features(*blobs(200, 1)), blobs(600, 2)
    figures = model.evaluate(x, labels, ood=blobs(50, 3, (4,))[0], output=tmp_path)
    assert figures["accuracy"] > 0.99 and figures["ood"]["strays"]["fused"]["auroc"] > 0.95
    assert model.predict(3 * x[300:]).flagged.all()
    assert model.calibrate(3 * x[:300], labels[:300]).predict(3 * x[300:]).flagged.mean() < 0.1
