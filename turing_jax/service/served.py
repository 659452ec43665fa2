"""One model in service: warm, with its answers to requests, and what it has seen lately."""

import functools
import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from starlette.exceptions import HTTPException

from turing_jax.calibration import drift
from turing_jax.calibration.verdict import Thresholds, thresholds
from turing_jax.data.images.decode import FileBytes
from turing_jax.data.images.rules import MOST_PIXELS
from turing_jax.data.readers import Pictures
from turing_jax.data.samples import Images, Samples
from turing_jax.deploy.model import SMALL_BATCHES, Model
from turing_jax.deploy.prediction import Prediction, located, verdicts_of
from turing_jax.heads.forward import Batch
from turing_jax.report.pictures import data_url, encoded, overlaid
from turing_jax.report.verdicts import Columns, columns_of, map_columns, rows_of
from turing_jax.runtime.process import usable_cores
from turing_jax.service.uploads import MOST_IMAGES, Options

RECENT = 500  # images, over which the share flagged and drift are judged

Rates = tuple[float | None, float | None, float | None]  # false alarms, errors, coverage

# A decoded picture can take a gigabyte, so few are at work at once.
_AT_FULL_SIZE = threading.Semaphore(max(2, usable_cores()))


class Answer(NamedTuple):
    rows: list[dict[str, Any]]
    notes: tuple[str, ...]
    doubtful: list[FileBytes]  # flagged, or for review


def _check_count(images: int) -> None:
    if images > MOST_IMAGES:
        raise HTTPException(413, f"a request may hold at most {MOST_IMAGES} images or frames")


def _one_at_a_time(chunks: Iterator[Samples]) -> Iterator[Samples]:
    while True:
        with _AT_FULL_SIZE:
            if (samples := next(chunks, None)) is None:
                return
        yield samples


class Served:
    def __init__(self, model: Model, rates: Rates) -> None:
        """Refuse rates that this model cannot keep."""
        self.model, self.rates, self.reader = model, rates, model.description.reader
        limits = functools.partial(thresholds, model.scorer.verdict, len(model.class_names))
        self._limits_at = functools.lru_cache(64)(limits)
        self.limits = self._limits_at(*rates)
        self._recent = deque[tuple[bool, np.ndarray]](maxlen=RECENT)
        self._any_row: Batch = {}  # from `warm`; it stands in for what cannot be read

    def warm(self) -> None:
        """Compile each size of batch, and load what a first request would."""
        most = self.model.at_a_time
        for size in sorted({min(size, most) for size in (*SMALL_BATCHES, most)}, reverse=True):
            self._any_row = self.computed(np.zeros((size, *self.reader.shape), self.reader.dtype))
        Image.init()
        blank = FileBytes(encoded(Image.new("RGB", (8, 8)), "jpeg"))
        self.answer([blank], Options.model_validate({}), self.computed)
        self._recent.clear()

    def computed(self, inputs: np.ndarray) -> Batch:
        """All that any request may ask for, so that all can share a batch."""
        return self.model.computed(self.model.verdict_outputs(explain=True), Images(inputs))

    def facts(self) -> dict[str, Any]:
        model, rates = self.model, (self.limits.false_alarm_rate, *self.rates[1:])
        return {
            "model": model.id,
            "classes": model.answers,
            "input": {"kind": self.reader.input_name, "shape": self.reader.shape},
            "maps": model.has_maps,
            "calibration_images": model.scorer.verdict.calibration_size,
            **dict(zip(("false_alarm_rate", "error_rate", "coverage"), rates, strict=True)),
        }

    def lately(self) -> tuple[float, int | None]:
        """The share flagged at the server's own rate, and the source that has drifted, if any."""
        if not (recent := self._recent.copy()):
            return np.nan, None
        flagged, evidence = (np.mean(column, axis=0) for column in zip(*recent, strict=True))
        held, rate = self.model.scorer.verdict.calibration_size, self.limits.false_alarm_rate
        return flagged, drift.drifted_source(evidence, flagged, len(recent), held, rate)

    def _remember(self, verdicts: Prediction) -> None:
        scored = verdicts.error == ""
        flagged = verdicts.p_value[scored] < self.limits.p_value_below
        self._recent.extend(
            list(zip(flagged, drift.bounded(verdicts.evidence[scored]), strict=True))
        )

    def _drawn(self, verdicts: Prediction, sources: list[Any]) -> Columns:
        urls = []
        for heat, boxes, source in zip(verdicts.maps, verdicts.boxes, sources, strict=True):
            drawn = heat is not None and overlaid(self.reader.whole(source.item), heat, boxes)  # type: ignore[attr-defined]
            urls.append(data_url(encoded(drawn, "png") if drawn else b"", "png"))
        return map_columns(verdicts, urls)

    def _limits(self, options: Options) -> Thresholds:
        asked = options.false_alarm_rate, options.error_rate, options.coverage
        pairs = zip(asked, self.rates, strict=True)
        return self._limits_at(*(own if rate is None else rate for rate, own in pairs))

    def answer(
        self, files: list[FileBytes], options: Options, compute: Callable[[np.ndarray], Batch]
    ) -> Answer:
        """`compute` gives the model's outputs for up to a batch of inputs."""
        model, limits = self.model, self._limits(options)
        names = model.verdict_outputs(options.explain, options.maps)
        of_pictures, sources, pixels = isinstance(self.reader, Pictures), list[Any](), 0
        for file in files:
            sources += self.reader.inputs([file]) if of_pictures else [file]  # type: ignore[attr-defined]
            _check_count(len(sources))
        answer = Answer([], limits.notes, [])
        for samples in _one_at_a_time(self.reader.stream(sources, model.at_a_time)):
            own = sources[len(answer.rows) :][: len(samples)] if of_pictures else []
            _check_count(len(answer.rows) + len(samples))
            if options.maps and (pixels := pixels + samples.sizes.prod(1).sum()) > MOST_PIXELS:
                raise HTTPException(413, f"a request's maps may have {MOST_PIXELS:,} pixels in all")
            found = self._outputs(samples, names, compute)
            verdicts = verdicts_of(model, found, samples, limits)
            columns = columns_of(verdicts, model.class_names, options.explain, options.top)
            if options.maps:
                with _AT_FULL_SIZE:
                    columns |= self._drawn(
                        located(verdicts, found, samples, limits, self.reader), own
                    )
            rows = list(rows_of(columns, flat=False))
            answer.rows.extend(rows)
            answer.doubtful.extend(
                source.item
                for source, row in zip(own, rows, strict=False)
                if not row["error"] and (row["flagged"] or row.get("decision") == "review")
            )
            self._remember(verdicts)
        return answer

    def _outputs(
        self, samples: Samples, names: tuple[str, ...], compute: Callable[[np.ndarray], Batch]
    ) -> Batch:
        """What could not be read takes no place in a batch, and its rows are blanked later."""
        read = samples.errors == ""
        found = compute(samples.images[read]) if read.any() else self._any_row
        return {name: found[name][np.maximum(np.cumsum(read) - 1, 0)] for name in names}
