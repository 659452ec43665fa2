import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.metrics import log_loss

from tests.helpers import tiny
from turing_jax.data.readers import Pictures
from turing_jax.heads.scorer import Description
from turing_jax.methods.duq import binary_cross_entropy


def untrained(settings):
    return Description(
        tiny(settings), [0, 1, 2], Pictures((8, 8, 1)), (0.5,), (0.2,)
    ).build_method()


X = np.random.default_rng(0).standard_normal((6, 8, 8, 1), np.float32)


LABELS = np.arange(6) % 3


def test_the_sdn_loss_is_the_weighted_mean_of_cross_entropies():
    loss, logits = untrained({"exits.loss_weights": "1,1,2"}).loss(jnp.asarray(X), LABELS)
    each = [log_loss(LABELS, np.asarray(jax.nn.softmax(head))) for head in logits]
    assert loss == pytest.approx(np.dot(each, [0.25, 0.25, 0.5]), rel=1e-5)


def test_duqs_loss_has_the_two_sided_penalty():
    method, x = untrained({"method": "duq"}), jnp.asarray(X)
    kernels, members = np.exp(np.float64(method(x).logits)), np.eye(3)[LABELS]
    entropy = -(members * np.log(kernels) + (1 - members) * np.log(1 - kernels)).mean()
    slopes = jax.vmap(jax.grad(lambda one: jnp.exp(method(one[None]).logits).sum()))(x)
    penalty = np.mean((np.linalg.norm(slopes.reshape(6, -1), axis=1) - 1) ** 2)
    assert method.loss(x, LABELS)[0] == pytest.approx(entropy + 0.5 * penalty, rel=1e-4)
    far = jax.grad(binary_cross_entropy)(jnp.array([[-500.0, 0.0]]), jnp.array([0]))
    assert far[0, 0] == -0.5 and np.isfinite(far).all()


def test_loss_weights_follow_the_positions_as_they_were_given():
    method = untrained({"exits.positions": "1,0", "exits.loss_weights": "9,0,1"})
    assert dict(zip(method.positions, method.loss_weights, strict=False)) == {0: 0, 1: 0.9}
