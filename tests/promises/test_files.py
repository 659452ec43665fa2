"""Nothing of the user's is overwritten, lost or left lying about."""

import builtins
import io
import json
import multiprocessing
import os
import shutil
import signal
import stat
import subprocess
import sys
import threading
from collections import Counter

import numpy as np
import pytest

import turing_jax
from tests.helpers import (
    ROOT,
    blobs,
    digits,
    noise,
    rows_in,
    save_digits,
    save_pictures,
    scenes,
    snapshot,
)
from turing_jax import TuringError, experiment
from turing_jax.calibration.verdict import Constants
from turing_jax.commands import calibrate, predict, train
from turing_jax.config import load_config, override
from turing_jax.data import cache
from turing_jax.experiment.compare_runs import read_runs, write_comparison


@pytest.fixture(autouse=True)
def untuned(monkeypatch):
    for command in (calibrate, predict, train):
        monkeypatch.setattr(command, "tune", lambda **_: None)


@pytest.fixture(scope="module")
def models():
    return [turing_jax.fit_features(*blobs(100, seed)) for seed in (1, 2)]


def test_no_output_lands_on_an_input_or_a_model(run_copy, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_digits(tmp_path / "photos", {0: "a"}, "test", each=2)
    os.symlink("photos/a/0.png", "link.csv")
    os.link("run/model/weights.safetensors", "hard.csv")
    before, model = snapshot(tmp_path), turing_jax.load("run")
    for output in ("photos/../photos/a/1.png", "link.csv"):
        with pytest.raises(TuringError, match="is one of the inputs"):
            predict.main(["--model=run", "--format=csv", f"--output={output}", "photos"])
    for output in ("run/model/model.json", "hard.csv", "run/model/new.csv", "run/config.json"):
        with pytest.raises(TuringError, match="is in a model, or a file of one"):
            predict.main(["--model=run", "--format=csv", f"--output={output}", "photos"])
        with pytest.raises(TuringError, match="is in a model, or a file of one"):
            model.export(output)
    assert snapshot(tmp_path) == before


def test_a_run_is_not_written_among_other_files(tmp_path):
    save_digits(tmp_path, {0: "cats", 1: "dogs"}, each=5)
    before = snapshot(tmp_path)
    with pytest.raises(TuringError, match="holds files that are not a run's"):
        train.main([str(tmp_path / "cats"), str(tmp_path / "dogs")])
    assert snapshot(tmp_path) == before


def test_only_our_own_results_are_replaced(models, tiny_run, tmp_path):
    calls = {
        "report.html": lambda: models[0].evaluate(*blobs(50, 9), output=tmp_path),
        "results.md": lambda: write_comparison(read_runs([tiny_run]), tmp_path),
    }
    for name, call in calls.items():
        call(), call()
        (tmp_path / name).write_text("mine")
        before = snapshot(tmp_path)
        with pytest.raises(TuringError, match=f"{name} that was changed"):
            call()
        assert snapshot(tmp_path) == before


def test_saving_and_calibrating_keep_the_model_before(models, tmp_path):
    for model, name in ((models[0], "a"), (models[1], "a"), (models[1], "a"), (models[0], "b")):
        model.save(tmp_path / name)
    assert turing_jax.load(tmp_path / "a.previous").id == models[0].id
    np.save(tmp_path / "site.npy", blobs(30, 9)[0][[0, *range(30)]])
    calibrate.main([f"--model={tmp_path}/b", f"--output={tmp_path}/a", f"{tmp_path}/site.npy"])
    assert turing_jax.load(tmp_path / "a.previous").id == models[1].id
    (listed,) = rows_in(tmp_path / "a.set_aside.csv")
    assert (listed["path"][-3:], listed["reason"], listed["same_as"][-3:]) == ("[1]", "copy", "[0]")


def test_a_load_during_a_save_gets_the_old_model_or_the_new(models, tmp_path):
    models[0].save(tmp_path / "model")
    done = threading.Event()

    def keep_saving():
        while not done.is_set():
            for model in models:
                model.save(tmp_path / "model")

    (saver := threading.Thread(target=keep_saving)).start()
    try:
        found = {turing_jax.load(tmp_path / "model").id for _ in range(150)}
    finally:
        done.set()
        saver.join()
    assert found == {model.id for model in models}


def test_a_release_with_other_constants_leaves_stored_verdicts_alone(
    models, tiny_run, tmp_path, monkeypatch
):
    models[0].save(tmp_path)
    given = {
        tmp_path: blobs(40, 9, (0, 3))[0],
        tiny_run: digits()[0],
        ROOT / "tests/fixtures/run_v3": digits()[0],
        ROOT / "tests/fixtures/inspect_v5": noise(3, (42, 70, 3)),
    }
    before = [turing_jax.load(path).predict(x) for path, x in given.items()]
    others = 0.2, 1.0, 1.0, (0.5,), 2, 1, (1, 1), 99, 1.0, 0.5, 2, 3, 0.0, 1.0, 2, 2, 3, 9.0
    monkeypatch.setattr(Constants.__new__, "__defaults__", others)
    assert Constants().slope == 1
    for (path, x), expected in zip(given.items(), before, strict=True):
        found = turing_jax.load(path).predict(x)
        for name in ("uncertainty", "confidence", "flagged"):
            np.testing.assert_array_equal(getattr(found, name), getattr(expected, name))


def test_the_commands_take_an_npz_of_features_and_a_wild_row_costs_only_itself(
    tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (x, labels), fresh = blobs(100, 1), blobs(3, 2)[0]
    np.savez("own.npz", features=x, labels=labels)
    fresh[1, 5] = 1e25
    np.savez("fresh.npz", features=fresh)
    train.main(["own.npz"])
    with pytest.raises(TuringError, match="1 of 3 inputs were not scored.*row 1 holds"):
        predict.main(["--model=runs/own", "--output=out.jsonl", "fresh.npz"])
    rows = [
        json.loads(line, parse_constant=pytest.fail) for line in (tmp_path / "out.jsonl").open()
    ]
    assert [row["prediction"] for row in rows] == [blobs(3, 2)[1][0], None, blobs(3, 2)[1][2]]


WIDE = """
import numpy as np, resource, turing_jax
x = np.random.default_rng(0).normal(size=(200, 16384))
assert len(turing_jax.fit_features(x, np.arange(200) % 2).scores(x[:2])["mahalanobis"]) == 2
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""


def test_a_few_wide_embeddings_take_little_memory():
    assert int(subprocess.check_output([sys.executable, "-c", WIDE], cwd=ROOT)) < 1.5e6


SWALLOWED = """
import gc, os, pathlib, sys, time
from turing_jax.runtime.process import run_command
from turing_jax.runtime.storage import write_text

def callback(*_):
    gc.callbacks.clear()
    os.kill(os.getpid(), int(sys.argv[1]))
    time.sleep(1)

def command():
    gc.callbacks.append(callback)
    gc.collect()
    for _ in range(int(sys.argv[2])):
        time.sleep(0.1)
    write_text(pathlib.Path(sys.argv[3]), "new")

run_command(command)
"""


@pytest.mark.parametrize(
    ("number", "work"), [(signal.SIGINT, 0), (signal.SIGTERM, 0), (signal.SIGTERM, 6000)]
)
def test_a_signal_that_a_callback_swallows_still_stops_the_command(number, work, tmp_path):
    line = [sys.executable, "-c", SWALLOWED, str(int(number)), str(work), tmp_path / "out"]
    result = subprocess.run(line, cwd=ROOT, capture_output=True, text=True, timeout=100)
    assert (result.returncode, result.stderr) == (128 + number, "interrupted: stopped\n")
    assert not list(tmp_path.iterdir())


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_process_is_told_to_spawn(models):
    x, (here, there) = blobs(2, 9)[0], multiprocessing.Pipe()
    models[0].predict(x)

    def child():
        try:
            models[0].predict(x)
        except TuringError as error:
            there.send(str(error))

    (process := multiprocessing.get_context("fork").Process(target=child, daemon=True)).start()
    try:
        assert here.poll(60) and '"spawn"' in here.recv()
    finally:
        process.kill()


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache/turing_jax"


def solve(folder, small_vit):
    config = override(load_config("photos"), small_vit | {"data.name": folder})
    return experiment.run(config, f"{folder}-run")


def cached_bytes(folder):
    return b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())


def test_the_cache_is_private_checked_and_drops_what_is_gone(
    own_cache, small_vit, tmp_path, monkeypatch
):
    (own_cache / "pictures/older").mkdir(parents=True)
    private = save_digits(tmp_path / "private", {0: "a", 1: "b"}, each=10)
    expected = solve(private, small_vit)["model"]
    assert (
        stat.S_IMODE(own_cache.stat().st_mode) == 0o700
        and not (own_cache / "pictures/older").exists()
    )

    model, before = turing_jax.load(f"{private}-run"), snapshot(own_cache)
    other = save_digits(tmp_path / "other", {0: "a", 1: "b"}, "test", each=10)
    model.evaluate(other)
    assert snapshot(own_cache) == before

    first = model.description.reader.read(private).select([0])
    pixels, values = (
        first.images[0].tobytes(),
        model.scorer.encoder.for_samples(32)(first, "")[0].tobytes()[100:132],
    )
    (table,), (array,) = own_cache.glob("*/*/rows.db"), own_cache.glob("*/*/pixels.npy")
    for path, old in ((table, values), (array, pixels), (table, b"SQLite format 3")):
        assert old in path.read_bytes()
        path.write_bytes(path.read_bytes().replace(old, old[::-1]))
        shutil.rmtree(f"{private}-run")
        assert solve(private, small_vit)["model"] == expected

    shutil.rmtree(private)
    solve(other, small_vit)
    assert pixels not in cached_bytes(own_cache) and values not in cached_bytes(own_cache)
    monkeypatch.setattr(cache, "MOST_BYTES", 60_000)
    cache.tidy()
    assert 0 < len(cached_bytes(own_cache)) <= 60_000


def test_all_works_where_no_cache_can_be_written(own_cache, small_vit, tmp_path):
    own_cache.parent.write_text("a file, which even root cannot write below")
    solve(save_digits(tmp_path / "a", {0: "a", 1: "b"}, each=10), small_vit)
    model, other = (
        turing_jax.load(tmp_path / "a-run"),
        save_digits(tmp_path / "b", {0: "a", 1: "b"}, "test", 10),
    )
    assert model.evaluate(other)["accuracy"] > 0.9
    assert model.calibrate(other).scorer.verdict.calibration_size == 20


@pytest.mark.parametrize("ending", ["jpg", "png", "tif"])
def test_training_and_predicting_each_open_a_picture_at_most_twice(
    ending, small_vit, tmp_path, monkeypatch
):
    names = (f"{'test' if n < 8 else 'train'}/{'ab'[n % 2]}/{n}.{ending}" for n in range(30))
    folder = save_pictures(tmp_path / "pictures", dict(zip(names, scenes(30), strict=True)))
    opened = Counter()

    def counting(real):
        return lambda file, *a, **k: opened.update([str(file)]) or real(file, *a, **k)

    def most_openings():
        counts = [opened.pop(str(path), 0) for path in folder.rglob(f"*.{ending}")]
        return max(counts) if min(counts) else None

    for module in (builtins, io, os):
        monkeypatch.setattr(module, "open", counting(module.open))
    experiment.run(
        override(load_config("photos"), small_vit | {"data.name": folder}), tmp_path / "r"
    )
    assert most_openings() == 2
    turing_jax.load(tmp_path / "r").predict(folder)
    assert most_openings() == 2
