"""`turing serve` beside `predict`, and under a long mix of good and bad requests.

  python -m benchmarks.serving speed runs/waste one.jpg           # needs ApacheBench, `ab`
  python -m benchmarks.serving soak runs/small runs/small2 one.png
  python -m benchmarks.serving large runs/small one.png

It starts its own server, on the loopback address.
"""

import contextlib
import http.client
import io
import json
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from turing_jax import load
from turing_jax.errors import TuringError
from turing_jax.report.tables import Table, as_markdown
from turing_jax.runtime.process import Parser, run_command, tune

_ROUNDS, _MANY, _FEW, _CLIENTS = 5, 96, 20, 16
_REQUESTS, _SWITCHES, _MOST_BYTES, _PATIENCE = 10_000, 10, 10**6, 300


class Server(NamedTuple):
    process: subprocess.Popen[str]
    port: int

    def ask(self, path: str, body: bytes | None = None) -> tuple[int, bytes]:
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=_PATIENCE)
        with contextlib.closing(connection):
            connection.request("GET" if body is None else "POST", path, body)
            answer = connection.getresponse()
            return answer.status, answer.read()

    def megabytes(self) -> float:
        text = self.ask("/metrics")[1].decode()
        return float(re.findall(r"\nprocess_resident_memory_bytes (\S+)", text)[0]) / 1e6


def _until(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + _PATIENCE
    while not condition():
        if time.monotonic() > deadline:
            raise TuringError("the server took too long")
        time.sleep(0.05)


@contextlib.contextmanager
def _started(*flags: str) -> Iterator[Server]:
    line = [sys.executable, "-m", "turing_jax.commands.cli", "serve", "--port=0", *flags]
    process: Any = subprocess.Popen(line, stderr=subprocess.PIPE, text=True)
    try:
        if not (address := re.search(r":(\d+)$", said := process.stderr.readline())):
            raise TuringError(said)
        server = Server(process, int(address[1]))
        _until(lambda: server.ask("/ready")[0] == 200)
        yield server
    finally:
        process.terminate()
        process.communicate()


def _seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _per_second(server: Server, picture: Path, clients: int, requests: int) -> float:
    line = ["ab", "-l", f"-c{clients}", f"-n{requests}", f"-p{picture}", "-Timage/jpeg"]
    said = subprocess.check_output([*line, f"http://127.0.0.1:{server.port}/predict"], text=True)
    if "Non-2xx" in said or not re.search(r"Failed requests: +0\n", said):
        raise TuringError(f"some requests failed: {said}")
    return float(re.findall(r"Requests per second: +(\S+)", said)[0])


def speed(runs: list[Path], picture: Path) -> Table:
    """The rounds alternate. Each row is the round with the median ratio."""
    model, body = load(runs[0]), picture.read_bytes()
    many, one = (lambda: model.predict([picture] * _MANY)), (lambda: model.predict([picture]))
    model.predict([picture] * (model.at_a_time + 1))
    one()
    with _started(f"--model={runs[0]}") as server:
        first, *later = (_seconds(lambda: server.ask("/predict", body)) for _ in range(1 + _FEW))
        crowd, alone = [], []
        for _ in range(_ROUNDS):
            crowd.append((_per_second(server, picture, _CLIENTS, _MANY), _MANY / _seconds(many)))
            own = np.mean([_seconds(one) for _ in range(_FEW)])
            alone.append((1000 / _per_second(server, picture, 1, _FEW), 1000 * own))
    table = [["", "server", "beside", "ratio", "over the rounds"]]
    for name, pairs in {
        f"{_CLIENTS} clients, images/s; `predict` on many": crowd,
        "one client, ms; `predict` on one": alone,
        "the first request, ms; the median": [(1000 * first, 1000 * np.median(later))],
    }.items():
        rounds = sorted((ours / theirs, ours, theirs) for ours, theirs in pairs)
        ratio, ours, theirs = rounds[len(rounds) // 2]
        span = f"{rounds[0][0]:.2f} to {rounds[-1][0]:.2f}" if rounds[1:] else ""
        table.append([name, f"{ours:.1f}", f"{theirs:.1f}", f"{ratio:.2f}", span])
    return table


def soak(runs: list[Path], picture: Path) -> Table:
    """Every tenth request is bad, and after each thousand the models take turns."""
    good, models = picture.read_bytes(), list(map(load, runs))
    right = {model.id: model.predict([good]).uncertainty[0] for model in models}
    bad = {"empty": b"", "cut short": good[: len(good) // 2], "too large": bytes(_MOST_BYTES + 1)}
    bad |= {"no picture": b"text", "dropped halfway": good}

    def send(number: int) -> tuple[str, str]:
        kind = "good" if number % 10 else list(bad)[number // 10 % len(bad)]
        if kind == "dropped halfway":
            head = (
                f"POST /predict HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(good)}\r\n\r\n"
            )
            with socket.create_connection(("127.0.0.1", server.port)) as connection:
                connection.sendall(head.encode() + good[: len(good) // 2])
            return kind, "not awaited"
        status, body = server.ask("/predict", bad.get(kind, good))
        if status == 200:
            answer = json.loads(body)
            off = abs(answer["results"][0]["uncertainty"] - right[answer["model"]])
            return kind, "200, and right" if off < 1e-3 else "200, and WRONG"
        return kind, str(status)

    outcomes, memory, each = Counter[tuple[str, str]](), [], _REQUESTS // _SWITCHES
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(_CLIENTS) as pool:
        (link := Path(folder, "model")).symlink_to(runs[0].absolute())
        with _started(f"--model={link}", f"--max-body-mb={_MOST_BYTES / 1e6}") as server:
            for turn in range(1, _SWITCHES + 1):
                link.unlink()
                link.symlink_to(runs[turn % len(runs)].absolute())
                server.process.send_signal(signal.SIGHUP)
                outcomes.update(pool.map(send, range((turn - 1) * each, turn * each)))
                done = f'switches_total{{outcome="done"}} {turn}.0'.encode()
                _until(lambda done=done: done in server.ask("/metrics")[1])  # type: ignore[misc]
                memory.append(f"{server.megabytes():.0f}")
            errors = b'status="500"' in server.ask("/metrics")[1]
    rows = [[kind, f"{count:,}: {outcome}"] for (kind, outcome), count in sorted(outcomes.items())]
    ends = [["any 500", str(errors)], [f"MB after each {each:,}", ", ".join(memory)]]
    return [["requests", "outcome"], *rows, *ends]


def beside_large(runs: list[Path], picture: Path) -> Table:
    Image.new("RGB", (8888, 8888)).save(file := io.BytesIO(), "png")
    with _started(f"--model={runs[0]}") as server, ThreadPoolExecutor(2) as clients:
        large, small = (
            partial(server.ask, "/predict", x) for x in (file.getvalue(), picture.read_bytes())
        )
        alone, waits = _seconds(large), []
        sent = [clients.submit(large) for _ in range(8)]
        while not all(each.done() for each in sent):
            waits.append(_seconds(small))
    rows = {
        "one picture of 79 million pixels": alone,
        "the slowest small one beside two": max(waits),
    }
    return [["request", "seconds"], *([name, f"{value:.2f}"] for name, value in rows.items())]


def main() -> None:
    sections = {"speed": speed, "soak": soak, "large": beside_large}
    parser = Parser("benchmarks.serving", __doc__)
    parser.add_argument("section", choices=sections)
    parser.add_argument("runs", nargs="+", type=Path)
    parser.add_argument("picture", type=Path)
    flags = parser.parse_args()
    tune(device_per_core=True)
    print(as_markdown(sections[flags.section](flags.runs, flags.picture)))


if __name__ == "__main__":
    run_command(main)
