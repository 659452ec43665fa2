"""`Model.stream`, spread over a Ray cluster by Ray Data. The results return in their order."""

import contextlib
import logging
import os
import pickle
import warnings
from collections.abc import Iterator
from itertools import islice
from typing import Any

import pyarrow
import ray.data

from turing_jax.data.readers import Pictures
from turing_jax.deploy.model import Model
from turing_jax.deploy.prediction import Prediction, joined
from turing_jax.errors import TuringError
from turing_jax.runtime.process import tune
from turing_jax.runtime.ray_cluster import Workers

_MOST_IN_A_BLOCK, _BLOCKS_PER_WORKER = 256, 8
# A picture that kills every worker must not be tried for ever.
_RETRIES = 3


def _block(content: Any) -> pyarrow.Table:
    """All is in the first row. The others make Ray's progress count images."""
    return pyarrow.table({"content": [pickle.dumps(content)] + [b""] * (len(content) - 1)})


def _contents(block: pyarrow.Table) -> list[Any]:
    return [pickle.loads(each) for each in block["content"].to_pylist() if each]


class _Worker:
    """It gets the model as bytes, since JAX must be tuned before it first computes."""

    def __init__(self, model: list[Any], cpus: int, folder: str, options: dict[str, Any]) -> None:
        os.environ["NPROC"] = str(cpus)
        tune(device_per_core=True)
        warnings.simplefilter("ignore")  # the command has given them once
        with contextlib.suppress(OSError):
            os.chdir(folder)
        self.model, self.options = pickle.loads(ray.get(model[0])), options

    def __call__(self, block: pyarrow.Table) -> pyarrow.Table:
        inputs = [each for some in _contents(block) for each in some]
        return _block(joined(list(self.model.stream(inputs, **self.options))))


def stream(
    model: Model, given: list[str], total: int | None, workers: Workers, **options: Any
) -> Iterator[Prediction]:
    """`total` is about how many inputs there are, and `options` are those of `Model.stream`."""
    if not isinstance(reader := model.description.reader, Pictures):
        raise TuringError("--ray spreads pictures, and this model takes embeddings")
    model.stream([], **options)  # refuses a bad rate before any worker starts
    even = (total or 10**9) // (_BLOCKS_PER_WORKER * workers.number)
    size, inputs = min(_MOST_IN_A_BLOCK, max(1, even)), reader.inputs(given)
    blocks = list(map(_block, iter(lambda: list(islice(inputs, size)), [])))
    if not blocks:
        yield from model.stream([], **options)
        return
    ray.data.DataContext.get_current().execution_options.preserve_order = True
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    logging.getLogger("ray.data._internal.progress").setLevel(logging.INFO)
    warnings.filterwarnings("ignore", "`ray_remote_args` is deprecated")
    # Held here, so that a worker that is restarted still finds it. In a list, it stays a reference.
    stored = ray.put(pickle.dumps(model))
    judged = ray.data.from_arrow(blocks).map_batches(
        _Worker,
        batch_format="pyarrow",
        compute=ray.data.ActorPoolStrategy(size=min(workers.number, len(blocks))),
        fn_constructor_args=([stored], workers.cpus, os.getcwd(), options),
        num_cpus=workers.cpus,
        num_gpus=workers.gpus,
        max_task_retries=_RETRIES,
    )
    for block in judged.iter_batches(batch_size=None, batch_format="pyarrow"):
        yield from _contents(block)
