import jax
import numpy as np
from safetensors.numpy import load_file
from scipy.ndimage import gaussian_filter

import turing_jax
from tests.helpers import arrays_in, digits, noise, tiny
from turing_jax.data.dataset import load_dataset
from turing_jax.data.samples import Images
from turing_jax.heads.forward import BatchedForward
from turing_jax.models.layers import normalise
from turing_jax.runtime.devices import make_mesh
from turing_jax.serialization.saved_model import load_state


def test_any_number_of_images_comes_back_in_order_from_one_compilation(tiny_run):
    scorer, pixels = load_state(tiny_run).scorer.head, digits()[0][:103]
    run = BatchedForward(scorer, ("logits",), 32, make_mesh(jax.devices()[:4]))
    expected = scorer.method(normalise(pixels, scorer.mean, scorer.std)).logits
    np.testing.assert_allclose(run(Images(pixels))["logits"], expected, atol=1e-4)
    np.testing.assert_allclose(run(Images(pixels[:1]))["logits"], expected[:1], atol=1e-4)
    assert run.forward._cache_size() == 1


def test_the_saved_covariance_counts_each_training_image_once(tiny_run):
    scorer, pixels = load_state(tiny_run).scorer.head, load_dataset(tiny()).train.images[:]
    assert len(pixels) % tiny().eval.batch_size
    outputs = scorer.method(normalise(pixels, scorer.mean, scorer.std))
    phi = np.float64(outputs.heads[0].random_features)
    root = np.float64(scorer.gp_heads()[0].covariance_root.get_value())
    np.testing.assert_allclose(np.linalg.inv(root @ root.T), np.eye(64) + phi.T @ phi, atol=0.01)


def test_turing_is_the_weighted_mean_of_the_exits(tiny_run):
    stored = arrays_in(tiny_run / "scores.npz")
    weights = load_file(tiny_run / "model/weights.safetensors")["head/method/combination"]
    assert weights[0] != weights[1]
    expected = np.average([stored["test/exit1"], stored["test/exit2"]], axis=0, weights=weights)
    np.testing.assert_allclose(stored["test/turing"], expected, atol=1e-6)


def test_stored_evidence_gives_the_stored_score(tiny_run):
    stored = arrays_in(tiny_run / "scores.npz")
    heads = stored.pop("test/evidence_heads")
    loudest = np.max([v for name, v in stored.items() if name.startswith("test/evidence_")], axis=0)
    expected = heads + np.logaddexp(0, 3 * (np.float64(loudest) - 2.5))
    np.testing.assert_allclose(stored["test/fused"], expected, atol=1e-4)


def test_far_images_stay_ranked_and_blur_is_blamed_on_an_early_depth(tiny_run):
    model = turing_jax.load(tiny_run)
    far = model.predict(noise(20))
    assert far.flagged.all() and len(set(far.p_value)) == 1 and len(set(far.uncertainty)) == 20
    blurred = model.predict(gaussian_filter(digits()[0][:40], (0, 1, 1, 0)))
    assert (blurred.reason == "pixels").mean() > 0.9
