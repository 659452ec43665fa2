"""Label pictures in a local page, the least certain first.

  turing review --model=runs/pets --output=reviewed.csv inbox/
  turing review --model=runs/pets                        the run's own doubtful labels

Each decision goes into the table at once. `turing train --add=reviewed.csv` then learns from it.
"""

import argparse

from turing_jax.runtime.listening import add_flags, address_of, listening
from turing_jax.runtime.outputs import check_output
from turing_jax.runtime.process import Parser, note, share, tune
from turing_jax.runtime.storage import local_path


def _parse(arguments: list[str]) -> argparse.Namespace:
    parser = Parser("turing review", __doc__)
    parser.add_argument("pictures", nargs="*", help="folders and files")
    parser.add_model()
    parser.add_argument(
        "--output",
        default="reviewed.csv",
        help="the table, or one to go on with (default: %(default)s)",
    )
    parser.add_argument(
        "--false-alarm-rate", type=share, metavar="SHARE", help="as for predict (default: 0.05)"
    )
    add_flags(parser, 8001)
    return parser.parse_intermixed_args(arguments)


def main(arguments: list[str]) -> None:
    flags = _parse(arguments)
    listener, allowed = listening(flags, "turing review")
    tune(device_per_core=True)
    from turing_jax.deploy.model import load
    from turing_jax.http import run, server_for
    from turing_jax.review import decision_log
    from turing_jax.review.app import create_app
    from turing_jax.review.queue import ReviewQueue, doubtful_labels

    model, table = load(flags.model), local_path(flags.output)
    check_output(table, model.home)
    doubts = {} if flags.pictures else doubtful_labels(model)
    with decision_log.opened(table) as log:
        queue = ReviewQueue(model, flags.pictures or list(doubts), flags.false_alarm_rate, doubts)
        server = server_for(create_app(queue, log, allowed))
        address = address_of(listener) + "/" + "?token=TOKEN" * bool(allowed.token)
        note(f"Open {address} to review {len(queue.items):,} pictures. Ctrl-C ends it.")
        run(server, listener)
        if decided := len(log.rows()):
            note(
                f"{table} holds {decided:,} decisions. To learn from them, train with --add={table}"
            )
