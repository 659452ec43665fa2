"""Keeping a CPU's heap compact from one training step to the next."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.sharding import Mesh

from turing_jax.runtime import heap
from turing_jax.runtime.devices import on_cpu

_SECONDS_BETWEEN_CHECKS = 0.05


@contextlib.contextmanager
def _repeating(check: Callable[[], None]) -> Iterator[None]:
    done = threading.Event()

    def repeat() -> None:
        while not done.wait(_SECONDS_BETWEEN_CHECKS):
            check()

    thread = threading.Thread(target=repeat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


@contextlib.contextmanager
def in_little_memory(step: Any, mesh: Mesh) -> Iterator[Callable[..., Any]]:
    """Yield a function that does what the jitted `step` does."""
    scratch: heap.Scratch | None = None

    def run(*arguments: Any) -> Any:
        nonlocal scratch
        if scratch is None:
            # Compiled apart, so that the compiler's memory is gone before the step's is needed.
            needs = step.lower(*arguments).compile().memory_analysis()
            scratch = heap.Scratch(needs.temp_size_in_bytes, len(mesh.local_devices))
            heap.release()
            stack.enter_context(heap.gaps_filled())
            stack.enter_context(_repeating(scratch.release_if_grown))
        # Until every device is done, the last step still holds its blocks.
        jax.block_until_ready(arguments)
        heap.release_if_crowded()
        scratch.make_room()
        return step(*arguments)

    with contextlib.ExitStack() as stack:
        yield run if on_cpu() else step
