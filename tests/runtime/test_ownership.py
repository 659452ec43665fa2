"""Folders on a bucket, where hosts see no locks of others, and perhaps no folder is renamed."""

import errno
import os
import time
from pathlib import Path

import pytest

import turing_jax
from tests.helpers import tiny
from turing_jax import TuringError, experiment
from turing_jax.runtime import outputs


def test_a_second_host_is_refused_while_the_first_shows_life(tmp_path, monkeypatch):
    owner = tmp_path / ".owner"
    monkeypatch.setattr(outputs, "_HEARTBEAT", 0.01)
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    with outputs.owning(tmp_path):
        os.utime(owner, (0, 0))
        for _ in range(3000):
            time.sleep(0 if owner.stat().st_mtime else 0.01)
        (tmp_path / ".lock").unlink()  # as another kernel knows nothing of it
        monkeypatch.setattr(outputs.socket, "gethostname", lambda: "another")
        with pytest.raises(TuringError, match="in use by another host"):
            experiment.run(tiny(), tmp_path)
        assert owner.exists() and not (tmp_path / "config.json").exists()
    assert not owner.exists()


@pytest.mark.parametrize(("text", "age"), [("here", 0), ("there\n77", 0), ("there", 200)])
def test_a_dead_owner_is_replaced(text, age, tmp_path, monkeypatch):
    monkeypatch.setattr(outputs.socket, "gethostname", lambda: "here")
    monkeypatch.setenv("SLURM_JOB_ID", "77")
    (tmp_path / ".owner").write_text(text)
    os.utime(tmp_path / ".owner", (time.time() - age,) * 2)
    with outputs.owning(tmp_path):
        assert (tmp_path / ".owner").read_text() == "here\n77"


def test_a_flat_bucket_takes_a_model_and_refuses_checkpoints_at_once(
    tiny_run, tmp_path, monkeypatch
):
    def flat(real):
        def rename(source, target):
            if Path(source).is_dir():
                raise OSError(errno.EMFILE, "Too many open files")
            return real(source, target)

        return rename

    for name in ("rename", "replace"):
        monkeypatch.setattr(os, name, flat(getattr(os, name)))
    model = turing_jax.load(tiny_run)
    model.save(tmp_path / "model")
    assert turing_jax.load(tmp_path / "model").id == model.id
    with pytest.raises(TuringError, match="cannot be renamed .* hierarchical"):
        experiment.run(tiny(), tmp_path / "run")
    assert not (tmp_path / "run/config.json").exists()
