"""Where a service listens, and who may use it."""

import argparse
import importlib.util
import ipaddress
import os
import re
import socket
from typing import NamedTuple

from turing_jax.errors import TuringError, missing_extra
from turing_jax.runtime.process import Parser

TOKEN_VARIABLE = "TURING_TOKEN"
_LIBRARIES = ("fastapi", "uvicorn", "python_multipart", "prometheus_client")


class Access(NamedTuple):
    token: str = ""
    waived: bool = False  # whether anyone who can reach it may use it
    hosts: tuple[str, ...] = ()  # its names, beside localhost and its own address
    sites: tuple[str, ...] = ()  # a proxy's NAME or NAME:PORT, whose pages are its own


def add_flags(parser: Parser, port: int) -> None:
    group = parser.add_argument_group("listening")
    group.add_argument("--host", default="127.0.0.1", help="default: 127.0.0.1, this machine alone")
    group.add_argument("--port", type=int, default=port, help=f"default: {port}; 0 is any free one")
    group.add_argument(
        "--token", help=f"a secret that clients must send (default: the variable {TOKEN_VARIABLE})"
    )
    group.add_argument(
        "--no-token", action="store_true", help="on another --host, let in all who can reach it"
    )
    group.add_argument(
        "--allow-host",
        action="append",
        default=[],
        metavar="NAME",
        help="a further name it goes by, or a proxy's, as NAME or NAME:PORT",
    )


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def listening(flags: argparse.Namespace, what: str) -> tuple[socket.socket, Access]:
    """Take the port before any slow work, so that a taken one is named at once."""
    if not all(map(importlib.util.find_spec, _LIBRARIES)):
        raise TuringError(missing_extra(what, "serve"))
    token = os.environ.get(TOKEN_VARIABLE, "") if flags.token is None else flags.token
    if (token or flags.token is not None) and not re.fullmatch("[!-~]+", token):
        raise TuringError("the token must be ASCII letters, digits or signs, with no spaces")
    if not 0 <= flags.port < 2**16:
        raise TuringError(f"--port must be from 0 to 65535, not {flags.port}")
    try:
        family, *_, address = socket.getaddrinfo(flags.host, flags.port, type=socket.SOCK_STREAM)[0]
        if not (token or flags.no_token or is_loopback(str(address[0]))):
            raise TuringError(
                f"on {flags.host}, other machines can reach it; set {TOKEN_VARIABLE} or --token to "
                "a secret, or waive that with --no-token"
            )
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        raise TuringError(f"cannot listen on {flags.host}, port {flags.port}: {error}") from error
    # Otherwise each answer's body waits 40 ms for its head to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    sites = tuple(map(str.lower, flags.allow_host))
    hosts: tuple[str, ...] = flags.host.lower(), socket.gethostname().lower()
    hosts += tuple(re.sub(r"^([^:]+):\d+$", r"\1", site) for site in sites)
    return listener, Access(token, flags.no_token, hosts, sites)


def address_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = "localhost" if ipaddress.ip_address(host).is_unspecified else host
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
