"""Running a scorer over any number of images, with one compilation."""

import os
from collections.abc import Iterable, Iterator
from operator import itemgetter
from types import SimpleNamespace
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from tqdm.auto import tqdm

from turing_jax.data.samples import Images
from turing_jax.errors import TuringError
from turing_jax.models.state import get_arrays, preparables, prepared, with_arrays
from turing_jax.runtime import devices
from turing_jax.runtime.process import release_if_crowded

Batch = dict[str, Any]

_FIRST_USER: list[int] = []  # the process in which JAX started its threads


def _refuse_if_forked() -> None:
    _FIRST_USER[:] = _FIRST_USER or [os.getpid()]
    if [os.getpid()] != _FIRST_USER:
        raise TuringError(
            "this process was forked after a model was used, and JAX would hang in it; start "
            'workers with multiprocessing.get_context("spawn")'
        )


class BatchedForward:
    """Computes a module's outputs by name, in batches.

    The last batch is padded, and the padding is cut from what is returned. With several processes
    each computes its share, and all receive every image's outputs once. `small_sizes` are further
    batch sizes, each compiled when it is first the smallest that holds a whole request. Without
    `prepare`, its `arrays` are laid out as in training. `options` are for the compiler.
    """

    def __init__(
        self,
        scorer: nnx.Module,
        wanted: Iterable[str],
        batch_size: int,
        mesh: Mesh,
        options: dict[str, Any] | None = None,
        small_sizes: tuple[int, ...] = (),
        prepare: bool = True,
    ) -> None:
        _refuse_if_forked()
        # `forward` must not refer to `self`: a cycle would keep a dropped model in memory.
        names, latest = tuple(wanted), SimpleNamespace()

        def forward(arrays: dict[str, jax.Array], inputs: jax.Array) -> dict[str, Any]:
            outputs = with_arrays(latest.merged, arrays)(inputs)
            return {name: outputs[name] for name in names}

        self.scorer, self.mesh, self.prepare, self._latest = scorer, mesh, prepare, latest
        self.batch_size = -(-batch_size // mesh.size) * mesh.size
        self.sizes = [-(-size // mesh.size) * mesh.size for size in small_sizes]
        usual = devices.keeping_barriers() | devices.cpu_threading(mesh)
        for node in preparables(scorer):
            usual |= node.compiler_options()
        self.forward = jax.jit(
            forward,
            out_shardings=NamedSharding(mesh, P(devices.BATCH_AXIS)),
            compiler_options=usual | (options or {}),
        )
        self.refresh()

    def refresh(self) -> None:
        """Take up the scorer's present arrays."""
        self._latest.merged = prepared(self.scorer) if self.prepare else self.scorer
        self.arrays = devices.replicate(get_arrays(self._latest.merged), self.mesh)

    def batches(self, inputs: Images, label: str = "") -> Iterator[tuple[slice, Batch]]:
        """Yield each batch's rows and outputs. A `label` asks for a progress bar."""
        _refuse_if_forked()
        pending: list[tuple[slice, dict[str, Any]]] = []
        # An accelerator works on the next batch while the host takes the last one.
        ahead = 0 if devices.on_cpu() else 1
        size = min([self.batch_size, *(size for size in self.sizes if size >= len(inputs))])
        starts = range(0, len(inputs), size)
        for start in tqdm(
            starts, label, delay=5, mininterval=2, disable=not (label and devices.is_writer())
        ):
            rows = np.minimum(np.arange(start, start + size), len(inputs) - 1)
            outputs = self.forward(self.arrays, devices.shard_rows(inputs, rows, self.mesh))
            pending.append((slice(start, int(rows[-1]) + 1), outputs))
            while len(pending) > (0 if start == starts[-1] else ahead):
                done, outputs = pending.pop(0)
                unpadded = itemgetter(slice(done.stop - done.start))
                yield done, jax.tree.map(unpadded, devices.to_host(outputs))
            if devices.on_cpu():
                release_if_crowded()

    def __call__(self, inputs: Images, label: str = "") -> Batch:
        return gathered(self.batches(inputs, label), len(inputs))


def gathered(batches: Iterable[tuple[slice, Batch]], count: int) -> Batch:
    """Join batches of flat outputs, with no second copy of the whole."""
    whole: Batch = {}
    for rows, batch in batches:
        for name, values in batch.items():
            if name not in whole:
                whole[name] = np.empty((count, *values.shape[1:]), values.dtype)
            whole[name][rows] = values
    return whole
