"""The error rate on traffic with strays: the server's sample, what is learnt from it, and drift."""

import csv
import hashlib
import io
import json
from unittest import mock

import numpy as np
import pytest
from sklearn.kernel_ridge import KernelRidge

import turing_jax
from benchmarks import loops
from tests.helpers import TINY, TURING, blobs, command, digits, noise, save_digits
from tests.running import encoded, serving
from turing_jax import TuringError, fit_features
from turing_jax.calibration import conformal
from turing_jax.data.classes import NONE_OF_THESE
from turing_jax.data.images.decode import FileBytes
from turing_jax.heads import regression
from turing_jax.report.summary import summary
from turing_jax.runtime.spreadsheets import as_csv
from turing_jax.serve.inbox import Inbox

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def test_in_simulated_loops_the_rate_holds_and_much_is_accepted():
    rngs = map(np.random.default_rng, range(6))
    results = [loops.loop(rng, loops.simulated(rng))[1] for rng in rngs]
    totals = {name: np.sum([each[name] for each in results], 0) for name in results[0]}
    wrong = {name: wrong / max(1, taken) for name, (_, taken, wrong) in totals.items()}
    accepted = {name: taken / images for name, (images, taken, _) in totals.items()}
    assert wrong.pop("no labels; drift ignored") > max(0.1, 2 * wrong["no labels"])
    assert max(wrong.values()) < 0.05
    assert min(accepted["strays as none of these"], accepted["strays named as new classes"]) > 0.45
    assert accepted["no strays"] > accepted["no strays; drift ignored"] - 0.02


def test_a_samples_threshold_exceeds_its_rate_in_at_most_a_tenth_of_samples():
    rng, exceeded = np.random.default_rng(0), []
    for _ in range(1000):
        risks = rng.random(220)
        bound = conformal.acceptance(risks, rng.random(220) < 0.3 * risks**2, 0.05, True).risk_below
        exceeded.append(0.1 * max(0, min(1, bound)) ** 2 > 0.05)
    assert 0 < np.mean(exceeded) <= 0.1


@pytest.mark.parametrize("stored", [60, 59])
def test_a_stray_is_regressed_to_zero_in_every_class(stored):
    rng = np.random.default_rng(0)
    x, labels = rng.normal(size=(60, 2)), rng.integers(-1, 2, 60)
    found = regression.solve(np.arange(stored), x, labels, 2, np.arange(60), 0.3)
    theirs = KernelRidge(0.3, kernel="rbf", gamma=0.5).fit(x, np.eye(3)[labels][:, :2]).predict(x)
    np.testing.assert_allclose(regression.kernel(x, x[:stored]) @ found.weights, theirs, atol=0.03)


def test_none_of_these_teaches_what_to_flag_and_needs_a_sample_to_prove_a_rate():
    first, sample, fresh = loops.simulated(np.random.default_rng(1))
    strays, (before, _) = sample.x[sample.stray], loops.fit_embeddings(first.x, first.labels)
    labels = np.r_[first.labels, [NONE_OF_THESE] * len(strays)]
    after, names = loops.fit_embeddings(np.r_[first.x, strays], labels)
    then, now = (loops._judged(each, fresh.x)["p_value"] <= 0.05 for each in (before, after))
    assert len(names) == 7 and 0.02 < now[~fresh.stray].mean() < 0.08
    assert now[fresh.stray].mean() > then[fresh.stray].mean() + 0.1
    assert "traffic's sample, and the model has 0" in after.verdict.acceptance(0.05, 0.05).shortfall


def test_calibrate_and_evaluate_count_labelled_strays_as_errors():
    model = fit_features(*blobs(400, 1, apart=0.45))
    site, test = (blobs(count, seed, range(4), apart=0.45) for count, seed in ((900, 2), (3000, 3)))
    figures = model.evaluate(*test, error_rate=0.03, false_alarm_rate=0.02)
    assert list(figures["accepted"]) == ["0.03"] and "BROKEN: wrong or of" in summary(figures)
    calibrated = model.calibrate(*site)
    found = calibrated.predict(test[0], error_rate=0.03)
    accepted, wrong = found.decision == "accept", found.prediction != test[1]
    assert accepted.mean() > 0.25 and wrong[accepted].mean() < 0.03
    figures = calibrated.evaluate(*test, error_rate=0.03)["accepted"]["0.03"]
    assert figures["errors"] + figures["unseen"] == wrong[accepted].sum()
    assert figures["share_of_all"] == pytest.approx(accepted.mean())


def test_during_drift_only_clearly_familiar_pictures_are_accepted(tiny_run, tmp_path):
    model, pixels = turing_jax.load(tiny_run), np.r_[digits()[0][:150], noise(70)]
    alone = model.predict(pixels[:150], error_rate=0.05)
    careful = (alone.decision == "accept") & (alone.p_value > 0.3)
    assert 0 < careful.sum() < np.sum(alone.decision == "accept")
    with pytest.warns(UserWarning, match="accept only those whose p_value is above 0.3"):
        together = model.predict(pixels, error_rate=0.05)
    np.testing.assert_array_equal(together.decision[:150], alone.decision)
    np.testing.assert_array_equal(together.p_value[:150], alone.p_value)
    np.save(tmp_path / "x.npy", pixels)
    flags = f"--model={tiny_run}", "--error-rate=0.05", "--format=csv", "--batch-size=1"
    result = command(TURING, "predict", *flags, tmp_path / "x.npy")
    decisions = [row["decision"] for row in csv.DictReader(io.StringIO(result.stdout))]
    assert (
        decisions == [*np.where(careful, "accept", "review"), *["review"] * 70]
        and "only clearly familiar" in result.stderr
    )
    assert f"{careful.sum() / 220:.1%} accepted" in result.stderr
    with serving(model, rates=(None, 0.05, None, None)) as client:
        forms = (
            [("files", encoded(each)) for each in pixels[rows]] for rows in np.s_[:150, 150:, :150]
        )
        before, _, after = [client.post("/predict", files=form).json() for form in forms]
    assert [row["decision"] for row in before["results"]] == alone.decision.tolist()
    assert [row["decision"] == "accept" for row in after["results"]] == careful.tolist()
    assert "notes" not in before and "clearly familiar" in after["notes"][0]


def test_the_sample_is_a_fair_share_and_a_picture_has_one_chance(tmp_path):
    inbox, files = Inbox(tmp_path, 10**8, 0.2), [FileBytes(encoded(each)) for each in noise(400)]
    for file in files:
        inbox.offer(file, doubtful=False)
    assert 56 < len(kept := set(tmp_path.glob("sample/*"))) < 104
    for file in files[:100]:
        inbox.offer(file, doubtful=True)
    assert set(tmp_path.glob("sample/*")) == kept and len(list(tmp_path.glob("*.png"))) == 100


def test_a_full_inbox_does_not_favour_small_pictures(tmp_path):
    large, small = ([FileBytes(encoded(each)) for each in noise(5, (n, n, 1))] for n in (99, 8))
    inbox = Inbox(tmp_path, round(2.5 * len(large[0].content)), 1)
    for file in large + small:
        inbox.offer(file, doubtful=False)
    assert len(kept := list(tmp_path.glob("sample/*"))) == 2
    kept[0].unlink()
    inbox.offer(small[0], doubtful=False)
    assert len(list(tmp_path.glob("sample/*"))) == 2


def test_a_large_inbox_is_seldom_listed_and_still_keeps_its_limit(tmp_path, monkeypatch):
    monkeypatch.setattr("turing_jax.serve.inbox._LISTED_PER_PICTURE", 10)
    for number in range(100):
        (tmp_path / f"{number}.png").touch()
    files = [FileBytes(encoded(each)) for each in noise(30)]
    inbox = Inbox(tmp_path, sum(len(file.content) for file in files[:20]))
    with mock.patch.object(inbox, "_count", wraps=inbox._count) as count:
        for file in [files[0], *files]:
            inbox.offer(file, doubtful=True)
    assert (count.call_count, len(list(tmp_path.iterdir())), inbox.missed) == (2, 120, 10)


def reviewed_sample(folder, count):
    """Digits 0 to 2 are classes. A 4 is none of these, and a 3 was discarded."""
    pixels, labels = digits()
    rows, folder = [["path", "label", "decision", "sha256", "sampled"]], folder / "sample"
    folder.mkdir()
    for at in np.flatnonzero(labels < 5)[:count]:
        (folder / f"{at}.png").write_bytes(content := encoded(pixels[at]))
        decision = {3: "discard", 4: "other"}.get(labels[at], "confirm")
        label, checksum = str(labels[at]) * (decision == "confirm"), hashlib.sha256(content)
        rows.append([f"sample/{at}.png", label, decision, checksum.hexdigest(), "TRUE"])
    (folder.parent / "r.csv").write_text(as_csv(rows))
    return {"data.add": str(folder.parent / "r.csv")}, labels[labels < 5][:count]


def test_training_calibrates_on_the_sample_and_compares_with_the_model_before(small_vit, tmp_path):
    pets = save_digits(tmp_path / "pets", {n: str(n) for n in range(3)}, each=60)
    options = {"config": "photos", "workdir": tmp_path / "run"}
    before = turing_jax.fit(pets, None, small_vit, **options)
    added, labels = reviewed_sample(tmp_path, 170)
    after = turing_jax.fit(pets, None, small_vit | added, **options)
    metrics = json.loads((tmp_path / "run/metrics.json").read_text())
    found, said = (
        metrics["sample"],
        before.predict(sorted(tmp_path.glob("sample/*"), key=lambda p: int(p.stem))),
    )
    assert after.class_names == list("012") and metrics["train"]["images"] == 180 + np.sum(
        labels < 3
    )
    assert found["strays"] / found["images"] == pytest.approx(np.mean(labels > 2), abs=0.05)
    was_right = np.where(labels < 3, said.prediction == labels.astype(str), said.flagged)
    assert found["against"]["other_accuracy"] == pytest.approx(was_right.mean(), abs=0.03)
    assert found["against"]["model"] == before.id and "the model that it replaces" in summary(
        metrics
    )
    with pytest.raises(TuringError, match="have already fitted or calibrated"):
        after.evaluate(tmp_path / "r.csv")


def test_a_network_does_not_train_on_the_sample_that_proves_its_rate(tmp_path):
    pets = save_digits(tmp_path / "pets", {n: str(n) for n in range(3)}, each=60)
    added, labels = reviewed_sample(tmp_path, 100)
    model = turing_jax.fit(pets, None, TINY | added | {"data.ood": ""}, workdir=tmp_path / "run")
    assert "sample/" not in (tmp_path / "run/split.json").read_text()
    sample, found = model.scorer.verdict.sample(), model.predict(tmp_path / "sample")
    assert np.isin(sample.p_value, found.p_value).all() and len(sample.label) > 90
    assert sample.wrong[sample.label < 0].all() and np.any(sample.label < 0)
