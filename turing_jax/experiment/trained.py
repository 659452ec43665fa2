"""A run's network: trained, taken from its model, or assembled from other runs."""

import contextlib
import warnings
from dataclasses import replace

from flax import nnx

from turing_jax.config import numbers
from turing_jax.errors import TuringError
from turing_jax.experiment.job import Job, Snapshot
from turing_jax.experiment.members import assemble
from turing_jax.experiment.run_folder import save_arrays
from turing_jax.experiment.watching import RunWatcher
from turing_jax.heads.network import mesh_of
from turing_jax.heads.scorer import Description
from turing_jax.methods.base import Method
from turing_jax.models.backbones import load_weights
from turing_jax.models.layers import fold
from turing_jax.models.state import Fitted, set_arrays, variables
from turing_jax.runtime.devices import barrier, is_writer, mesh_for
from turing_jax.runtime.process import note
from turing_jax.serialization.saved_model import load_contents
from turing_jax.training.checkpoints import Checkpoints
from turing_jax.training.feed import Augmentation, Feed
from turing_jax.training.loop import History, take_up, train
from turing_jax.training.progress import write_lines


def _train(job: Job) -> Method:
    config, description, folder, part = job.config, job.description, job.folder, job.dataset.train
    if (held := len(set(job.dataset.holdout.groups))) < 2:
        raise TuringError(
            f"{held} distinct images or groups are left to calibrate on, too few to flag anything; "
            "give more, raise data.holdout, or use --config=photos, which holds nothing out"
        )
    # Built before anything is written, so that a bad setting does not claim the folder.
    method = description.build_method(job.backbone)
    feed = Feed(
        part.images, part.labels, config, mesh_of(method, mesh_for(config.train.batch_size))
    )
    kept = [epoch * feed.steps_per_epoch for epoch in numbers(config, "log.keep_epochs", int)]
    checkpoints = Checkpoints(folder.checkpoints, kept)
    done = max(checkpoints.steps(), default=0)
    if done < feed.total_steps and (folder.finished or folder.has_model):
        raise TuringError(
            f"{folder.path} has results, but neither its own model/ nor its last checkpoint; "
            "to train again, move metrics.json and model/ away, or use another --workdir"
        )
    networks = [node for _, node in nnx.iter_graph(method) if isinstance(node, Method)]
    backbones = [each.backbone for each in networks if hasattr(each, "backbone")]
    if not done:
        load_weights(config, backbones)
    if len(backbones) > 1 and (config.model.pretrained or job.backbone is not None):
        warnings.warn(
            "the members start from one backbone and see the same batches, so they will hardly "
            "differ; train dnn runs with other seeds, and name them in ensemble.members",
            stacklevel=2,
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
            warnings.warn(f"{job.folder.model} is another run's, and is replaced", stacklevel=2)
        return method, description
    if is_writer():
        note("Fitting again on the network in model/; nothing is trained")
    before = load_contents(job.folder.model, job.backbone)
    method, kept = description.build_method(job.backbone), variables(before.scorer.head.method)  # type: ignore[attr-defined]
    fold(method)
    set_arrays(method, {n: v.get_value() for n, v in kept.items() if not isinstance(v, Fitted)})
    return method, replace(description, mean=before.description.mean, std=before.description.std)
