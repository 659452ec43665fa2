"""`Model.stream`, spread over a Ray cluster by Ray Data. The results return in their order.

Ray is imported late, since it reads its environment then.
"""

import contextlib
import logging
import os
import pickle
import secrets
import warnings
from collections.abc import Iterator
from importlib import metadata
from importlib.util import find_spec
from itertools import islice
from typing import Any, NamedTuple

from turing_jax.data.readers import Pictures
from turing_jax.deploy.model import Model
from turing_jax.deploy.prediction import Prediction, joined
from turing_jax.errors import TuringError, missing_extra
from turing_jax.runtime.process import tune, usable_cores

LOCAL = "local"

_MOST_IN_A_BLOCK, _BLOCKS_PER_WORKER = 256, 8
# A picture that kills every worker must not be tried for ever.
_RETRIES = 3


class Workers(NamedTuple):
    number: int
    cpus: int  # of each
    device: str  # Ray's name of the accelerator that each gets one of, or ""


def _private() -> dict[str, str]:
    """Ray reads these when it is imported. Whoever reaches its ports could run code."""
    return {
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this keeps it to loopback
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
    }


def _start(address: str) -> None:
    from unittest import mock

    import ray
    from ray._private.node import Node

    quiet = {"logging_level": logging.WARNING, "log_to_driver": False}
    if address != LOCAL:
        ray.init(address, **quiet)
        return
    # Even with no dashboard and no statistics, this server would ask which cloud it is in.
    with mock.patch.object(Node, "start_api_server"):
        ray.init(LOCAL, num_cpus=usable_cores(), include_dashboard=False, **quiet)


def usable_devices() -> list[str]:
    """Those that this environment's JAX has a plugin for. The workers' is taken to be the same."""
    plugins = {each.name for each in metadata.entry_points(group="jax_plugins")}
    gpu = any(name.startswith("xla_cuda") for name in plugins)
    return ["GPU"] * gpu + ["TPU"] * bool(find_spec("libtpu"))


def workers_for(nodes: list[dict[str, float]], devices: list[str], wanted: int | None) -> Workers:
    """One for each accelerator, or else for each CPU. More than fit would wait for ever."""
    device = next((name for name in devices if any(node.get(name) for node in nodes)), "")
    cpus = [int(node.get("CPU", 0)) for node in nodes]
    places = [int(node.get(device or "CPU", 0)) for node in nodes]

    def room(each: int) -> int:
        return sum(min(count // each, most) for count, most in zip(cpus, places, strict=True))

    if (number := wanted or max(1, room(1))) > room(1):
        raise TuringError(
            f"the Ray cluster has room for {room(1)} workers, not {number}; lower --workers"
        )
    return Workers(number, next(n for n in range(max(cpus), 0, -1) if room(n) >= number), device)


@contextlib.contextmanager
def cluster(address: str, workers: int | None) -> Iterator[Workers]:
    os.environ.update(_private() if address == LOCAL else {})
    # Ray's core would print an error about arguments that Ray Data itself gives every worker.
    os.environ.setdefault("RAY_BACKEND_LOG_LEVEL", "fatal")
    try:
        import ray.data
    except ImportError as error:
        raise TuringError(missing_extra("--ray", "ray")) from error
    try:
        _start(address)
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        yield workers_for(nodes, usable_devices(), workers)
    except (ray.exceptions.RayError, ConnectionError) as error:
        if isinstance(error, BrokenPipeError):
            raise
        raise TuringError(f"Ray failed: {str(error).strip().splitlines()[-1]}") from error
    finally:
        ray.shutdown()


def _block(content: Any) -> Any:
    """All is in the first row. The others make Ray's progress count images."""
    import pyarrow

    return pyarrow.table({"content": [pickle.dumps(content)] + [b""] * (len(content) - 1)})


def _contents(block: Any) -> list[Any]:
    return [pickle.loads(each) for each in block["content"].to_pylist() if each]


class _Worker:
    """It gets the model as bytes, since JAX must be tuned before it first computes."""

    def __init__(
        self, model: list[Any], workers: Workers, folder: str, options: dict[str, Any]
    ) -> None:
        import ray

        os.environ["NPROC"] = str(workers.cpus)
        tune(device_per_core=True, cpu_only=not workers.device)
        warnings.simplefilter("ignore")  # the command has given them once
        with contextlib.suppress(OSError):
            os.chdir(folder)
        self.model, self.options = pickle.loads(ray.get(model[0])), options

    def __call__(self, block: Any) -> Any:
        inputs = [each for some in _contents(block) for each in some]
        return _block(joined(list(self.model.stream(inputs, **self.options))))


def stream_on_ray(
    model: Model, given: list[str], total: int | None, workers: Workers, **options: Any
) -> Iterator[Prediction]:
    """`total` is about how many inputs there are, and `options` are those of `Model.stream`."""
    import ray.data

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
        fn_constructor_args=([stored], workers, os.getcwd(), options),
        num_cpus=workers.cpus,
        num_gpus=int(workers.device == "GPU"),
        resources={"TPU": 1} if workers.device == "TPU" else {},
        max_task_retries=_RETRIES,
    )
    for block in judged.iter_batches(batch_size=None, batch_format="pyarrow"):
        yield from _contents(block)
