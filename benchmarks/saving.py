"""Whether a model survives a kill at a random moment of being replaced.

  python -m benchmarks.saving

In each try a process saves a new model over an old one, and gets SIGTERM or SIGKILL as it writes.
Both folders must then open, and after the same save again, hold the new model and the old.
"""

import contextlib
import os
import pickle
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

import turing_jax
from turing_jax.runtime.process import Parser, run_command

# It loads the model without computing, so that it may fork, and spare each try the imports.
_SAVER = """
import os, pickle, sys
from turing_jax.runtime.process import run_command
from turing_jax.runtime import storage
storage.check_room = lambda *_: print(os.getpid(), flush=True)  # the last step before writing
model = pickle.load(open(sys.argv[1], "rb"))
for folder in sys.stdin:
    if not os.fork():
        try:
            run_command(lambda: model.save(folder.strip()))
        except SystemExit as stop:
            os._exit(stop.code)
    print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
"""


def ids(folder: Path) -> list[str]:
    return [turing_jax.load(each).id for each in (folder, Path(f"{folder}.previous"))]


def leftovers(folder: Path) -> list[Path]:
    files = (path for path in folder.parent.rglob("*") if path.is_file())
    return [path for path in files if path.name.startswith("incoming") or "/." in str(path)]


def check(kills: int, scratch: Path, rows: int = 100) -> Counter[str]:
    """Try until this many signals have landed. The count `faults` must be 0."""
    rng, found, took = np.random.default_rng(0), Counter[str](), 0.0
    older, old, new = (turing_jax.fit_features(x) for x in rng.normal(size=(3, rows, 384)))
    (scratch / "new").write_bytes(pickle.dumps(new))
    pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    line, folder = [sys.executable, "-c", _SAVER, f"{scratch}/new"], scratch / "try" / "model"

    def save(number: signal.Signals | None = None) -> int:
        """Return its exit status. One that is left alone says how long a save takes."""
        nonlocal took
        assert saver.stdout
        print(folder, file=saver.stdin, flush=True)
        child, start = int(saver.stdout.readline()), time.perf_counter()
        if number:
            time.sleep(random.uniform(0, took))
            with contextlib.suppress(ProcessLookupError):
                os.kill(child, number)
        status = int(saver.stdout.readline())
        took = took if status else time.perf_counter() - start
        return status

    with subprocess.Popen(line, text=True, **pipes) as saver:
        while found["SIGTERM"] + found["SIGKILL"] < kills:
            shutil.rmtree(folder.parent, ignore_errors=True)
            older.save(folder)
            old.save(folder)
            number = signal.SIGTERM if found["SIGTERM"] < kills // 2 else signal.SIGKILL
            if status := save(number if took else None):
                between, reference = ids(folder), took
                found.update([number.name, "after the switch" if new.id in between else "before"])
                whole = old.id in between and save() == 0 and ids(folder) == [new.id, old.id]
                stopped = status in (-number, 128 + number)
                found["faults"] += not (stopped and whole) or bool(leftovers(folder))
                took = reference
    return found


def main() -> None:
    parser = Parser("benchmarks.saving", __doc__)
    parser.add_argument("--kills", type=int, default=200)
    with tempfile.TemporaryDirectory() as scratch:
        print(dict(check(parser.parse_args().kills, Path(scratch), rows=500)))


if __name__ == "__main__":
    run_command(main)
