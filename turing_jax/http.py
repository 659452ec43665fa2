"""What both services share: who may ask, how much they may send, and running on uvicorn."""

import asyncio
import contextlib
import json
import secrets
import signal
import socket
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote, unquote, urlsplit

import uvicorn
from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import HTMLResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from turing_jax.errors import Interrupted
from turing_jax.runtime.listening import Access, is_loopback
from turing_jax.runtime.process import usable_cores

HUNG_UP = 499  # as nginx counts a client that has gone
BODY_SECONDS, _LINGER_SECONDS, _SECONDS_TO_FINISH = 60, 5, 120
IDLE_SECONDS = 75  # load balancers keep a connection for 60, and must be the ones to close it

_ASK_FOR_THE_TOKEN = """<!doctype html><meta name="viewport" content="width=device-width">
<title>Token</title><form><label>The token that this review was started with:
<input name="token" type="password" autofocus required></label> <button>Open</button></form>"""

# A decoded picture can take a gigabyte, so few are at work at once.
AT_FULL_SIZE = threading.Semaphore(max(2, usable_cores()))


def as_json(value: Any, status: int = 200) -> Response:
    """In ASCII, so that a name that is no valid text is still sent."""
    headers = {"Retry-After": "1"} if status == 503 else {}
    headers |= {"WWW-Authenticate": "Bearer"} if status == 401 else {}
    return Response(json.dumps(value, allow_nan=False), status, headers, "application/json")


def _refusal(error: HTTPException) -> Response:
    return as_json({"detail": error.detail}, error.status_code)


def handle_refusals(app: FastAPI, statuses: dict[type[Exception], int]) -> None:
    """Each refusal is one line, under `detail`."""

    async def refuse(_: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            return _refusal(error)
        if isinstance(error, RequestValidationError):
            first = error.errors()[0]
            return _refusal(HTTPException(422, f"{first['loc'][-1]}: {first['msg']}"))
        status = next(status for kind, status in statuses.items() if isinstance(error, kind))
        return _refusal(HTTPException(status, str(error) or "out of memory"))

    for kind in (HTTPException, RequestValidationError, *statuses):
        app.add_exception_handler(kind, refuse)


class _Exchange:
    """One request's body, counted as it comes, and its answer."""

    def __init__(self, request: Request, receive: Receive, send: Send, guard: "Guard") -> None:
        self._receive, self._send, self.guard = receive, send, guard
        self.stated, self.size = int(request.headers.get("content-length", 0)), 0
        self.unread = bool(self.stated or "transfer-encoding" in request.headers)
        self.deadline = asyncio.get_running_loop().time() + BODY_SECONDS

    def check_size(self) -> None:
        if max(self.stated, self.size) > self.guard.most_bytes:
            limit = f"the limit of {self.guard.most_bytes:,} bytes{self.guard.size_advice}"
            raise HTTPException(413, f"the body is larger than {limit}")

    async def _next(self) -> Message:
        message = await self._receive()
        self.unread = message.get("more_body", False)
        return message

    async def receive(self) -> Message:
        try:
            async with asyncio.timeout_at(self.deadline if self.unread else None):
                message = await self._next()
        except TimeoutError:
            self.unread = False
            raise HTTPException(408, f"the body did not arrive within {BODY_SECONDS} s") from None
        if message["type"] == "http.request":
            self.size += len(message.get("body", b""))
            self.check_size()
        return message

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            added = [(name.encode(), value.encode()) for name, value in self.guard.headers]
            message["headers"] = [*message["headers"], *added]
        elif self.unread and not message.get("more_body"):
            # A client that is still sending would get a reset in place of the refusal.
            await self._send({**message, "more_body": True})
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_LINGER_SECONDS):
                    while self.unread:
                        await self._next()
            message = {"type": "http.response.body"}
        await self._send(message)


@dataclass
class Guard:
    app: ASGIApp
    access: Access
    most_bytes: int
    size_advice: str = ""
    open_paths: tuple[str, ...] = ()  # they need no token
    for_browsers: bool = False  # then the Host is always checked, and a cookie carries the token
    headers: tuple[tuple[str, str], ...] = (("x-content-type-options", "nosniff"),)

    def _check_site(self, request: Request) -> None:
        """Any web page can make a browser call this machine, also under a name of its own."""
        host, origin = request.headers.get("host", "").lower(), request.headers.get("origin")
        own_sites = host, *self.access.sites
        if origin is not None and origin.lower().partition("://")[2] not in own_sites:
            raise HTTPException(
                403, "pages of other sites may not call this one; --allow-host names a proxy"
            )
        if not self.for_browsers and (self.access.token or self.access.waived):
            return
        with contextlib.suppress(ValueError):
            name = urlsplit(f"//{host}").hostname or ""
            own = (*self.access.hosts, request.scope["server"][0])
            if "@" not in host and (is_loopback(name) or name in own):
                return
        raise HTTPException(403, f"{host!r} is no name of this machine; --allow-host adds one")

    def _is_token(self, text: str) -> bool:
        return secrets.compare_digest(text.encode(errors="replace"), self.access.token.encode())

    def _check_token(self, request: Request) -> Response | None:
        """A browser's first visit swaps the token in its address for a cookie."""
        if not self.access.token or request.scope["path"] in self.open_paths:
            return None
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer" and self._is_token(given.strip()):
            return None
        if not self.for_browsers:
            raise HTTPException(401, "it needs the header Authorization: Bearer TOKEN")
        cookie = f"turing-{request.scope['server'][1]}"  # all ports of a host share their cookies
        # A token has no spaces, so these were its plus signs.
        if self._is_token(request.query_params.get("token", "").replace(" ", "+")):
            response = RedirectResponse("./", 303)
            response.set_cookie(cookie, quote(self.access.token), httponly=True, samesite="lax")
            return response
        if self._is_token(unquote(request.cookies.get(cookie, ""))):
            return None
        if request.scope["path"] == "/":
            return HTMLResponse(_ASK_FOR_THE_TOKEN, 401)
        raise HTTPException(401, "it needs the token; reload the page")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        exchange = _Exchange(request := Request(scope), receive, send, self)
        try:
            self._check_site(request)
            answer = self._check_token(request) or self.app
            exchange.check_size()
        except HTTPException as error:
            answer = _refusal(error)
        try:
            await answer(scope, exchange.receive, exchange.send)
        except ClientDisconnect:
            await Response(status_code=HUNG_UP)(scope, receive, send)


class _Connection(H11Protocol):
    """Uvicorn itself would wait for ever for the rest of a request's head."""

    _timer: asyncio.TimerHandle

    def _expect_a_head(self) -> None:
        self._timer = self.loop.call_later(IDLE_SECONDS, self._close_if_still, self.cycle)

    def _close_if_still(self, last_request: Any) -> None:
        if self.cycle is last_request:
            self.transport.close()

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._expect_a_head()

    def on_response_complete(self) -> None:
        self._timer.cancel()
        self._expect_a_head()
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)


def server_for(app: ASGIApp) -> uvicorn.Server:
    config = uvicorn.Config(
        app,
        http=_Connection,
        ws="none",
        log_config=None,  # its own would close every log handler of the process
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=IDLE_SECONDS,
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
