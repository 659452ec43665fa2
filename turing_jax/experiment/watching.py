"""What is measured and written after each epoch. It only reads, and steers nothing."""

import contextlib
import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array

from turing_jax.data.samples import Ledger
from turing_jax.errors import TuringError
from turing_jax.evaluation.evaluate import Judge, evaluate
from turing_jax.experiment.job import Job
from turing_jax.heads.forward import Pass
from turing_jax.heads.network import halves_of
from turing_jax.heads.scorer import Description
from turing_jax.kinds import network_scorer
from turing_jax.methods.base import Method
from turing_jax.models.layers import normalise
from turing_jax.models.state import set_mode, with_arrays
from turing_jax.runtime.devices import is_writer, to_host
from turing_jax.runtime.process import release_memory
from turing_jax.serialization.saved_model import Contents
from turing_jax.training import progress
from turing_jax.training.feed import Feed
from turing_jax.training.loop import Watcher
from turing_jax.training.progress import Events, tested_part

# Judging an image costs about a third of training on it, or as much if the backbone is frozen.
_TRAINED_PER_JUDGED, _FEWEST_JUDGED = 25, 64


class _Predictions(nnx.Module):
    def __init__(self, method: Method, description: Description) -> None:
        self.method, self.mean, self.std = nnx.clone(method), description.mean, description.std
        set_mode(self.method, training=False)

    def __call__(self, pixels: Array) -> dict[str, Any]:
        heads = self.method(normalise(pixels, self.mean, self.std)).heads
        return {"heads": [head.training_logits.argmax(-1) for head in heads]}


class _Holdout:
    """Images of the half that does not calibrate, so that watching cannot bend a stated rate."""

    def __init__(self, job: Job, method: Method, mesh: Mesh) -> None:
        count = job.config.log.holdout_images
        if count < 0:
            affordable = (
                len(job.dataset.train) // _TRAINED_PER_JUDGED // (3 if method.frozen else 1)
            )
            count = max(_FEWEST_JUDGED, affordable)
        self.samples = halves_of(job.dataset.holdout)[0].select(slice(count))
        network = _Predictions(method, job.description)
        self.run = Pass(network, ("heads",), job.config.eval.batch_size, mesh, prepare=False)

    def accuracies(self, arrays: dict[str, Array]) -> list[float]:
        """The arrays stay on the devices: a trip to the host takes longer than the images do."""
        self.run.arrays |= {f"method/{name}": array for name, array in arrays.items()}
        batches = [batch["heads"] for _, batch in self.run.batches(self.samples.images)]
        return (np.concatenate(batches, axis=1) == self.samples.labels).mean(1).tolist()


def _test(job: Job, method: Method) -> dict[str, Any]:
    """Fit and evaluate as at the end of the run, which also says all that would be said here."""
    config, dataset = job.config, replace(job.dataset, ledger=Ledger())
    with warnings.catch_warnings(action="ignore"):
        scorer = network_scorer(method, job.description)
        encode = scorer.encoder.for_samples(config.eval.batch_size)
        scorer.fit(dataset, config, encode)
        model = Contents(job.description, scorer, dataset.seen)
        judge = Judge(model, encode, config.eval.batch_size, scorer.head.mesh())
        figures, _ = evaluate(judge, dataset.test, job.ood)
    release_memory()
    return tested_part(figures)


class RunWatcher(Watcher):
    def __init__(self, job: Job, method: Method, feed: Feed) -> None:
        self.job, self.method = job, method
        self.lines = progress.EpochLines(job.config, feed.steps_per_epoch)
        self.holdout = _Holdout(job, method, feed.mesh) if job.config.log.holdout_images else None
        self.events: Events | None = None

    def start(self, rows: np.ndarray) -> None:
        if is_writer():
            folder = self.job.folder
            lines = self.lines.completed(progress.read_lines(folder.progress), rows)
            with self._saving(len(rows)):
                progress.write_lines(folder.progress, lines)
                self.events = Events(folder.events, lines)

    def epoch_ended(self, epoch: int, rows: np.ndarray, arrays: dict[str, Array]) -> None:
        line, every = self.lines.line(epoch, rows), self.job.config.log.test_every
        if self.holdout:
            line["holdout_accuracy"] = self.holdout.accuracies(arrays)
        if every and epoch % every == 0:
            copies = {name: np.array(array) for name, array in to_host(arrays).items()}
            line |= _test(self.job, with_arrays(self.method, copies))
        if self.events:
            with self._saving(len(rows)):
                progress.append_line(self.job.folder.progress, line)
                self.events.add(line)

    @contextlib.contextmanager
    def _saving(self, step: int) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            where = f"the logs of {self.job.folder.path}"
            raise TuringError(f"could not save step {step} in {where}: {error}") from error

    def close(self) -> None:
        if self.events:
            with contextlib.suppress(OSError):  # every line was flushed, or has said why not
                self.events.close()
