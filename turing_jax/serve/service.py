"""What a running server holds: the model in service, the requests under way, and its figures."""

import functools
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from turing_jax.calibration.drift import CAUTION
from turing_jax.data.images.decode import FileBytes
from turing_jax.data.readers import Pictures
from turing_jax.deploy.model import Model
from turing_jax.errors import TuringError
from turing_jax.http import HUNG_UP
from turing_jax.runtime.listening import Access
from turing_jax.runtime.process import note, printable, release_memory
from turing_jax.serve.answers import RECENT, Batcher, Options, Rates, ServedModel, Unavailable
from turing_jax.serve.inbox import Inbox

_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
_STATUSES = (200, 400, 401, 403, 408, 413, 422, HUNG_UP, 503)


class Monitor:
    """The figures for Prometheus. docs/serving.md lists them."""

    def __init__(self, current: Callable[[], ServedModel | None], inbox: Inbox | None) -> None:
        self.current, self.inbox = current, inbox
        prometheus.disable_created_metrics()
        self.registry = registry = prometheus.CollectorRegistry()

        def counter(name: str, meaning: str, *labels: str) -> prometheus.Counter:
            return prometheus.Counter(f"turing_{name}", meaning, labels, registry=registry)

        self.requests = counter("requests", "Requests to /predict", "status")
        self.predictions = counter("predictions", "Images that were scored", "class")
        self.flagged = counter("flagged", "Scored images that were flagged")
        self.unreadable = counter("unreadable", "Images that could not be scored")
        self.switches = counter("switches", "Attempts to load the model again", "outcome")
        # A series that begins at 1 shows no increase, so each begins at 0.
        for status in _STATUSES:
            self.requests.labels(status)
        for outcome in ("done", "failed"):
            self.switches.labels(outcome)
        self.seconds = prometheus.Histogram(
            "turing_request_seconds", "Time to a result", buckets=_BUCKETS, registry=registry
        )
        self.queue = prometheus.Gauge("turing_queue", "Requests under way", registry=registry)
        prometheus.ProcessCollector(registry=registry)
        registry.register(self)  # type: ignore[arg-type]

    def add(self, rows: list[dict[str, Any]]) -> None:
        for row in rows:
            if row["error"]:
                self.unreadable.inc()
            else:
                self.predictions.labels(printable(str(row["prediction"]))).inc()
                self.flagged.inc(row["flagged"])

    def collect(self) -> Iterator[Metric]:
        """Those that are read off at each scrape."""
        if inbox := self.inbox:
            yield GaugeMetricFamily("turing_kept_bytes", "In the folder of --keep", inbox.size)
            yield CounterMetricFamily("turing_not_kept", "For lack of room", inbox.missed)
        if not (served := self.current()):
            return
        model = GaugeMetricFamily("turing_model_info", "The model in service", labels=["model"])
        model.add_metric([served.model.id], 1)
        (share, drifted), rate = served.lately(), served.usual.flagged
        drift = GaugeMetricFamily("turing_drift", "1 for the source that drifts", labels=["source"])
        for name in served.usual.sources:
            drift.add_metric([name], name == drifted)
        yield from (model, drift)
        yield GaugeMetricFamily("turing_flagged_share", f"Of the last {RECENT} images", share)
        yield GaugeMetricFamily("turing_expected_flagged_share", "Without drift", rate)

    def around(self, app: ASGIApp) -> ASGIApp:
        """Count the requests to /predict, also those that the guard refuses."""

        async def counted(scope: Scope, receive: Receive, send: Send) -> None:
            start = time.perf_counter()

            async def watched(message: Message) -> None:
                if message["type"] == "http.response.start":
                    self.requests.labels(message["status"]).inc()
                    if message["status"] == 200:
                        self.seconds.observe(time.perf_counter() - start)
                await send(message)

            await app(scope, receive, watched if scope.get("path") == "/predict" else send)

        return counted


class Settings(NamedTuple):
    load: Callable[[], Model]  # called at the start, and at each switch
    access: Access = Access()
    rates: Rates = (None, None, None, None)
    most_bytes: int = 50_000_000
    queue: int = 64
    inbox: Inbox | None = None


class Service:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.served: ServedModel | None = None
        self._was_careful = False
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
        served = ServedModel(model, self.settings.rates)
        if self.served and served.limits.unproven:
            raise TuringError(served.limits.unproven)
        for name in model.answers:
            self.monitor.predictions.labels(printable(str(name)))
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

    def ready(self) -> ServedModel:
        if self.batcher.stopped or not self.served:
            raise Unavailable(self.batcher.stopped or "the model is not ready yet")
        return self.served

    def answer(
        self, files: list[FileBytes], options: Options, gone: threading.Event
    ) -> dict[str, Any]:
        served = self.ready()
        compute = functools.partial(self.batcher.compute, served, gone=gone)
        rows, notes, pictures = served.answer(files, options, compute, gone.is_set)
        self.monitor.add(rows)
        if (careful := CAUTION in notes) and not self._was_careful:
            note(f"warning: {CAUTION}")
        self._was_careful = careful
        for row, file in zip(rows, pictures, strict=False):
            if self.settings.inbox and not row["error"]:
                self.settings.inbox.offer(file, row["flagged"] or row.get("decision") == "review")
        return {"model": served.model.id, "results": rows} | ({"notes": notes} if notes else {})
