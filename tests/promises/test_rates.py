"""The stated rates, where rows are grouped, copied, rare or bad. Embeddings stand for all kinds."""

import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks import groups
from tests.helpers import blobs
from turing_jax import TuringError, fit_features
from turing_jax.calibration.verdict import Constants
from turing_jax.heads.kernel import SolvedExits
from turing_jax.report.summary import summary

FRESH, STRAYS = blobs(2000, 99), blobs(200, 98, (3, 4))[0]


@pytest.fixture(scope="module")
def model():
    return fit_features(*blobs(150, 1))


def test_named_groups_keep_all_three_rates():
    flagged, exceeded, accepted, covered = np.mean(
        [groups.draw(seed, fresh=2000) for seed in range(6)], axis=(0, 1)
    )
    assert 0.03 < flagged < 0.075 and exceeded <= 0.1 and accepted > 0.1 and 0.87 < covered < 0.94


@pytest.mark.slow
def test_at_most_one_calibration_in_ten_exceeds_its_error_rate():
    """Twelve models cannot tell 10% from 25%. Sixty at 25% would pass with a chance of 0.003."""
    assert np.mean([groups.draw(seed, fresh=2000)[:, 1] for seed in range(30)]) <= 0.1


def test_forty_near_copies_of_each_row_count_once():
    x, labels = blobs(60, 1)
    jitter = np.random.default_rng(2).normal(0, 0.03, (2400, 48))
    copied = fit_features(x.repeat(40, 0) + jitter, labels.repeat(40))
    assert copied.scorer.verdict.calibration_size == 60 and len(copied.set_aside) == 2340
    assert copied.predict(FRESH[0]).flagged.mean() < 0.12


@pytest.mark.parametrize("dims", [2, 48])
def test_distinct_rows_in_tight_clusters_are_not_merged(dims):
    rng = np.random.default_rng(0)
    centres, labels = rng.normal(size=(90, dims)), np.arange(30).repeat(10) % 3
    clustered = fit_features(centres[:30].repeat(10, 0) + rng.normal(0, 0.2, (300, dims)), labels)
    assert not [each for each in clustered.set_aside if each.reason == "copy"]
    assert dims == 2 or clustered.predict(centres[30:]).flagged.all()


def test_calibrating_counts_copies_and_groups_once(model, tmp_path):
    x, labels = blobs(60, 5)
    with pytest.warns(UserWarning, match="6 calibration images or groups are too few"):
        assert model.calibrate(x[:6].repeat(10, 0)).scorer.verdict.calibration_size == 6
    np.savez(tmp_path / "site.npz", features=x, labels=labels, groups=np.arange(60) // 3)
    assert model.calibrate(tmp_path / "site.npz").scorer.verdict.calibration_size == 20


def test_training_rows_in_another_precision_are_seen(model):
    x, labels = blobs(150, 1)
    with pytest.raises(TuringError, match="all 150 images have already fitted"):
        model.evaluate(x.astype(np.float16), labels)


def test_every_one_of_a_few_large_groups_calibrates():
    def sites(count, each, seed):
        (x, labels), offsets = (
            blobs(count * each, seed),
            np.random.default_rng(seed).normal(0, 0.5, (count, 48)),
        )
        return x + offsets.repeat(each, 0), labels

    large = fit_features(
        *sites(20, 60, 1), {"solved.exact_up_to": 400}, groups=np.arange(1200) // 60
    )
    assert large.scorer.verdict.calibration_size == 20
    assert 0.01 < large.predict(sites(200, 5, 2)[0]).flagged.mean() < 0.12


def test_a_rare_class_keeps_its_rate_and_its_coverage():
    rates = []
    for seed in range(4):
        x, labels = map(
            np.concatenate, zip(blobs(480, seed, (1, 2)), blobs(24, seed + 9, (0,)), strict=True)
        )
        found = (rare := fit_features(x, labels)).predict(FRESH[0], coverage=0.9)
        own = FRESH[1] == 0
        rates.append(
            [found.flagged[own].mean(), found.flagged[~own].mean(), found.candidates[own, 0].mean()]
        )
        assert rare.predict(STRAYS).flagged.mean() > 0.9
    flagged, others, covered = np.transpose(rates)
    assert flagged.max() < 0.15 and 0.03 < others.mean() < 0.07 and covered.mean() > 0.85


def test_a_length_that_never_varied_is_not_watched():
    def unit(x):
        return np.float32(x / np.linalg.norm(x, axis=1, keepdims=True))

    x, labels = blobs(300, 1)
    found = fit_features(unit(x), labels).predict(unit(FRESH[0]).astype(np.float16))
    assert 0.02 < found.flagged.mean() < 0.09 and "length" not in found.reason


def said_of(model, x):
    said = model.batch_summary(None)
    said.add(said.tally(model.predict(x)))
    return said.text()


def test_a_site_calibrated_on_19_images_shows_no_drift(model):
    for seed in range(4):
        site = model.calibrate(3 * blobs(19, 20 + seed)[0])
        assert "Drift" not in said_of(site, 3 * FRESH[0]) and "Drift" in said_of(site, 9 * FRESH[0])


def test_a_new_class_is_not_calibrated_away(model):
    batch = np.r_[FRESH[0][:140], blobs(60, 7, (3,))[0]]
    assert (
        "Look at the flagged images" in (said := said_of(model, batch))
        and "turing calibrate" not in said
    )
    with pytest.warns(UserWarning, match="60 calibration images form a cluster far from every"):
        site = model.calibrate(batch)
    assert {each.path for each in site.set_aside} == {f"row {row}" for row in range(140, 200)}
    assert site.predict(blobs(100, 8, (3,))[0]).flagged.all()


def test_a_few_bad_samples_are_set_aside_and_the_clean_result_returns():
    good, bad = blobs(80, 1, (0,), apart=2)[0], blobs(50, 2, (1,), apart=2)[0]
    clean, spoilt = fit_features(good), fit_features(np.r_[good, bad[:6]])
    assert not clean.set_aside
    assert [each[::2] for each in spoilt.set_aside] == [
        (f"row {n}", "outlier") for n in range(80, 86)
    ]
    np.testing.assert_array_equal(
        *(each.predict(blobs(300, 3, apart=2)[0]).flagged for each in (clean, spoilt))
    )
    assert spoilt.predict(bad[6:]).flagged.all()


def test_one_class_gives_no_confidence_and_no_guarantee():
    alone = fit_features(blobs(80, 1, (0,))[0])
    assert np.isnan(alone.predict(STRAYS).confidence).all()
    for rate in ({"error_rate": 0.05}, {"coverage": 0.9}):
        with pytest.raises(TuringError, match="one class can promise no"):
            alone.predict(STRAYS, **rate)
    with pytest.raises(TuringError, match="needs 5 or more distinct"):
        fit_features(STRAYS[:2])


def test_five_samples_keep_the_rate_that_they_state():
    models = [fit_features(blobs(5, seed, (0,))[0]) for seed in range(10)]
    assert {each.false_alarm_rate for each in models} == {1 / 6}
    # One model's rate is Beta(1, 5), with a deviation of 0.14. The bound is 1/6 plus 1.9 of the
    # mean's, which is 0.14 / sqrt(10).
    assert np.mean([each.predict(FRESH[0][FRESH[1] == 0]).flagged.mean() for each in models]) < 0.25


def test_a_row_of_zeros_is_named_and_moves_nothing(model):
    x, labels = blobs(150, 3)
    x[17] = 0
    for make in (fit_features, model.calibrate):
        with pytest.warns(UserWarning, match="lies far from all the others.*row 17"):
            assert make(x, labels).predict(STRAYS).flagged.mean() > 0.95


@pytest.mark.parametrize(("dims", "value"), [(8, 1e6), (64, 1e20)])
def test_a_wild_cell_is_refused_by_its_row(dims, value):
    x, labels = blobs(150, 1, dims=dims)
    x[17, 3] = value
    with pytest.raises(TuringError, match="row 17 holds"):
        fit_features(x, labels)


def test_a_broken_promise_is_said_in_words(model):
    x, labels = FRESH[0][:600], FRESH[1][:600].copy()
    assert "None is broken" in summary(model.evaluate(x, labels))
    labels[:90] = (labels[:90] + 1) % 3
    labels[90:120] = 7
    figures = model.evaluate(np.where((labels == 2)[:, None], 3 * x, x), labels)
    found = model.predict(np.where((labels == 2)[:, None], 3 * x, x), error_rate=0.05)
    wrong, known = (
        (found.prediction != labels)[found.decision == "accept"],
        labels[found.decision == "accept"] < 7,
    )
    said = summary(figures)
    assert f"unknown class, among the accepted: {wrong.mean():.1%} of {len(wrong)}" in said
    assert f"wrong: {wrong.sum()} of {len(wrong)} ({(~known).sum()} of unknown classes)" in said
    assert "BROKEN: ordinary images flagged in the class 2: 100.0%" in said
    assert "flagged in the class 0" not in said


def test_a_group_counts_once_in_an_evaluation(model):
    x, labels = np.r_[FRESH[0][:50], STRAYS[:50]], np.r_[FRESH[1][:50], [0] * 50]
    figures = model.evaluate(x, labels, groups=np.arange(100).clip(0, 50))
    expected = (model.predict(x[:50]).flagged.sum() + 1) / 51
    assert (figures["promises"][0]["measured"], figures["groups"]) == (pytest.approx(expected), 51)


def test_left_out_findings_are_those_of_a_fit_without_the_group():
    x, labels = blobs(300, 1, apart=0.5)
    groups, exits = np.arange(300) // 3, [x[:, None, :16], x[:, None]]

    def solved(rows):
        each = SolvedExits(2, 3, True, Constants())
        # The centre and the scale are of all the rows, as they are when one is left out.
        each._scale(exits)
        each._scale = lambda tables: list(map(each._standardised, each.depths, tables))
        return each, each.fit(
            [e[rows] for e in exits], labels[rows], groups[rows], ridge=0.03, exact_up_to=4000
        )

    (whole, (left_out, remoteness)), (rest, _) = solved(slice(None)), solved(groups > 0)
    rest.head.put(
        **{name: whole.head[name] for name in ("mix", "length")}, spacing=whole.head["spacing"][3:]
    )
    found, its_remoteness = rest([jnp.asarray(each[:3], jnp.float32) for each in exits])
    np.testing.assert_allclose(its_remoteness, remoteness[:3], atol=1e-4)
    for ours, theirs in zip(found, left_out.read(slice(3)), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-3)
