"""The device mesh, and moving arrays on and off it from any number of processes."""

from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from turing_jax.errors import TuringError
from turing_jax.runtime.process import usable_cores

BATCH_AXIS = "batch"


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
    """Copy arrays that every process holds onto every device."""
    sharding = NamedSharding(mesh, P())

    def place(value: Any) -> jax.Array:
        # A private copy: a CPU device may share NumPy's memory, and the step donates its inputs.
        array = np.array(value)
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
