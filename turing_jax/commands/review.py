"""Label pictures in a local page: the server's random sample, and the least certain.

  turing review --model=runs/pets --error-rate=0.05 inbox/
  turing review --model=runs/pets                        the run's own doubtful labels

Give it the server's model and rates, and it shows how often the server is wrong.
Each decision is saved at once. `turing train --add=reviewed.csv` then learns from them.
"""

import argparse
import contextlib

from turing_jax.errors import counted
from turing_jax.runtime.listening import add_flags, address_of, listening
from turing_jax.runtime.outputs import check_output
from turing_jax.runtime.process import Parser, note, tune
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
    parser.add_rates("false_alarm_rate", "error_rate")
    add_flags(parser, 8001)
    return parser.parse_intermixed_args(arguments)


def main(arguments: list[str]) -> None:
    flags = _parse(arguments)
    listener, allowed = listening(flags, "turing review")
    tune(device_per_core=True)
    from turing_jax.data.discovery.decision_log import DecisionLog
    from turing_jax.deploy.model import load
    from turing_jax.http import run, server_for
    from turing_jax.review.app import create_app
    from turing_jax.review.decisions import Review
    from turing_jax.review.queue import ReviewQueue, doubtful_labels

    model, table = load(flags.model), local_path(flags.output)
    check_output(table, model.home)
    doubts = {} if flags.pictures else doubtful_labels(model)
    limits = model.limits(flags.false_alarm_rate)
    with contextlib.closing(DecisionLog(table)) as log:
        queue = ReviewQueue(model, flags.pictures or list(doubts), limits, doubts)
        server = server_for(create_app(Review(queue, log, flags.error_rate), allowed))
        count = counted(len(queue.items), "picture[s]")
        note(f"Open {address_of(listener)}/ to review {count}. Ctrl-C ends it.")
        run(server, listener)
        with log.current():
            if log.rows:
                count = counted(len(log.rows), "decision[s]")
                note(f"{table} holds {count}. To learn from them, train with --add={table}")
