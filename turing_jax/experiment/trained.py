"""The stages of a method that is trained: its network, and what is fitted on it."""

import warnings
from dataclasses import replace

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh

from turing_jax.data.augment import Augmentation
from turing_jax.deploy.assessment import shown
from turing_jax.deploy.samples import judge_of
from turing_jax.deploy.saved_model import SavedModel, load_model
from turing_jax.errors import TuringError
from turing_jax.experiment.job import Job, Outcome
from turing_jax.experiment.members import assemble
from turing_jax.experiment.results import save_arrays
from turing_jax.methods.base import Method
from turing_jax.models.backbones import load_weights
from turing_jax.models.state import Fitted, get_arrays, set_arrays, variables
from turing_jax.runtime import heap
from turing_jax.runtime.devices import barrier, is_writer, local_mesh, make_mesh, mesh_for, on_cpu
from turing_jax.runtime.process import note
from turing_jax.scoring import fitting
from turing_jax.scoring.scorer import Scorer
from turing_jax.training.checkpoints import Checkpoints
from turing_jax.training.feed import Feed
from turing_jax.training.loop import train

_MOST_HEAD_BYTES_TO_COPY = 2**26


def _mesh(method: Method, whole: Mesh) -> Mesh:
    """With thousands of classes, a copy of the heads for each core costs more than it saves."""
    if not on_cpu() or jax.process_count() > 1:
        return whole
    arrays = jax.tree.leaves([get_arrays(head) for head in method.heads()])
    size = sum(np.asarray(array).nbytes for array in arrays)
    return local_mesh(1) if size > _MOST_HEAD_BYTES_TO_COPY else whole


def _train(job: Job) -> Method:
    config, description, folder, part = job.config, job.description, job.folder, job.dataset.train
    # Built before anything is written, so that a bad setting does not claim the folder.
    method, checkpoints = description.build_method(job.backbone), Checkpoints(folder.checkpoints)
    feed = Feed(part.images, part.labels, config, _mesh(method, mesh_for(config.train.batch_size)))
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
    data = config.data
    augment = Augmentation(data.flip, data.crop, data.cutout, description.mean, description.std)
    history = train(method, feed, augment, config, checkpoints)
    save_arrays(folder.history, {"rows": history.rows, "rate": history.images_per_second})
    return method


def _fit(job: Job, has_network: bool) -> SavedModel:
    description = job.description
    if job.members:
        scorer = Scorer(assemble(description, job.members), description)
    elif has_network:
        if is_writer():
            note("Fitting again on the network in model/; nothing is trained")
        before = load_model(job.folder.model, job.backbone)
        assert isinstance(before.scorer, Scorer)
        description = replace(description, mean=before.description.mean, std=before.description.std)
        scorer = Scorer(description.build_method(job.backbone), description)
        kept = variables(before.scorer.method).items()
        set_arrays(scorer.method, {n: v.get_value() for n, v in kept if not isinstance(v, Fitted)})
    else:
        foreign = job.folder.has_model
        scorer = Scorer(_train(job), description)
        if foreign:
            warnings.warn(f"{job.folder.model} is another run's, and is replaced", stacklevel=2)
    fitting.fit(scorer, job.dataset, job.config, _mesh(scorer.method, make_mesh(jax.devices())))
    return job.model(scorer, [job.dataset.train], description)


def bring_up_to_date(job: Job, has_network: bool, current: bool) -> Outcome:
    model = load_model(job.folder.model, job.backbone) if current else _fit(job, has_network)
    assert isinstance(model.scorer, Scorer)
    heap.release()
    judge = judge_of(
        model, _mesh(model.scorer.method, make_mesh(jax.devices())), job.config.eval.batch_size
    )
    test = job.dataset.test
    inside, tested = judge(test.images, "test", test.labels), shown(test.images, test.paths)
    return Outcome(model, [job.dataset.train], judge, inside, test.labels, tested)
