"""An app on uvicorn, until it is told to stop."""

import contextlib
import socket

import uvicorn
from starlette.types import ASGIApp

from turing_jax.errors import Interrupted

_SECONDS_TO_FINISH = 120


def server_for(app: ASGIApp) -> uvicorn.Server:
    config = uvicorn.Config(
        app,
        ws="none",
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_graceful_shutdown=_SECONDS_TO_FINISH,
    )
    return uvicorn.Server(config)


def run(server: uvicorn.Server, listener: socket.socket) -> None:
    """On SIGTERM or Ctrl-C it finishes what it has accepted, and that is no failure."""
    with listener, contextlib.suppress(Interrupted):
        server.run([listener])
