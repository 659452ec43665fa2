"""Services that a test starts, on a free port of the loopback address."""

import contextlib
import io
import re
import socket
import threading
import time

import httpx
from PIL import Image

import turing_jax
from tests.helpers import TURING, start
from turing_jax import http
from turing_jax.data.discovery.decision_log import DecisionLog
from turing_jax.review.app import create_app as review_app
from turing_jax.review.decisions import Review
from turing_jax.review.queue import ReviewQueue
from turing_jax.runtime.listening import Access
from turing_jax.serve import app
from turing_jax.serve.service import Service, Settings


def encoded(picture, kind="PNG", **options):
    picture = picture if isinstance(picture, Image.Image) else Image.fromarray(picture.squeeze())
    picture.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def client_of(port):
    return httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=120)


@contextlib.contextmanager
def hosted(app, port=0):
    listener, running = socket.create_server(("127.0.0.1", port)), http.server_for(app)
    client = client_of(listener.getsockname()[1])
    (thread := threading.Thread(target=http.run, args=(running, listener))).start()
    try:
        with client:
            yield client
    finally:
        running.should_exit = True
        thread.join()


@contextlib.contextmanager
def serving(model, ready=True, **settings):
    """`model` is one, or a function that gives one. The client's `service` is the server's."""
    service = Service(Settings(model if callable(model) else lambda: model, **settings))
    with hosted(app.create_app(service)) as client:
        client.service, loading = service, service.start()
        if ready:
            loading.result()
        yield client


@contextlib.contextmanager
def reviewing(model, paths, table, access=None, doubts=None, error_rate=None, port=0):
    model = model if isinstance(model, turing_jax.Model) else turing_jax.load(model)
    with contextlib.closing(DecisionLog(table)) as log:
        queue = ReviewQueue(model, list(map(str, paths)), model.limits(), doubts or {})
        app = review_app(Review(queue, log, error_rate), access or Access())
        with hosted(app, port) as client:
            yield client


def asked(client, what="queue", author="a", **body):
    return client.post(f"/api/{what}", json={"author": author, **body})


@contextlib.contextmanager
def commanded(*arguments, port=0, **options):
    """`turing serve` or `review` as a process, which is the client's `process`."""
    with start(TURING, *arguments, f"--port={port}", **options) as process:
        try:
            said = ""
            while not (address := re.search(r"http://127.0.0.1:(\d+)", said)):
                said += (line := process.stderr.readline())
                assert line, said
            with client_of(address[1]) as client:
                client.process = process
                yield client
        finally:
            process.kill()


def raw(client, head, body=b""):
    """A connection that has sent a request, or only the start of one."""
    connection = socket.create_connection(("127.0.0.1", client.base_url.port), 120)
    connection.sendall(f"{head}\r\nHost: localhost\r\n\r\n".encode() + body)
    return connection
