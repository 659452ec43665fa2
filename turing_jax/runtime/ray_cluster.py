"""Joining a Ray cluster, or starting one that nothing outside this machine hears of."""

import contextlib
import logging
import os
import secrets
from collections.abc import Iterator
from typing import NamedTuple

from turing_jax.errors import TuringError, missing_extra
from turing_jax.runtime.process import usable_cores

LOCAL = "local"


class Workers(NamedTuple):
    number: int
    cpus: int  # of each
    gpus: int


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


def _workers(wanted: int | None) -> Workers:
    """One for each GPU, or else for each CPU. More than fit would wait for ever."""
    import ray

    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    gpus = int(any(node.get("GPU") for node in nodes))
    cpus = [int(n.get("CPU", 0)) for n in nodes if n.get("GPU", 0) >= gpus and n.get("CPU", 0) >= 1]
    room = min(sum(cpus), int(sum(node.get("GPU", 0) for node in nodes))) if gpus else sum(cpus)
    number = wanted or max(1, room)
    if number > room:
        raise TuringError(
            f"the Ray cluster has room for {room} workers, not {number}; lower --workers"
        )
    fitting = (each for each in range(max(cpus), 0, -1) if sum(n // each for n in cpus) >= number)
    return Workers(number, 1 if gpus and len(cpus) > 1 else next(fitting), gpus)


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
        yield _workers(workers)
    except (ray.exceptions.RayError, ConnectionError) as error:
        if isinstance(error, BrokenPipeError):
            raise
        raise TuringError(f"Ray failed: {str(error).strip().splitlines()[-1]}") from error
    finally:
        ray.shutdown()
