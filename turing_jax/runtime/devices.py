"""The devices: their mesh, their precision, and joining the hosts that have them."""

import os
import re
from functools import cache
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from turing_jax.errors import TuringError
from turing_jax.runtime.process import usable_cores

BATCH_AXIS = "batch"

# As Linux names them. The last is Arm's.
_BFLOAT16 = ("avx512_bf16", "amx_bf16", "bf16")
_OTHER_VECTORS = ("avx2", "avx512f", "avx_vnni", "avx512_vnni", "amx_int8", "asimddp", "i8mm")
_FIRST_CUDA_WITH_BFLOAT16 = 8.0


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def is_writer() -> bool:
    """Whether this is the one process that writes files and prints."""
    return jax.process_index() == 0


def keeping_barriers() -> dict[str, Any]:
    """Compiler options. JAX 0.10 drops a CPU's optimisation barriers before it fuses."""
    if on_cpu() and jax.__version_info__ < (0, 12):
        return {"xla_disable_hlo_passes": "cse_barrier_expander"}
    return {}


def make_mesh(devices: list[Any]) -> Mesh:
    return Mesh(np.array(devices), (BATCH_AXIS,))


def local_mesh(most: int | None = None) -> Mesh:
    return make_mesh(jax.local_devices()[:most])


def mesh_for(batch_size: int) -> Mesh:
    """Return a mesh over which a training batch divides evenly."""
    devices = jax.devices()
    if batch_size % len(devices) == 0:
        return make_mesh(devices)
    if on_cpu() and jax.process_count() == 1:
        # CPU devices are only threads, so leaving some out wastes nothing that was paid for.
        count = max(n for n in range(1, len(devices)) if batch_size % n == 0)
        return make_mesh(devices[:count])
    raise TuringError(f"train.batch_size={batch_size} does not divide over {len(devices)} devices")


def replicate(tree: Any, mesh: Mesh) -> Any:
    """Copy arrays that every process holds onto every device. A CPU may share their memory."""
    sharding = NamedSharding(mesh, P())

    def place(value: Any) -> jax.Array:
        array = np.asarray(value)
        return jax.make_array_from_callback(array.shape, sharding, lambda index: array[index])

    return jax.tree.map(place, tree)


def shard_rows(array: Any, rows: np.ndarray, mesh: Mesh) -> jax.Array:
    """Return `array[rows]` split along the last axis of `rows`. A process reads only its share."""
    sharding = NamedSharding(mesh, P(*[None] * (rows.ndim - 1), BATCH_AXIS))

    def share(index: Any) -> np.ndarray:
        return array[rows[index[: rows.ndim]]]

    return jax.make_array_from_callback(rows.shape + array.shape[1:], sharding, share)


def to_host(tree: Any) -> Any:
    """Return whole NumPy arrays in every process."""

    def fetch(array: jax.Array) -> np.ndarray:
        if array.is_fully_addressable or array.is_fully_replicated:
            return np.asarray(array)
        return multihost_utils.process_allgather(array, tiled=True)

    return jax.tree.map(fetch, tree)


def largest_over_processes(*values: int) -> list[int]:
    """Return each value's maximum over the processes, so that all take the same decision."""
    if jax.process_count() == 1:
        return list(values)
    return multihost_utils.process_allgather(np.array(values, np.int32)).max(0).tolist()


def barrier() -> None:
    """Wait until every process is here."""
    largest_over_processes(0)


def cpu_threading(mesh: Mesh) -> dict[str, bool]:
    """With a device on every core, spreading its work over threads only adds switches."""
    if not on_cpu() or mesh.size < usable_cores():
        return {}
    return {
        "xla_cpu_multi_thread_eigen": False,
        "xla_cpu_enable_concurrency_optimized_scheduler": False,
    }


@cache
def instructions() -> tuple[str, ...]:
    """Those of the processor that speed up products. Only Linux tells."""
    path = Path("/proc/cpuinfo")
    text = path.read_text() if path.exists() else ""
    flags = " ".join(re.findall(r"^(?:flags|Features)\s*:(.*)", text, re.M)[:1]).split()
    return tuple(name for name in _OTHER_VECTORS + _BFLOAT16 if name in flags)


def cuda_capability() -> float:
    """0 on any other device. AMD's is a name, such as gfx90a."""
    stated = "" if on_cpu() else getattr(jax.devices()[0], "compute_capability", "")
    return float(stated) if re.fullmatch(r"\d+\.\d+", stated) else 0


def in_bfloat16(dtype: str) -> bool:
    """Resolve the setting `model.dtype` for a frozen backbone's products."""
    if dtype != "auto":
        return dtype == "bfloat16"
    if on_cpu():
        return any(name in _BFLOAT16 for name in instructions())
    return not 0 < cuda_capability() < _FIRST_CUDA_WITH_BFLOAT16


def fuses_attention() -> bool:
    """cuDNN's kernel needs what bfloat16 does."""
    return cuda_capability() >= _FIRST_CUDA_WITH_BFLOAT16


def for_large_products(bfloat16: bool) -> dict[str, Any]:
    """Compiler options. With only AVX2, XLA's older product of float32 beats its default."""
    if on_cpu() and "avx512f" in instructions():
        return {"xla_cpu_prefer_vector_width": 512}
    older = on_cpu() and "avx2" in instructions() and not bfloat16
    return {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_REDUCE"} if older else {}


def for_a_quick_start(optimised: bool) -> dict[str, Any]:
    """Compiler options for a few images, which take less time than making good code does."""
    if not on_cpu():
        return {}
    # These products are compiled at their first use in every process, whatever the cache holds.
    options: dict[str, Any] = {"xla_cpu_experimental_ynn_fusion_type": ""}
    # The older emitters compile three times as fast, and later versions have dropped them.
    older = {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}
    return options if optimised else options | older | {"xla_backend_optimization_level": 0}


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
    advice = "check the driver, and install the extra cuda12, cuda13 or tpu"
    try:
        backend = jax.default_backend()
    except RuntimeError as error:
        raise TuringError(f"JAX cannot start ({str(error).splitlines()[0]}); {advice}") from error
    if backend == "cpu":
        raise TuringError(f"JAX finds no GPU or TPU here; {advice}")
