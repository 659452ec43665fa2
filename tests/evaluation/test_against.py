"""Two models on the same images."""

import itertools
import json

import numpy as np
import pytest
from scipy import stats

import turing_jax
from tests.helpers import ROOT, blobs, digits, rows_in
from turing_jax import TuringError
from turing_jax.evaluation import compare_models
from turing_jax.report.summary import summary

NAMES = np.array(["ant", "<b>ee", "=cow", "doe"])
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.mark.parametrize(("gained", "lost"), [(0, 0), (5, 0), (3, 9), (60, 40), (1500, 1400)])
def test_single_images_get_mcnemars_exact_test(gained, lost):
    right, other = np.repeat([[1, 0, 1], [0, 1, 1]], [gained, lost, 50], 1).astype(bool)
    found = compare_models.difference(right, other, np.arange(len(right)))
    expected = stats.binomtest(gained, gained + lost).pvalue if gained else 1
    assert found["p_value"] == pytest.approx(expected)
    assert found["difference"] == pytest.approx(right.mean() - other.mean())
    up, down = (gained + 1) / (len(right) + 2), (lost + 1) / (len(right) + 2)
    margin = 1.96 * ((up + down - (up - down) ** 2) / (len(right) + 2)) ** 0.5
    assert found["interval"] == pytest.approx([up - down - margin, up - down + margin])


def test_groups_get_the_test_of_every_choice_of_signs():
    sums = np.array([3, -1, 2, 2, 0, 5, -2, 1, 1])
    totals = np.array(list(itertools.product((-1, 1), repeat=len(sums)))) @ sums
    assert compare_models.sign_flip_p(sums) == pytest.approx((abs(totals) >= sums.sum()).mean())


def test_equal_models_are_seldom_told_apart_though_images_come_in_groups():
    rng, outcomes, covered = np.random.default_rng(0), [], []
    for _ in range(400):
        groups = np.repeat(np.arange(60), rng.integers(1, 15, 60))
        right, other = (rng.random((2, 60)) < 0.8)[:, groups]
        found = compare_models.difference(right, other, groups)
        outcomes.append(compare_models.outcome(found) == "not told apart")
        covered.append(found["interval"][0] <= 0 <= found["interval"][1])
    assert np.mean(outcomes) >= 0.95 and np.mean(covered) >= 0.93


def test_it_counts_what_neither_has_seen_and_says_which_is_better(tmp_path):
    (a, of_a), (b, of_b) = blobs(60, 1, (0, 1), apart=0.4), blobs(90, 2, apart=0.4)
    old, new = turing_jax.fit_features(a, NAMES[of_a]), turing_jax.fit_features(b, NAMES[of_b])
    old.save(tmp_path / "old")
    x, labels = blobs(200, 3, range(4), apart=0.4)
    given = np.r_[a[:7], x, b[:5]], NAMES[np.r_[of_a[:7], labels, of_b[:5]]]
    figures = new.evaluate(*given, against=tmp_path / "old", output=tmp_path / "out")
    assert figures["set_aside"] == {"test": {"seen": 12}}
    found, counted = json.loads((tmp_path / "out/metrics.json").read_text())["against"], labels < 3
    now, before = ((each.predict(x).prediction == NAMES[labels])[counted] for each in (new, old))
    assert found["difference"] == pytest.approx(now.mean() - before.mean())
    assert (found["accuracy"], found["model"]) == (figures["accuracy"], old.id)
    test = stats.binomtest((now & ~before).sum(), (now != before).sum())
    assert found["p_value"] == pytest.approx(test.pvalue)
    assert found["classes"].keys() == set(NAMES[:3])
    assert found["classes"]["=cow"]["difference"] == now[labels[counted] == 2].mean()
    assert "This model is better than" in summary(figures) and "better on =cow" in summary(figures)
    changed = rows_in(tmp_path / "out/changed.csv")
    rows = 7 + np.flatnonzero(counted)[now != before]
    assert [row["path"] for row in changed] == [f"row {row}" for row in rows]
    assert "'=cow" in {row["label"] for row in changed}
    page = (tmp_path / "out/report.html").read_text()
    assert "Only this model is right" in page and "<b>ee" not in page
    reverse = old.evaluate(*given, against=new)
    assert reverse["against"]["difference"] == -found["difference"]
    assert "This model is worse" in summary(reverse)
    assert "do not tell the two models apart" in summary(new.evaluate(*given, against=new))
    with pytest.raises(TuringError, match="has seen all 12"):
        new.evaluate(np.r_[a[:7], b[:5]], NAMES[np.r_[of_a[:7], of_b[:5]]], against=old)


def test_models_of_one_class_are_compared_by_their_verdicts():
    few, many = (turing_jax.fit_features(blobs(count, count, (0,))[0]) for count in (20, 200))
    x, labels = blobs(100, 3, (0, 1))
    x[labels == 1] = (x[labels == 1] + 2 * blobs(labels.sum(), 4, (0,))[0]) / 2.5
    found = many.evaluate(x, np.array(["good", "bad"])[labels], against=few)["against"]
    now, before = ((each.predict(x).flagged == labels).mean() for each in (many, few))
    assert (found["accuracy"], found["other_accuracy"]) == (now, before) and found["by_verdict"]


@pytest.mark.slow
def test_each_model_reads_pictures_at_its_own_size_and_unlike_ones_are_refused(tiny_run):
    model, other = turing_jax.load(tiny_run), turing_jax.load(ROOT / "tests/fixtures/photos_v4")
    pixels, labels = (each[:80] for each in digits())
    found = model.evaluate(iter(pixels), labels, against=other)["against"]
    assert other.description.reader != model.description.reader
    assert found["other_flagged"] == other.predict(pixels).flagged.mean() > found["flagged"]
    for name in ("inspect_v5", "features_v3"):
        with pytest.raises(TuringError, match="compare like ones"):
            model.evaluate(pixels, labels, against=ROOT / "tests/fixtures" / name)
