"""The one thread that runs the model, on all that has arrived while it was busy."""

import threading
import time
import traceback
from collections import deque
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np

from turing_jax.heads.forward import Batch
from turing_jax.runtime.process import release_memory
from turing_jax.service.served import Served

_SECONDS_BETWEEN_RELEASES = 5


class Unavailable(Exception):
    """The work was not done, through no fault of the request."""


class _Job(NamedTuple):
    served: Served
    inputs: np.ndarray  # at most a batch
    gone: threading.Event  # set once its client has hung up
    result: Future[Batch]


class Batcher:
    def __init__(self) -> None:
        self.stopped = ""  # why it takes no more work
        self._jobs, self._changed = deque[_Job](), threading.Condition()
        self._thread = threading.Thread(target=self._run, name="model", daemon=True)
        self._thread.start()

    def compute(self, served: Served, inputs: np.ndarray, gone: threading.Event) -> Batch:
        """Wait for these rows' outputs."""
        job = _Job(served, inputs, gone, Future())
        with self._changed:
            if self.stopped:
                raise Unavailable(self.stopped)
            self._jobs.append(job)
            self._changed.notify()
        return job.result.result()

    def stop(self, why: str = "the server is stopping") -> None:
        with self._changed:
            self.stopped = self.stopped or why
            while self._jobs:
                self._jobs.popleft().result.set_exception(Unavailable(self.stopped))
            self._changed.notify()
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _next_batch(self) -> list[_Job]:
        """The oldest jobs that fit together. It never waits for more."""
        batch, rows = list[_Job](), 0
        with self._changed:
            self._changed.wait_for(lambda: self._jobs or self.stopped, _SECONDS_BETWEEN_RELEASES)
            while self._jobs:
                job = self._jobs[0]
                if job.gone.is_set():
                    self._jobs.popleft().result.set_exception(Unavailable("the client has gone"))
                    continue
                rows += len(job.inputs)
                if batch and (
                    job.served is not batch[0].served or rows > job.served.model.at_a_time
                ):
                    break
                batch.append(self._jobs.popleft())
        return batch

    def _work(self, batch: list[_Job]) -> None:
        try:
            found = batch[0].served.computed(np.concatenate([job.inputs for job in batch]))
        except BaseException as error:  # Its device may be in any state now, so nothing is retried.
            traceback.print_exc()
            self.stop(f"the model has failed ({type(error).__name__}); restart the server")
            for job in batch:
                job.result.set_exception(Unavailable(self.stopped))
            return
        for job, end in zip(batch, np.cumsum([len(job.inputs) for job in batch]), strict=True):
            own = slice(end - len(job.inputs), end)
            job.result.set_result({name: values[own] for name, values in found.items()})

    def _run(self) -> None:
        released = time.monotonic()
        while not self.stopped:
            if batch := self._next_batch():
                self._work(batch)
            batch.clear()  # or a model that was switched away would stay
            # What one large picture took is not kept for good.
            if time.monotonic() - released >= _SECONDS_BETWEEN_RELEASES:
                release_memory()
                released = time.monotonic()
