from unittest.mock import Mock

import pytest

from tests.helpers import command, error_line
from turing_jax import TuringError
from turing_jax.runtime import devices


@pytest.mark.parametrize(
    ("visible", "tasks", "local", "gpus"),
    [("0,1,2,3", 2, 0, [0, 1, 2, 3]), ("0,1,2,3", 8, 3, [3]), ("4,5,6,7", 4, 1, [2, 3])]
    + [("2", 8, 2, [0]), ("0,1,2,3", 6, 0, None)],
)
def test_slurm_tasks_share_all_the_gpus_of_two_hosts(visible, tasks, local, gpus, monkeypatch):
    slurm = {"NTASKS": tasks, "STEP_NUM_NODES": 2, "LOCALID": local}
    for name, value in slurm.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    if gpus:
        assert devices.slurm_gpus() == gpus
    else:
        with pytest.raises(TuringError, match="cannot share 4 GPUs"):
            devices.slurm_gpus()


@pytest.mark.parametrize(
    ("visible", "asked", "gpus"),
    [("2,3", "2", [0, 1]), ("0,1", "h100:2", [0, 1]), ("0,1,2,3,4,5,6,7", "2", [2, 3])],
)
def test_a_task_takes_all_that_slurm_bound_to_it(visible, asked, gpus, monkeypatch):
    slurm = {"NTASKS": 4, "STEP_NUM_NODES": 1, "LOCALID": 1, "GPUS_PER_TASK": asked}
    for name, value in slurm.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert devices.slurm_gpus() == gpus
    monkeypatch.setattr(devices, "jax", Mock())
    nccl = Mock(side_effect=RuntimeError("Cuda failure 'invalid device ordinal'"))
    monkeypatch.setattr(devices.multihost_utils, "sync_global_devices", nccl)
    with pytest.raises(TuringError, match="invalid device ordinal.*--gpus-per-node"):
        devices.join(None, None, None)


def test_distributed_without_srun_is_one_line(tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    result = command("turing_jax.main", "--config=digits", "--distributed", cwd=tmp_path)
    assert "srun" in error_line(result)


def test_a_bucket_is_refused_before_any_work(tmp_path):
    result = command("turing_jax.main", "--config=digits", "--workdir=gs://b/run", cwd=tmp_path)
    assert "mount it" in error_line(result)
    assert not list(tmp_path.iterdir())
