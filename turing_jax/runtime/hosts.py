"""Joining a job of several processes, and making sure of its hardware before any work."""

import os
import re

import jax
from jax.experimental import multihost_utils

from turing_jax.errors import TuringError


def slurm_gpus() -> list[int] | None:
    """This task's share of the GPUs that it sees. Left alone, JAX takes one for each task."""
    names = ("CUDA_VISIBLE_DEVICES", "SLURM_NTASKS", "SLURM_STEP_NUM_NODES", "SLURM_LOCALID")
    if "JAX_LOCAL_DEVICE_IDS" in os.environ or not all(map(os.getenv, names)):
        return None
    visible = len(os.environ[names[0]].split(","))
    tasks, hosts, local = (int(os.environ[name]) for name in names[1:])
    # A count, or TYPE:COUNT for each of several types.
    asked = re.findall("(?:^|[:,])([0-9]+)(?=,|$)", os.getenv("SLURM_GPUS_PER_TASK", "1"))
    if visible <= sum(map(int, asked)):  # Slurm has bound this task to its own
        return list(range(visible))
    if tasks % hosts or visible % (tasks // hosts):
        raise TuringError(
            f"{tasks} tasks on {hosts} hosts cannot share {visible} GPUs a host evenly; "
            "start one task for each host, or for each GPU"
        )
    each = visible // (tasks // hosts)
    return list(range(local * each, (local + 1) * each))


def join(coordinator: str | None, processes: int | None, process: int | None) -> None:
    # JAX's preemption service would take SIGTERM for itself.
    jax.config.update("jax_enable_preemption_service", False)
    gpus = slurm_gpus()
    try:
        jax.distributed.initialize(coordinator, processes, process, gpus)
    except (ValueError, RuntimeError) as error:
        raise TuringError(
            f"could not join a job ({str(error).splitlines()[0]}); under Slurm start this with "
            "srun, and elsewhere give --coordinator, --num-processes and --process-id"
        ) from error
    if gpus:
        _check_gpus_meet()


def _check_gpus_meet() -> None:
    """Where cgroups hide the other tasks' GPUs, NCCL fails with "invalid device ordinal"."""
    try:
        multihost_utils.sync_global_devices("joined")
    except (ValueError, RuntimeError) as error:
        raise TuringError(
            f"the tasks' GPUs cannot reach each other ({str(error).splitlines()[0]}); let every "
            "task see all of its host's, as in srun --ntasks-per-node=1 --gpus-per-node=4, "
            "or add --gpu-bind=none"
        ) from error


def require_accelerator() -> None:
    advice = "check the driver, and install the extra cuda12 or tpu"
    try:
        backend = jax.default_backend()
    except RuntimeError as error:
        raise TuringError(f"JAX cannot start ({str(error).splitlines()[0]}); {advice}") from error
    if backend == "cpu":
        raise TuringError(f"JAX finds no GPU or TPU here; {advice}")
