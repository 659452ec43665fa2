"""A run can be followed as it trains, and any of its checkpoints can be scored."""

import json
import struct

import chex
import numpy as np
import pytest
from tensorboardX.proto.event_pb2 import Event

import turing_jax
from tests.helpers import (
    TURING,
    arrays_in,
    command,
    digits,
    error_line,
    main_arguments,
    snapshot,
    tiny,
)
from turing_jax import TuringError, experiment
from turing_jax.data.dataset import load_dataset
from turing_jax.experiment.compare_runs import read_runs
from turing_jax.experiment.rescoring import score_checkpoint
from turing_jax.experiment.training import RunWatcher
from turing_jax.report.comparison import cells
from turing_jax.training.checkpoints import Checkpoints

HELD = {"log.holdout_images": -1}
WATCHED = HELD | {"log.test_every": 2, "log.keep_epochs": "1,2", "train.checkpoint_every": 10}


def lines_of(run):
    return [json.loads(line) for line in (run / "progress.jsonl").read_text().splitlines()]


def scalars_of(run, tag):
    """The steps and values that TensorBoard would read."""
    found = []
    for path in run.glob("tensorboard/events.*"):
        rest = path.read_bytes()
        while rest:
            (size,) = struct.unpack("<Q", rest[:8])
            event, rest = Event.FromString(rest[12 : 12 + size]), rest[16 + size :]
            found += [(event.step, v.simple_value) for v in event.summary.value if v.tag == tag]
    return found


def weights_of(run):
    return Checkpoints(run / "checkpoints").latest() | {"timing": 0}


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("watched")
    experiment.run(tiny(WATCHED), workdir)
    return workdir


def test_each_epoch_has_its_loss_its_rate_and_its_accuracies(watched):
    lines, rows = lines_of(watched), arrays_in(watched / "history.npz")["rows"]
    assert [line["epoch"] for line in lines] == [1, 2, 3]
    means = rows.reshape(3, -1, 4).mean(1)
    np.testing.assert_allclose([[x["loss"], *x["train_accuracy"]] for x in lines], means, rtol=1e-5)
    last_steps, warmup = np.array([line["step"] - 1 for line in lines]), round(0.15 * len(rows))
    rates = 0.1 * (len(rows) - last_steps) / (len(rows) - warmup)
    np.testing.assert_allclose([line["learning_rate"] for line in lines], rates, rtol=1e-4)
    held = load_dataset(tiny()).holdout.select(slice(64))
    predictions = turing_jax.load(watched).outputs(held.images[:])["exit_logits"].argmax(-1)
    assert lines[-1]["holdout_accuracy"] == (predictions == held.labels[:, None]).mean(0).tolist()
    np.testing.assert_allclose(
        scalars_of(watched, "train/loss"), [(x["step"], x["loss"]) for x in lines]
    )
    assert [step for step, _ in scalars_of(watched, "test/accuracy")] == [46, 69]
    page = (watched / "report.html").read_text()
    assert all(f'alt="{t}"' in page for t in ("Hold-out accuracy", "Against digits_unseen"))


def test_watching_leaves_the_weights_bit_identical(watched, tiny_run):
    assert lines_of(tiny_run)[1].keys().isdisjoint({"holdout_accuracy", "test"})
    chex.assert_trees_all_equal(weights_of(watched), weights_of(tiny_run))
    assert turing_jax.load(watched).id == turing_jax.load(tiny_run).id


class Killed(BaseException):
    pass


def test_a_killed_run_can_be_scored_and_goes_on_with_no_gap_or_repeat(
    watched, tmp_path, monkeypatch
):
    ended, config = RunWatcher.epoch_ended, tiny(HELD | {"train.checkpoint_every": 20})

    def killed_after_the_second(self, epoch, *rest):
        ended(self, epoch, *rest)
        if epoch == 2:
            raise Killed

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(RunWatcher, "epoch_ended", killed_after_the_second)
        experiment.run(config, tmp_path)
    assert len(lines_of(tmp_path)) == len(scalars_of(tmp_path, "holdout/accuracy_head3")) == 2
    figures, folder = score_checkpoint(tmp_path)
    assert (folder.name, figures["train"]["steps"], len(lines_of(folder))) == ("step40", 40, 1)

    with (tmp_path / "progress.jsonl").open("a") as file:
        file.write('{"epoch": 3, "st')
    experiment.run(config, tmp_path)
    untested = [{k: x[k] for k in x.keys() - {"test", "auroc"}} for x in lines_of(watched)]
    assert lines_of(tmp_path) == untested
    assert scalars_of(tmp_path, "train/loss") == scalars_of(watched, "train/loss")


def test_a_kept_epoch_scores_as_it_did_while_training(watched, tmp_path):
    assert Checkpoints(watched / "checkpoints").steps() == [23, 46, 60, 69]
    before, line = snapshot(watched), lines_of(watched)[1]
    figures, folder = score_checkpoint(watched, tmp_path / "second", epoch=2)
    assert snapshot(watched) == before
    assert figures["accuracy"] == line["test"]["accuracy"]
    for score, auroc in line["auroc"]["digits_unseen"].items():
        assert figures["ood"]["digits_unseen"][score]["auroc"] == pytest.approx(auroc)
    right = turing_jax.load(folder).predict(digits()[0]).class_index == digits()[1]
    assert right.mean() == figures["accuracy"]
    models = {cell.model for cell in cells(read_runs([watched, folder]))}
    assert models == {"turing", "turing scored_epoch=2"}
    with pytest.raises(TuringError, match="holds the scores of a checkpoint at epoch 2"):
        experiment.run(tiny(), folder)
    with pytest.raises(TuringError, match="holds a run"):
        score_checkpoint(watched, watched, epoch=1)
    with pytest.raises(TuringError, match="was trained with seed=0"):
        score_checkpoint(watched, settings={"seed": 1})


@pytest.mark.slow
def test_a_checkpoint_that_is_gone_is_named_with_those_that_are_there(watched):
    said = error_line(command(TURING, "score", watched, "--step=10"))
    assert "no checkpoint of step 10" in said and "step 46 (epoch 2)" in said


def test_a_kept_checkpoint_outlives_its_setting(tmp_path):
    for step in range(1, 6):
        Checkpoints(tmp_path, keep=[1] if step == 1 else []).save(step, {"x": np.ones(1)})
    assert Checkpoints(tmp_path).steps() == [1, 4, 5]


def test_training_does_not_import_an_installed_pytorch(tmp_path):
    (tmp_path / "torch.py").write_text("raise SystemExit('PyTorch was imported')")
    assert command("tensorboardX.writer", cwd=tmp_path).returncode != 0
    result = command(*main_arguments(tmp_path / "run"), cwd=tmp_path)
    assert result.returncode == 0, result.stderr
