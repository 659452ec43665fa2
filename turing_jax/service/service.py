"""What a running server holds: the model in service, its switching, and the requests under way."""

import functools
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

from turing_jax.data.images.decode import FileBytes
from turing_jax.data.readers import Pictures
from turing_jax.deploy.model import Model
from turing_jax.errors import TuringError
from turing_jax.runtime.listening import Access
from turing_jax.runtime.process import note, release_memory
from turing_jax.service.batcher import Batcher, Unavailable
from turing_jax.service.inbox import Inbox
from turing_jax.service.monitor import Monitor
from turing_jax.service.served import Rates, Served
from turing_jax.service.uploads import Options


class Settings(NamedTuple):
    load: Callable[[], Model]  # called at the start, and at each switch
    access: Access = Access()
    rates: Rates = (None, None, None)
    most_bytes: int = 50_000_000
    queue: int = 64
    inbox: Inbox | None = None


class Service:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.served: Served | None = None
        self.monitor = Monitor(lambda: self.served, settings.inbox)
        self.batcher, self.under_way = Batcher(), 0
        self.monitor.queue.set_function(lambda: self.under_way)
        self.threads = ThreadPoolExecutor(settings.queue, "request")
        self._loader = ThreadPoolExecutor(1, "loader")

    def _load(self) -> None:
        """Requests that are under way end on the model that they began with."""
        model = self.settings.load()
        if self.served and self.served.model.id == model.id:
            return note(f"The model is still {model.id}")
        if self.settings.inbox and not isinstance(model.description.reader, Pictures):
            raise TuringError("--keep keeps pictures, and this model takes embeddings")
        served = Served(model, self.settings.rates)
        for text in served.limits.notes:
            note(f"warning: {text}")
        served.warm()
        self.served = served
        note(f"Ready with the model {model.id}")

    def _switch(self) -> None:
        try:
            self._load()
            outcome = "done"
        except Exception as error:  # Whatever is wrong with the new model, the old one serves on.
            outcome = "failed"
            note(f"warning: the model was not switched: {' '.join(str(error).splitlines())}")
        release_memory()
        self.monitor.switches.labels(outcome).inc()

    def start(self) -> Future[None]:
        return self._loader.submit(self._load)

    def switch(self) -> Future[None]:
        return self._loader.submit(self._switch)

    def close(self) -> None:
        self._loader.shutdown(cancel_futures=True)
        self.batcher.stop()
        self.threads.shutdown()

    def ready(self) -> Served:
        if self.batcher.stopped or not self.served:
            raise Unavailable(self.batcher.stopped or "the model is not ready yet")
        return self.served

    def answer(
        self, files: list[FileBytes], options: Options, gone: threading.Event
    ) -> dict[str, Any]:
        served = self.ready()
        compute = functools.partial(self.batcher.compute, served, gone=gone)
        rows, notes, doubtful = served.answer(files, options, compute)
        self.monitor.add(rows)
        for file in doubtful if self.settings.inbox else ():
            self.settings.inbox.keep(file)  # type: ignore[union-attr]
        return {"model": served.model.id, "results": rows} | ({"notes": notes} if notes else {})
