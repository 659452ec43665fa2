"""A run's network: trained and watched, taken from its model, or assembled from other runs."""

import contextlib
import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array

from turing_jax.config import numbers
from turing_jax.data.samples import ExclusionLog
from turing_jax.errors import TuringError, warn
from turing_jax.evaluation.evaluate import Evaluator, evaluate
from turing_jax.experiment.members import assemble
from turing_jax.experiment.run_folder import Job, Snapshot, save_arrays
from turing_jax.heads.forward import BatchedForward
from turing_jax.heads.network import halves_of, mesh_of
from turing_jax.heads.scorer import Description
from turing_jax.kinds import network_scorer
from turing_jax.methods.base import Method
from turing_jax.models.backbones import load_weights
from turing_jax.models.layers import fold, normalise
from turing_jax.models.state import Fitted, set_arrays, set_mode, variables, with_arrays
from turing_jax.runtime.devices import barrier, is_writer, mesh_for, to_host
from turing_jax.runtime.process import note, release_memory
from turing_jax.serialization.saved_model import ModelState, load_state
from turing_jax.training import progress
from turing_jax.training.checkpoints import Checkpoints
from turing_jax.training.feed import Augmentation, Feed
from turing_jax.training.loop import History, Watcher, take_up, train
from turing_jax.training.progress import Events, tested_part, write_lines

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
            affordable = len(job.dataset.train) // _TRAINED_PER_JUDGED
            count = max(_FEWEST_JUDGED, affordable // 3 if method.frozen else affordable)
        self.samples = halves_of(job.dataset.holdout)[0].select(slice(count))
        network, size = _Predictions(method, job.description), job.config.eval.batch_size
        self.run = BatchedForward(network, ("heads",), size, mesh, prepare=False)

    def accuracies(self, arrays: dict[str, Array]) -> list[float]:
        """The arrays stay on the devices: a trip to the host takes longer than the images do."""
        self.run.arrays |= {f"method/{name}": array for name, array in arrays.items()}
        batches = [batch["heads"] for _, batch in self.run.batches(self.samples.images)]
        return (np.concatenate(batches, axis=1) == self.samples.labels).mean(1).tolist()


def _test(job: Job, method: Method) -> dict[str, Any]:
    """Fit and evaluate as at the end of the run, which also says all that would be said here."""
    config, dataset = job.config, replace(job.dataset, exclusions=ExclusionLog())
    with warnings.catch_warnings(action="ignore"):
        scorer = network_scorer(method, job.description)
        encode = scorer.encoder.for_samples(config.eval.batch_size)
        scorer.fit(dataset, config, encode)
        model = ModelState(job.description, scorer, dataset.seen)
        evaluator = Evaluator(model, encode, config.eval.batch_size, scorer.head.mesh())
        metrics, _ = evaluate(evaluator, dataset.test, job.ood)
    release_memory()
    return tested_part(metrics)


class RunWatcher(Watcher):
    """Measures and writes after each epoch. It only reads, and steers nothing."""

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


def _train(job: Job) -> Method:
    config, description, folder, part = job.config, job.description, job.folder, job.dataset.train
    if (held := len(set(job.dataset.holdout.groups))) < 2:
        raise TuringError(
            f"{held} distinct images or groups are left to calibrate on, too few to flag anything; "
            "give more, raise data.holdout, or use --config=photos, which holds nothing out"
        )
    # Built before anything is written, so that a bad setting does not claim the folder.
    method = description.build_method(job.backbone)
    mesh = mesh_of(method, mesh_for(config.train.batch_size))
    feed = Feed(part.images, part.labels, config, mesh)
    kept = [epoch * feed.steps_per_epoch for epoch in numbers(config, "log.keep_epochs", int)]
    checkpoints = Checkpoints(folder.checkpoints, kept)
    done = max(checkpoints.steps(), default=0)
    if done < feed.total_steps and (folder.finished or folder.has_model):
        raise TuringError(
            f"{folder.path} has results, but neither its own model/ nor its last checkpoint; "
            "to train again, move metrics.json and model/ away, or give the run another folder"
        )
    networks = [node for _, node in nnx.iter_graph(method) if isinstance(node, Method)]
    backbones = [each.backbone for each in networks if hasattr(each, "backbone")]
    if not done:
        load_weights(config, backbones)
    if len(backbones) > 1 and (config.model.pretrained or job.backbone is not None):
        warn(
            "the members start from one backbone and see the same batches, so they will hardly "
            "differ; train dnn runs with other seeds, and name them in ensemble.members"
        )
    barrier()
    if done < feed.total_steps:
        folder.record(config, job.facts, training=True)
        folder.store_split(job.dataset)
    data = config.data
    augment = Augmentation(data.flip, data.crop, data.cutout, description.mean, description.std)
    with contextlib.closing(RunWatcher(job, method, feed)) as watcher:
        _save_history(job, train(method, feed, augment, config, checkpoints, watcher))
    return method


def _save_history(job: Job, history: History) -> None:
    arrays = {"rows": history.rows, "rate": history.images_per_second}
    logging = history.logging_seconds / history.timed_seconds if history.timed_seconds else 0.0
    save_arrays(job.folder.history, arrays | {"logging_share": logging})


def _from_snapshot(job: Job, snapshot: Snapshot) -> Method:
    method = job.description.build_method(job.backbone)
    history = take_up(method, job.config, snapshot.arrays)
    job.folder.record(job.config, job.facts, training=False)
    _save_history(job, history)
    write_lines(job.folder.progress, snapshot.progress)
    return method


def network(job: Job, has_network: bool) -> tuple[Method, Description]:
    """Also return the description, with the normalisation that the network was trained with."""
    description = job.description
    if job.members:
        return assemble(description, job.members), description
    if job.snapshot:
        return _from_snapshot(job, job.snapshot), description
    if not has_network:
        foreign, method = job.folder.has_model, _train(job)
        if foreign:
            warn(f"{job.folder.model} is another run's, and is replaced")
        return method, description
    if is_writer():
        note("Fitting again on the network in model/; nothing is trained")
    before = load_state(job.folder.model, job.backbone)
    method, kept = description.build_method(job.backbone), variables(before.scorer.head.method)  # type: ignore[attr-defined]
    fold(method)
    set_arrays(method, {n: v.get_value() for n, v in kept.items() if not isinstance(v, Fitted)})
    return method, replace(description, mean=before.description.mean, std=before.description.std)
