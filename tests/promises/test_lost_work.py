"""A stop, a full disk or a shorter command loses no label, no model and no row."""

import errno
import os
import shutil
from contextlib import suppress
from itertools import count
from pathlib import Path

import numpy as np
import pytest

import turing_jax
from benchmarks import saving
from tests.helpers import blobs, save_digits, save_pictures, scenes, snapshot
from turing_jax import TuringError
from turing_jax.commands import calibrate, predict, train
from turing_jax.data import cache
from turing_jax.deploy.model import Model
from turing_jax.runtime import storage

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class Killed(BaseException):
    pass


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for command in (calibrate, predict, train):
        monkeypatch.setattr(command, "tune", lambda **_: None)


@pytest.fixture(scope="module")
def models():
    return [turing_jax.fit_features(*blobs(60, seed)) for seed in (1, 2, 3)]


@pytest.fixture
def trained(small_vit):
    def trained(*arguments):
        train.main([*arguments, *(f"--config.{name}={v}" for name, v in small_vit.items())])
        return turing_jax.load(arguments[1]) if arguments[1:] else None

    return trained


def classes(folder, names, seed):
    files = [f"{name}/{number}.png" for name in names for number in range(6)]
    save_pictures(Path(folder), dict(zip(files, scenes(len(files), seed), strict=True)))


def test_a_run_keeps_its_sources_until_they_are_forgotten(trained, monkeypatch):
    classes("pets", ["cat", "dog"], 0), classes("a, b", ["fox"], 1), classes("c", ["owl"], 2)
    assert trained("pets", "run", "--add=a, b").class_names == ["cat", "dog", "fox"]
    assert trained("pets", "run").class_names == ["cat", "dog", "fox"]
    monkeypatch.chdir("c")
    assert trained("../pets", "../run", "--add=.").class_names == ["cat", "dog", "fox", "owl"]
    monkeypatch.chdir("..")
    shutil.rmtree("a, b")
    with pytest.raises(TuringError, match="a, b, which is gone.*--forget="):
        trained("pets", "run")
    with pytest.raises(TuringError, match="has no source pets"):
        trained("pets", "run", "--forget=pets")
    for more in (["--forget=a, b"], ["--forget=a, b"], []):
        assert trained("pets", "run", *more).class_names == ["cat", "dog", "owl"]


def test_a_solved_run_takes_other_groups_and_keeps_them(trained):
    classes("pets", ["cat", "dog"], 0)
    for more, groups in (([], 12), ([r"--config.data.groups=\d"], 6), ([], 6)):
        assert trained("pets", "run", *more).scorer.verdict.calibration_size == groups
    assert trained("pets", "run", "--config.data.groups=.*").scorer.verdict.calibration_size == 12
    with pytest.raises(TuringError, match="seed=0 .now 1.; give the run another folder"):
        trained("pets", "run", "--config.seed=1")


def test_folders_that_differ_after_a_dot_get_a_run_each(trained):
    for seed, name in enumerate(("pets.v1", "pets.v2")):
        classes(name, ["cat", "dog"], seed)
        trained(f"{name}/")
    assert sorted(os.listdir("runs")) == ["pets.v1", "pets.v2"]


@pytest.mark.parametrize("saved_before", [1, 2])
def test_a_save_that_is_killed_at_any_step_loses_no_model(models, saved_before, monkeypatch):
    (older, old, new), real = models, {name: getattr(os, name) for name in ("replace", "rename")}
    for step in count():
        folder, steps = Path(f"{step}/model"), count()
        for model in (older, old)[-saved_before:]:
            model.save(folder)

        def stopping(name, step=step, steps=steps):
            def moved(*paths):
                if next(steps) == step:
                    raise Killed
                return real[name](*paths)

            return moved

        with monkeypatch.context() as patch, suppress(Killed):
            patch.setattr(shutil, "rmtree", lambda *_, **__: None)  # as after SIGKILL
            for name in real:
                patch.setattr(os, name, stopping(name))
            new.save(folder)
        found = [turing_jax.load(each).id for each in sorted(folder.parent.glob("model*"))]
        assert found in ([old.id], [old.id, older.id], [old.id, old.id], [new.id, old.id])
        new.save(folder)
        assert saving.ids(folder) == [new.id, old.id] and not saving.leftovers(folder)
        if next(steps) <= step:
            break
    assert step > 8


def test_real_signals_lose_no_model(tmp_path):
    assert saving.check(4, tmp_path)["faults"] == 0


def test_a_damaged_model_does_not_become_the_previous(models):
    models[0].save("live"), models[1].save("live")
    Path("live/weights.safetensors").write_bytes(b"")
    with pytest.warns(UserWarning, match="damaged.*not kept"):
        models[2].save("live")
    assert saving.ids(Path("live")) == [models[2].id, models[0].id]


def test_the_previous_model_is_not_overwritten_by_what_is_made_from_it(models, tmp_path):
    models[0].save("live"), models[1].save("live")
    np.save("site.npy", blobs(30, 9)[0])
    before = snapshot(tmp_path)
    with pytest.raises(TuringError, match="over the model that this one is made from"):
        calibrate.main(["--model=live.previous", "--output=live", "site.npy"])
    with pytest.raises(TuringError, match="over the model that this one is made from"):
        turing_jax.load("live.previous").calibrate("site.npy").save("live")
    assert snapshot(tmp_path) == before
    turing_jax.load("live.previous").save("live")
    assert saving.ids(Path("live")) == [models[0].id, models[1].id]


@pytest.fixture
def scored(tiny_run, monkeypatch):
    """Runs `predict` in chunks of 8, and returns how many pictures it computed."""
    monkeypatch.setattr(cache, "_AT_ONCE", 8)
    real = Model.computed

    def scored(output, *more, most=99):
        sizes = []

        def computed(self, names, images):
            if sum(sizes) >= most:
                raise Killed
            sizes.append(len(images))
            return real(self, names, images)

        monkeypatch.setattr(Model, "computed", computed)
        with suppress(Killed):
            predict.main([f"--model={tiny_run}", "--batch-size=8", output, *more, "photos"])
        return sum(sizes)

    save_digits(Path("photos"), {0: "a", 1: "b"}, "test", each=20)
    return scored


@pytest.mark.parametrize("ending", ["csv", "jsonl", "parquet"])
def test_a_stopped_predict_goes_on_and_leaves_nothing_behind(scored, ending, capsys):
    assert scored(f"--output=calm/out.{ending}", "--top=2") == 40
    summary = capsys.readouterr().err
    assert scored(f"--output=cut/out.{ending}", "--top=2", most=16) == 16
    (journal,) = Path("cut").glob("*/rows")
    journal.write_bytes(journal.read_bytes()[:-9])
    assert scored(f"--output=cut/out.{ending}", "--top=2") == 32
    assert capsys.readouterr().err.endswith(summary) and "40 images" in summary
    assert os.listdir("cut") == [f"out.{ending}"]
    assert Path(f"cut/out.{ending}").read_bytes() == Path(f"calm/out.{ending}").read_bytes()


def test_rows_of_changed_files_or_other_rates_are_not_taken_up(scored):
    scored("--output=out.csv", most=32)
    shutil.copy("photos/a/0.png", "photos/b/0.png")
    assert scored("--output=out.csv") == 24 and scored("--output=calm.csv") == 40
    assert Path("out.csv").read_text() == Path("calm.csv").read_text()
    scored("--output=out.csv", most=32)
    assert scored("--output=out.csv", "--false-alarm-rate=0.2") == 40


def test_a_full_disk_is_named_before_the_work(trained, models, tmp_path, monkeypatch):
    classes("pets", ["cat", "dog"], 7)
    usage = shutil.disk_usage(".")._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    monkeypatch.setattr(cache, "decode_all", lambda *_: pytest.fail("the work began"))
    with pytest.raises(TuringError, match="turing_jax/pictures.*MB are needed.*XDG_CACHE_HOME"):
        trained("pets", "run")
    for write in (models[0].export, models[0].save):
        with pytest.raises(TuringError, match=f"the disk of {tmp_path}.*MB are needed"):
            write("out")
    full = pytest.raises(OSError, match=f"No space left on device: '{tmp_path}'")
    with full, storage.replacing(Path("out")):
        raise OSError(errno.ENOSPC, "No space left on device")
    assert os.listdir() == ["pets"]
