"""Image classifiers that say when they should not be trusted.

  turing train pets/ runs/pets                                   a folder to a model and a report
  turing predict --model=runs/pets photos/                       a class and a verdict for each
  turing serve --model=runs/pets --keep=inbox/                   the same over HTTP
  turing review --model=runs/pets inbox/                         label doubtful pictures in a page
  turing evaluate --model=runs/pets --output=march labelled/     measure it on labelled images
  turing calibrate --model=runs/pets --output=site2 photos/      reset it for a new camera
  turing export --model=runs/pets --output=pets.onnx             one ONNX file
  turing score runs/c10 --epoch=200                              evaluate one checkpoint
  turing compare runs/*                                          tables over several runs

`turing COMMAND --help` says more.
"""

import argparse
import importlib
import sys
from typing import NoReturn

from turing_jax.runtime.process import Parser, run_command

_COMMANDS = "train predict serve review evaluate calibrate export score compare".split()


def main() -> None:
    parser = Parser("turing", __doc__)
    parser.add_argument("--version", action="store_true", help="print the version and exit")
    parser.add_argument("command", nargs="?", choices=_COMMANDS, help=argparse.SUPPRESS)
    flags = parser.parse_args(sys.argv[1:2])
    if flags.version:
        from importlib import metadata

        print(f"turing {metadata.version('turing-jax')}")
    elif flags.command is None:
        parser.error(f"give a command: {', '.join(_COMMANDS)}")
    else:
        importlib.import_module(f"turing_jax.commands.{flags.command}").main(sys.argv[2:])


def entry() -> NoReturn:
    run_command(main)


if __name__ == "__main__":
    entry()
