"""Each rival lives in its own process, so that threads and peak memory are its own."""

import importlib
import multiprocessing
import os
import resource
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any

from turing_jax.runtime.process import keep_freed_memory, release_if_crowded


def megabytes(usage: resource.struct_rusage) -> float:
    return usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def peak_megabytes() -> float:
    return megabytes(resource.getrusage(resource.RUSAGE_SELF))


def _serve(pipe: Connection, folder: str, builder: str, arguments: tuple[Any, ...]) -> None:
    # The rivals share one GPU, so JAX must not claim most of it in advance.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    keep_freed_memory()
    tempfile.tempdir = folder
    module, name = builder.split(":")
    job = getattr(importlib.import_module(module), name)(*arguments)
    start = time.perf_counter()
    next(iter(job.calls.values()))()
    pipe.send(job.facts | {"first_call_seconds": time.perf_counter() - start})
    while (request := pipe.recv()) is not None:
        result = job.calls[request]()
        release_if_crowded()
        pipe.send(result if isinstance(result, float) else None)
    pipe.send(max(peak_megabytes(), job.device_megabytes()))


class Worker:
    """Builds a `Job` with `module:function`, and runs its first call once to warm it."""

    def __init__(self, builder: str, *arguments: Any) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.folder = tempfile.TemporaryDirectory()
        self.process = context.Process(
            target=_serve, args=(theirs, self.folder.name, builder, arguments), daemon=True
        )
        self.process.start()
        theirs.close()
        self.facts: dict[str, Any] = self.pipe.recv()

    def __call__(self, name: str = "run") -> Any:
        """Run one of the job's calls, and return its result if that is a float."""
        self.pipe.send(name)
        return self.pipe.recv()

    def finish(self) -> float:
        """Return the peak memory in MB: the host's, or the GPU's if that is larger."""
        self.pipe.send(None)
        peak = self.pipe.recv()
        self.process.join()
        self.folder.cleanup()
        return peak


@dataclass
class Job:
    calls: Mapping[str, Callable[[], object]]  # each returns once its work is done
    facts: dict[str, Any] = field(default_factory=dict)
    device_megabytes: Callable[[], float] = float
