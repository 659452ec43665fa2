import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from sklearn.metrics.pairwise import rbf_kernel

from turing_jax import TuringError
from turing_jax.methods.base import cross_entropy
from turing_jax.methods.turing.laplace import Precision
from turing_jax.methods.turing.network import Exit
from turing_jax.models.gp import GaussianProcess

RNG = np.random.default_rng
PAPER = {"projection": 64, "features": 512, "amplitude": 0.5, "length_scale": 1, "ridge": 1}


def make_gp(inputs=4, rng=None, **changes):
    return GaussianProcess(inputs, 3, rng or RNG(0), mean_field=25, **PAPER | changes)


def fit(gp, phi, batch_size=1000):
    precision = Precision(phi.shape[1], gp.ridge)
    for start in range(0, len(phi), batch_size):
        precision.add(np.asarray(phi[start : start + batch_size]))
    gp.set_covariance_root(precision.covariance_root())
    return gp.covariance_root.get_value()


def test_five_points_match_the_closed_form():
    gp, x = make_gp(ridge=0.3, features=32), RNG(1).normal(size=(9, 4)).astype(np.float32)
    phi = np.asarray(gp(x).random_features, np.float64)
    fit(gp, phi[:5])
    variance = 0.3 * np.diag(phi @ np.linalg.inv(0.3 * np.eye(32) + phi[:5].T @ phi[:5]) @ phi.T)
    np.testing.assert_allclose(gp.variance(jnp.float32(phi)), variance, rtol=1e-4)
    expected = phi @ gp.output.kernel.get_value() / np.sqrt(1 + 25 * variance)[:, None]
    np.testing.assert_allclose(gp(x).logits, expected, atol=1e-5)


def test_many_features_approach_the_exact_rbf_posterior():
    gp = make_gp(
        projection=4, features=2048, amplitude=(2 / 2048) ** 0.5, length_scale=2, ridge=0.3
    )
    z = RNG(1).normal(size=(12, 4))
    phi, kernel = gp.random_features(jnp.float32(z)), rbf_kernel(z, gamma=1 / (2 * 2**2))
    np.testing.assert_allclose(phi @ phi.T, kernel, atol=0.06)
    fit(gp, phi[:5])
    solved = np.linalg.solve(kernel[:5, :5] + 0.3 * np.eye(5), kernel[:5])
    np.testing.assert_allclose(gp.variance(phi), 1 - (kernel[:5] * solved).sum(0), atol=0.05)


def test_the_covariance_ignores_refitting_and_the_batch_size():
    gp, phi = make_gp(features=32), RNG(0).normal(size=(103, 32)).astype(np.float32)
    expected = np.linalg.inv(np.eye(32) + np.float64(phi).T @ phi)
    for batch_size in (1000, 7, 1000):
        root = np.float64(fit(gp, phi, batch_size))
        np.testing.assert_allclose(root @ root.T, expected, atol=1e-7)


def test_fewer_samples_than_features_with_duplicates():
    gp, x = make_gp(), np.repeat(RNG(0).normal(size=(4, 4)), 5, axis=0).astype(np.float32)
    phi = np.asarray(gp(x).random_features)
    fit(gp, phi)
    assert np.isfinite(gp(x).logits).all()
    with pytest.raises(TuringError, match="GP precision .* is not finite"):
        fit(gp, phi * np.nan)
    with pytest.raises(TuringError, match="gp.ridge=1e-30 is not positive definite"):
        fit(make_gp(ridge=1e-30), phi)


@pytest.mark.parametrize("scale", [0.1, 10])
def test_an_exit_learns_at_any_input_scale(scale):
    rng, labels = RNG(0), np.arange(96) % 3
    x = scale * (rng.normal(size=(3, 8, 8, 2))[labels] + rng.normal(size=(96, 8, 8, 2)))
    x = jnp.float32(x)
    branch = Exit((8, 8, 2), 128, lambda inputs: make_gp(inputs), rng)
    optimiser = nnx.Optimizer(branch, optax.sgd(0.01, 0.9), wrt=nnx.Param)

    @nnx.jit
    def step(branch, optimiser):
        gradients = nnx.grad(lambda branch: cross_entropy(branch(x).logits, labels))(branch)
        optimiser.update(branch, gradients)

    for _ in range(100):
        step(branch, optimiser)
    assert (branch(x).logits.argmax(-1) == labels).mean() > 0.95


def test_each_head_draws_its_own_orthogonal_features():
    rng = RNG(0)
    first, second = (make_gp(rng=rng).frequencies.get_value() for _ in range(2))
    assert abs(np.corrcoef(first.ravel(), second.ravel())[0, 1]) < 0.05
    assert first.var() == pytest.approx(1, abs=0.05)
    gram = first[:, :64].T @ first[:, :64]
    np.testing.assert_allclose(gram, np.diag(np.diag(gram)), atol=1e-3)


def test_many_variances_need_no_square_matrix():
    gp = make_gp()
    fit(gp, np.ones((2, 512)))
    traced = jax.make_jaxpr(gp.variance)(jax.ShapeDtypeStruct((50_000, 512), jnp.float32))
    assert max(v.aval.size for equation in traced.eqns for v in equation.outvars) == 50_000 * 512
