"""Train, fit, evaluate and report. The same command continues an unfinished run.

  python -m turing_jax.main --config=digits
  python -m turing_jax.main --config=configs/cifar10.py --workdir=runs/c10 --config.train.epochs=5

Any setting is changed with --config.NAME=VALUE; --print-config lists them.
"""

import sys

from turing_jax.commands.train import parse, start
from turing_jax.config import shipped_configs
from turing_jax.runtime.process import Parser, run_command


def main() -> None:
    parser, names = Parser("turing_jax.main", __doc__), ", ".join(shipped_configs())
    parser.add_argument("--config", required=True, help=f"a .py file, or: {names}")
    parser.add_argument("--workdir", help="the run's folder (default: runs/ and the config's name)")
    start(*parse(parser, sys.argv[1:]))


if __name__ == "__main__":
    run_command(main)
