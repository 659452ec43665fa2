"""Answer over HTTP, with the columns of `predict`.

  turing serve --model=runs/pets --keep=inbox/
  curl --data-binary @one.jpg http://127.0.0.1:8000/predict

SIGHUP loads --model again and switches to it. SIGTERM finishes what was accepted, and stops.
The rates are those of a request that names none. /docs describes the routes.
"""

import argparse
import signal
from concurrent.futures import Future

from turing_jax.runtime.listening import add_flags, address_of, listening
from turing_jax.runtime.outputs import check_output
from turing_jax.runtime.process import Parser, note, share, tune
from turing_jax.runtime.storage import local_path

_SAMPLE = 0.05


def _parse(arguments: list[str]) -> argparse.Namespace:
    parser = Parser("turing serve", __doc__)
    parser.add_model()
    parser.add_rates()
    parser.add_argument(
        "--keep", metavar="FOLDER", help="store the pictures that are flagged or for review"
    )
    parser.add_argument(
        "--sample",
        type=share,
        metavar="SHARE",
        help=f"with --keep: store this random share of all pictures in FOLDER/sample/ "
        f"(default: {_SAMPLE}; 0 stores none)",
    )
    for flag, kind, default, meaning in [
        ("--keep-mb", float, 1000, "the most megabytes in that folder"),
        ("--max-body-mb", float, 50, "the most megabytes in a request"),
        ("--queue", int, 64, "the most requests under way; further ones get 503"),
        ("--batch-size", int, 32, "the most images that are computed at once"),
    ]:
        text = f"{meaning} (default: {default})"
        parser.add_argument(flag, type=kind, default=default, metavar="N", help=text)
    add_flags(parser, 8000)
    flags = parser.parse_args(arguments)
    if not all(0 < size < 1e12 for size in (flags.keep_mb, flags.max_body_mb, flags.queue)):
        parser.error("--keep-mb, --max-body-mb and --queue must be above 0")
    if flags.sample is not None and not (flags.keep and 0 <= flags.sample <= 1):
        parser.error("--sample must be from 0 to 1, and needs --keep")
    return flags


def main(arguments: list[str]) -> None:
    flags = _parse(arguments)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # the model has yet to be read
    listener, allowed = listening(flags, "turing serve")
    tune(device_per_core=True)
    from turing_jax.deploy.model import load
    from turing_jax.http import run, server_for
    from turing_jax.serialization.model_files import model_folder
    from turing_jax.serve.app import create_app
    from turing_jax.serve.inbox import Inbox
    from turing_jax.serve.service import Service, Settings

    home, inbox = model_folder(local_path(flags.model)), None
    if flags.keep:
        check_output(local_path(flags.keep) / "any", home)
        sampled = _SAMPLE if flags.sample is None else flags.sample
        inbox = Inbox(local_path(flags.keep), round(flags.keep_mb * 1e6), sampled)
    settings = Settings(
        lambda: load(flags.model, batch_size=flags.batch_size),
        allowed,
        (flags.false_alarm_rate, flags.error_rate, flags.coverage, flags.miss_rate),
        round(flags.max_body_mb * 1e6),
        flags.queue,
        inbox,
    )
    server = server_for(create_app(service := Service(settings)))
    note(f"Listening on {address_of(listener)}")

    def stop_if_failed(loading: Future[None]) -> None:
        server.should_exit |= loading.exception() is not None

    (loading := service.start()).add_done_callback(stop_if_failed)
    run(server, listener, on_hangup=service.switch)
    loading.result()
