"""An app on uvicorn, until it is told to stop."""

import asyncio
import contextlib
import signal
import socket
from collections.abc import Callable

import uvicorn
from starlette.types import ASGIApp

from turing_jax.errors import Interrupted

_SECONDS_TO_FINISH = 120


def server_for(app: ASGIApp) -> uvicorn.Server:
    config = uvicorn.Config(
        app,
        ws="none",
        log_config=None,  # its own would close every log handler of the process
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_graceful_shutdown=_SECONDS_TO_FINISH,
    )
    return uvicorn.Server(config)


def run(
    server: uvicorn.Server, listener: socket.socket, on_hangup: Callable[[], object] | None = None
) -> None:
    """On SIGTERM or Ctrl-C it finishes what it has accepted, and that is no failure."""

    async def serve() -> None:
        if on_hangup:  # through the loop, since a plain handler could interrupt a lock's holder
            loop = asyncio.get_running_loop()
            loop.add_signal_handler(signal.SIGHUP, lambda: server.should_exit or on_hangup())
        await server.serve([listener])

    with listener, contextlib.suppress(Interrupted):
        asyncio.run(serve())
