"""The server's figures, for Prometheus. docs/serving.md lists them."""

import time
from collections.abc import Callable, Iterator
from typing import Any

import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from turing_jax.runtime.process import printable
from turing_jax.service.inbox import Inbox
from turing_jax.service.served import RECENT, Served

_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)


class Monitor:
    def __init__(self, current: Callable[[], Served | None], inbox: Inbox | None) -> None:
        self.current, self.inbox = current, inbox
        self.registry = registry = prometheus.CollectorRegistry()

        def counter(name: str, meaning: str, *labels: str) -> prometheus.Counter:
            return prometheus.Counter(f"turing_{name}", meaning, labels, registry=registry)

        self.requests = counter("requests", "Requests to /predict", "status")
        self.predictions = counter("predictions", "Images that were scored", "class")
        self.flagged = counter("flagged", "Scored images that were flagged")
        self.unreadable = counter("unreadable", "Images that could not be scored")
        self.switches = counter("switches", "Attempts to load the model again", "outcome")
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
        (share, drifted), rate = served.lately(), served.limits.false_alarm_rate
        drift = GaugeMetricFamily("turing_drift", "1 for the source that drifts", labels=["source"])
        for place, name in enumerate(served.model.scorer.verdict.reasons):
            drift.add_metric([name], place == drifted)
        yield from (model, drift)
        yield GaugeMetricFamily("turing_flagged_share", f"Of the last {RECENT} images", share)
        yield GaugeMetricFamily("turing_expected_flagged_share", "The false-alarm rate", rate)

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
