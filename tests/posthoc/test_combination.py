import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression, LogisticRegressionCV

from tests.helpers import tiny
from turing_jax.data.readers import Pictures
from turing_jax.heads.scorer import Description
from turing_jax.posthoc.combination import fit_weights
from turing_jax.posthoc.switches import prediction_switches
from turing_jax.report.summary import caveats


def turing_of(settings):
    return Description(tiny(settings), [0, 1, 2], Pictures((8, 8, 1))).build_method()


def test_switches_by_hand():
    predictions = np.array([[0, 0, 1, 0], [0, 1, 1, 0], [0, 0, 1, 2]])
    assert prediction_switches(np.eye(3)[predictions]).tolist() == [False, True, False, True]


def test_weights_are_the_regressions_and_may_be_negative():
    u = np.random.default_rng(0).random((400, 3))
    switches = u @ [3, -1, 1] > 1.5
    r = LogisticRegression().fit(u, switches).coef_[0]
    np.testing.assert_allclose(fit_weights(u, switches), r / r.sum(), rtol=1e-4)
    assert fit_weights(u, switches)[1] < 0


@pytest.mark.parametrize(("cut", "words"), [(-1, "no hold-out"), (9, "every"), (1, "zero or less")])
def test_degenerate_switches_fall_back_to_equal_weights(cut, words):
    u = np.random.default_rng(0).random((100, 2))
    with pytest.warns(UserWarning, match=words):
        np.testing.assert_array_equal(fit_weights(u, u.sum(1) < cut), [0.5, 0.5])


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_the_cross_validated_regression_is_that_of_the_authors_release():
    rng = np.random.default_rng(0)
    u = rng.random((300, 3)) * [1, 0.02, 0.3]
    switches = u @ [1, 60, 1] + rng.normal(0, 0.1, 300) > 1.2
    r = LogisticRegressionCV(max_iter=500).fit(u, switches).coef_[0]
    np.testing.assert_allclose(fit_weights(u, switches, True), r / r.sum(), atol=0.01)
    assert abs(fit_weights(u, switches) - r / r.sum()).max() > 0.3


@pytest.mark.parametrize(("first_switch", "share"), [(True, 0.5), (False, 0.25)])
def test_a_lone_first_switch_can_be_ignored(first_switch, share):
    method = turing_of({"exits.combine_last": True, "exits.first_switch": first_switch})
    predictions = np.array([[0, 1, 0, 0], [0, 0, 0, 0], [0, 0, 1, 0]])
    method.fit_holdout(np.eye(3)[predictions] * np.array([9, 1, 1, 9])[:, None])
    assert method.head_facts()["switched"] == share


def test_equal_weights_are_said_in_the_figures_and_the_report():
    method = turing_of({})
    with pytest.warns(UserWarning, match="every hold-out image"):
        method.fit_holdout(np.eye(3)[np.array([[0, 1], [1, 2], [0, 0]])])
    (said,) = caveats({"heads": method.head_facts()})
    assert "every hold-out image switched its prediction, so the exits are weighted equally" in said
