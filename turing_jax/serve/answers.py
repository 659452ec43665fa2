"""From a request's files and options to its answer, in batches that requests share."""

import functools
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Annotated, Any, NamedTuple

import numpy as np
from PIL import Image
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator
from starlette.exceptions import HTTPException

from turing_jax.calibration import drift
from turing_jax.calibration.thresholds import Thresholds, thresholds
from turing_jax.data.discovery.manifest import Entry
from turing_jax.data.images.decode import FileBytes
from turing_jax.data.images.rules import MOST_PIXELS
from turing_jax.data.readers import Pictures
from turing_jax.data.samples import Images, Samples
from turing_jax.deploy.model import SMALL_BATCHES, Model
from turing_jax.deploy.prediction import Prediction, located, verdicts_of
from turing_jax.heads.forward import Batch
from turing_jax.http import AT_FULL_SIZE
from turing_jax.report.pictures import data_url, encoded, overlaid
from turing_jax.report.verdicts import Columns, columns_of, map_columns, rows_of
from turing_jax.runtime.process import release_memory, share, usable_cores

MOST_IMAGES = 256

Share = Annotated[float | None, BeforeValidator(lambda text: None if text is None else share(text))]

RECENT = 500  # images, over which the share flagged and drift are judged

Rates = tuple[float | None, ...]  # of false alarms, errors, coverage and misses

# Small pictures have decoders of their own, so that they never wait for large ones.
_SMALL_PIXELS, _AT_SMALL_SIZE = 4_000_000, threading.Semaphore(max(2, usable_cores()))
_PIXELS_IF_UNSTATED = 12_000_000  # as in a phone's HEIC file

_SECONDS_BETWEEN_RELEASES = 5


class Options(BaseModel):
    """A rate that is left out is the server's own."""

    model_config = ConfigDict(extra="forbid")

    false_alarm_rate: Share = Field(None, description="the share of ordinary images to flag")
    error_rate: Share = Field(None, description="add `decision`, with this share of errors")
    coverage: Share = Field(None, description="add `candidates`, right this often")
    miss_rate: Share = Field(None, description="for inspection: the share of defects that may pass")
    top: int = Field(0, ge=0, description="add this many of the likeliest classes")
    explain: bool = Field(False, description="add `reason`, and the `nearest` training images")
    maps: bool = Field(False, description="for inspection: add `map` as a data URL, and `boxes`")

    @model_validator(mode="before")
    @classmethod
    def _as_flags_are_written(cls, given: dict[str, Any]) -> dict[str, Any]:
        """With hyphens, and a switch without a value."""
        named = {name.replace("-", "_"): value for name, value in given.items()}
        return named | {name: True for name in ("explain", "maps") if named.get(name) == ""}


class Answer(NamedTuple):
    rows: list[dict[str, Any]]
    notes: tuple[str, ...]
    pictures: list[FileBytes]  # for each row, unless the model takes embeddings


def _check_count(images: int) -> None:
    if images > MOST_IMAGES:
        raise HTTPException(413, f"a request may hold at most {MOST_IMAGES} images or frames")


def _check_mapped(pixels: int) -> None:
    if pixels > MOST_PIXELS:
        raise HTTPException(413, f"a request's maps may have {MOST_PIXELS:,} pixels in all")


def _pixels(entry: Entry) -> int:
    return entry.header.pixels if entry.header else 0


def _in_pieces(entries: list[Entry], most: int) -> Iterator[tuple[list[Entry], int]]:
    """Each with its pixels, which are no more than the largest picture's."""
    piece, total = list[Entry](), 0
    for entry in entries:
        pixels = _pixels(entry) or _PIXELS_IF_UNSTATED
        if piece and (len(piece) == most or total + pixels > MOST_PIXELS):
            yield piece, total
            piece, total = [], 0
        piece.append(entry)
        total += pixels
    yield piece, total


class ServedModel:
    """A model in service: warm, with its answers to requests, and what it has seen lately."""

    def __init__(self, model: Model, rates: Rates) -> None:
        """Refuse rates that this model cannot keep."""
        self.model, self.rates, self.reader = model, rates, model.description.reader
        limits = functools.partial(thresholds, model.scorer.verdict, len(model.class_names))
        self._limits_at = functools.lru_cache(64)(limits)
        self.limits = self._limits_at(*rates)
        self.usual = model.scorer.verdict.usual(self.limits.false_alarm_rate)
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
        model, rates = self.model, (self.limits.false_alarm_rate, *self.rates[1:3])
        return {
            "model": model.id,
            "classes": model.answers,
            "input": {"kind": self.reader.input_name, "shape": self.reader.shape},
            "maps": model.has_maps,
            "calibration_images": model.scorer.verdict.calibration_size,
            **dict(zip(("false_alarm_rate", "error_rate", "coverage"), rates, strict=True)),
        }

    def lately(self) -> tuple[float, str | None]:
        """The share flagged at the server's own rate, and the source that has drifted, if any."""
        if not (recent := self._recent.copy()):
            return np.nan, None
        flagged, evidence = (np.mean(column, axis=0) for column in zip(*recent, strict=True))
        return flagged, self.usual.drifted(evidence, flagged, len(recent))

    def _remember(self, verdicts: Prediction) -> None:
        scored = verdicts.error == ""
        flagged = verdicts.p_value[scored] < self.limits.p_value_below
        evidence = drift.bounded(verdicts.evidence[scored])
        self._recent.extend(list(zip(flagged, evidence, strict=True)))

    def _drawn(self, verdicts: Prediction, sources: list[Any]) -> Columns:
        urls = []
        for heat, boxes, source in zip(verdicts.maps, verdicts.boxes, sources, strict=True):
            drawn = heat is not None and overlaid(self.reader.whole(source.item), heat, boxes)  # type: ignore[attr-defined]
            urls.append(data_url(encoded(drawn, "png") if drawn else b"", "png"))
        return map_columns(verdicts, urls)

    def _limits(self, options: Options) -> Thresholds:
        alarms, errors, coverage, misses = self.rates
        # Each of these two sets the other, so either replaces both of the server's.
        if (options.false_alarm_rate, options.miss_rate) != (None, None):
            alarms, misses = options.false_alarm_rate, options.miss_rate
        errors = errors if options.error_rate is None else options.error_rate
        coverage = coverage if options.coverage is None else options.coverage
        return self._limits_at(alarms, errors, coverage, misses)

    def _decoded(self, entries: list[Entry], is_gone: Callable[[], bool]) -> Iterator[Samples]:
        for piece, pixels in _in_pieces(entries, self.model.at_a_time):
            with AT_FULL_SIZE if pixels > _SMALL_PIXELS else _AT_SMALL_SIZE:
                if is_gone():
                    raise Unavailable("the client has gone")
                (samples,) = self.reader.stream(piece, self.model.at_a_time)
            yield samples

    def answer(
        self,
        files: list[FileBytes],
        options: Options,
        compute: Callable[[np.ndarray], Batch],
        is_gone: Callable[[], bool] = lambda: False,
    ) -> Answer:
        """`compute` gives the model's outputs for up to a batch of inputs."""
        model, limits = self.model, self._limits(options)
        names = model.verdict_outputs(options.explain, options.maps)
        of_pictures, sources, pixels = isinstance(self.reader, Pictures), list[Any](), 0
        for file in files:
            sources += self.reader.inputs([file]) if of_pictures else [file]  # type: ignore[attr-defined]
            _check_count(len(sources))
        if options.maps:
            _check_mapped(sum(map(_pixels, sources)))
        answer, arrays = Answer([], limits.notes, []), self.reader.stream(files, model.at_a_time)
        for samples in self._decoded(sources, is_gone) if of_pictures else arrays:
            own = sources[len(answer.rows) :][: len(samples)] if of_pictures else []
            _check_count(len(answer.rows) + len(samples))
            if options.maps:  # for those whose headers did not tell
                _check_mapped(pixels := pixels + samples.sizes.prod(1).sum())
            found = self._outputs(samples, names, compute)
            verdicts = verdicts_of(model, found, samples, limits)
            columns = columns_of(verdicts, model.class_names, options.explain, options.top)
            if options.maps:
                with AT_FULL_SIZE:
                    with_maps = located(verdicts, found, samples, limits, self.reader)
                    columns |= self._drawn(with_maps, own)
            answer.rows.extend(rows_of(columns, flat=False))
            answer.pictures.extend(source.item for source in own)
            self._remember(verdicts)
        if limits.risk_below is None or not self.lately()[1]:
            return answer
        for row in answer.rows:
            row["decision"] = drift.cautious(row["decision"], row["p_value"]).item()
        return answer._replace(notes=(*answer.notes, drift.CAUTION))

    def _outputs(
        self, samples: Samples, names: tuple[str, ...], compute: Callable[[np.ndarray], Batch]
    ) -> Batch:
        """What could not be read takes no place in a batch, and its rows are blanked later."""
        read = samples.errors == ""
        found = compute(samples.images[read]) if read.any() else self._any_row
        return {name: found[name][np.maximum(np.cumsum(read) - 1, 0)] for name in names}


class Unavailable(Exception):
    """The work was not done, through no fault of the request."""


class _Job(NamedTuple):
    served: ServedModel
    inputs: np.ndarray  # at most a batch
    gone: threading.Event  # set once its client has hung up
    result: Future[Batch]


class Batcher:
    """The one thread that runs the model, on all that has arrived while it was busy."""

    def __init__(self) -> None:
        self.stopped = ""  # why it takes no more work
        self._jobs, self._changed = deque[_Job](), threading.Condition()
        self._thread = threading.Thread(target=self._run, name="model", daemon=True)
        self._thread.start()

    def compute(self, served: ServedModel, inputs: np.ndarray, gone: threading.Event) -> Batch:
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
                full = rows > job.served.model.at_a_time
                if batch and (full or job.served is not batch[0].served):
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
