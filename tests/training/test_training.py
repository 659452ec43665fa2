import asyncio
import os
import signal

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.helpers import digits, noise, tiny
from turing_jax import TuringError
from turing_jax.data.readers import Pictures
from turing_jax.data.samples import Images
from turing_jax.errors import Interrupted
from turing_jax.heads.scorer import Description
from turing_jax.models.state import get_arrays
from turing_jax.runtime.devices import make_mesh
from turing_jax.training import checkpoints
from turing_jax.training.checkpoints import Checkpoints
from turing_jax.training.feed import Augmentation, Feed, evenly
from turing_jax.training.loop import train
from turing_jax.training.step import make_schedule

TEN_STEPS = {"train.epochs": 2, "train.batch_size": 16, "train.learning_rate": 0.02}


def ten_steps(folder, settings=None, devices=1, store=Checkpoints):
    config, (pixels, labels) = tiny(TEN_STEPS | (settings or {})), digits()
    model = Description(config, [*range(7)], Pictures((8, 8, 1)), (0.3,), (0.4,)).build_method()
    feed = Feed(Images(pixels[:80]), labels[:80], config, make_mesh(jax.devices()[:devices]))
    history = train(model, feed, Augmentation(True, 1, 2, (0.3,), (0.4,)), config, store(folder))
    return get_arrays(model), history.rows


@pytest.mark.parametrize(
    "settings",
    [
        {"model.backbone": "resnet14", "model.width": 4, "train.learning_rate": 1e-3},
        {"method": "duq", "duq.centroid_size": 8, "model.spectral_norm": "all"},
    ],
)
@pytest.mark.slow
def test_eight_devices_give_what_one_gives(settings, tmp_path):
    settings = settings | {"train.batch_size": 80, "train.epochs": 2}
    one, eight = (ten_steps(tmp_path / str(n), settings, devices=n) for n in (1, 8))
    chex.assert_trees_all_close(one, eight, rtol=1e-3, atol=2e-5)


def test_resident_images_and_several_steps_a_dispatch_change_nothing(tmp_path):
    accelerator = {"train.feed": "device", "train.steps_per_dispatch": 4}
    plain = ten_steps(tmp_path / "a", devices=2)
    chex.assert_trees_all_close(plain, ten_steps(tmp_path / "b", accelerator, 2), atol=1e-4)


class StopsAtFive(Checkpoints):
    def save(self, step, arrays):
        super().save(step, arrays)
        if step == 4:
            os.kill(os.getpid(), signal.SIGINT)


@pytest.mark.parametrize("method", ["turing", "sngp", "duq"])
def test_five_steps_a_stop_and_five_are_ten(method, tmp_path):
    settings = {"method": method, "model.spectral_bound": 1.0, "train.checkpoint_every": 4}
    whole = ten_steps(tmp_path / "whole", settings)
    with pytest.raises(Interrupted, match="saved at step 5"):
        ten_steps(tmp_path / "cut", settings, store=StopsAtFive)
    chex.assert_trees_all_equal(ten_steps(tmp_path / "cut", settings), whole)
    states = [Checkpoints(tmp_path / name).latest() for name in ("whole", "cut")]
    chex.assert_trees_all_equal(*(state | {"timing": 0} for state in states))
    assert sorted(os.listdir(tmp_path / "cut")) == ["10", "8"]


def test_a_nan_loss_names_its_step_and_keeps_the_last_good_checkpoint(tmp_path):
    settings = {"method": "dnn", "train.learning_rate": 1e6, "train.checkpoint_every": 1}
    with pytest.raises(TuringError, match="NaN or infinite at step") as error:
        ten_steps(tmp_path, settings)
    kept = Checkpoints(tmp_path).latest()
    assert f"step {kept['step'] + 1};" in str(error.value)
    assert all(np.isfinite(array).all() for array in kept.values())


def test_a_failed_save_leaves_the_one_before(tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    store = Checkpoints(tmp_path)
    store.save(1, {"x": np.ones(3)})
    monkeypatch.setattr(checkpoints, "flush", full)
    with pytest.raises(TuringError, match="could not save step 2.*No space left"):
        store.save(2, {"x": np.zeros(3)})
    np.testing.assert_array_equal(store.latest()["x"], np.ones(3))


def test_checkpoints_under_asyncio_and_a_relative_path(tmp_path, monkeypatch):
    async def notebook_cell():
        store = Checkpoints(type(tmp_path)("relative"))
        store.save(1, {"x": np.arange(3)})
        return store.latest()

    monkeypatch.chdir(tmp_path)
    assert asyncio.run(notebook_cell())["x"].tolist() == [0, 1, 2]


def test_a_damaged_checkpoint_is_named(tmp_path):
    (tmp_path / "7").mkdir()
    with pytest.raises(TuringError, match="7 is damaged"):
        Checkpoints(tmp_path).latest()


def test_an_epoch_sees_each_image_once():
    feed = Feed(Images(noise(64)), np.zeros(64), tiny(), make_mesh(jax.devices()[:1]))
    first, second = (np.r_[feed.rows_at(step), feed.rows_at(step + 1)] for step in (0, 2))
    assert sorted(first) == sorted(second) == [*range(64)]
    assert first.tolist() != second.tolist()


@pytest.mark.parametrize(
    ("schedule", "warmup", "rates"),
    [
        ("steps", 0, {0: 1, 199: 1, 200: 0.2, 300: 0.04}),
        ("linear", 0.25, {0: 0.01, 99: 1, 250: 0.5}),
        ("cosine", 0, {0: 1, 200: 0.5, 400: 0}),
    ],
)
def test_schedules(schedule, warmup, rates):
    config = tiny({"train": {"schedule": schedule, "warmup": warmup, "learning_rate": 1}})
    found = {step: float(make_schedule(config, 400)(jnp.array(step))) for step in rates}
    assert found == pytest.approx(rates, abs=1e-6)


def test_augmentation_by_hand():
    images = noise(1, (8, 8, 3))
    draws = jnp.array([[0.1, 0.0, 0.99, 0.5, 0.0]])
    expected = np.pad(images[0, :, ::-1], [(2, 2), (2, 2), (0, 0)])[:8, 4:] / 255
    expected = (expected - 0.5) / 0.25
    expected[2:6, :2] = 0
    found = Augmentation(True, 2, 4, (0.5,) * 3, (0.25,) * 3)(images, draws)
    np.testing.assert_allclose(found[0], expected, atol=1e-5)


def test_dispatches_divide_an_epoch_where_a_fair_size_does():
    assert [evenly(steps, 32) for steps in (351, 703, 64, 353, 14, 5)] == [27, 19, 32, 32, 14, 32]
    assert evenly(351, 1) == 1
