"""Test the paper's claim on this machine, within a number of minutes.

  python -m benchmarks.claim --minutes=20

It checks `photos` and `inspect` against the CPU's verdicts, times training beside PyTorch, and
tries `turing`, `dnn` and `sngp` for one epoch of CIFAR-10 each. The time that is left sets the
epochs, the same for all three. Stopped, the same command goes on, and counts the time spent.
"""

import contextlib
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from benchmarks import accelerator, agreement
from launch.experiments import settings_given
from turing_jax.errors import Interrupted, TuringError
from turing_jax.report.tables import Table, as_markdown
from turing_jax.runtime.process import Parser, note, run_command
from turing_jax.runtime.storage import local_path, packaged_table, read_json, write_json, write_text

SCORES = {"turing": ("turing",), "dnn": ("energy", "msp"), "sngp": ("sngp",)}
# The short recipe with the paper's augmentation; and for a CPU, a network that it can train.
_ALIKE = {"data.split_seed": 0, "data.crop": 4, "posthoc.detectors": "", "log.holdout_images": 0}
_ON_AN_ACCELERATOR = {
    "model.backbone": "resnet50",
    "data.cutout": 16,
    "train.batch_size": 128,
    "train.learning_rate": 0.1,
    "eval.batch_size": 512,
}
_ON_A_CPU = {"model.width": 8, "data.crop": 1, "data.train_limit": 10_000, "data.test_limit": 2000}


class Progress:
    """What is done, and the seconds that all sittings have taken. It is saved every second."""

    def __init__(self, path: Path, asked: dict[str, Any]) -> None:
        self.path, self._lock = path, threading.Lock()
        begun: dict[str, Any] = {"asked": asked, "spent": 0, "done": {}}
        self.state = read_json(path) if path.exists() else begun
        if self.state["asked"] != asked:
            raise TuringError(f"{path.parent} was begun with {self.state['asked']}; choose another")
        self._start = time.monotonic() - self.state["spent"]

    @property
    def spent(self) -> float:
        return time.monotonic() - self._start

    def save(self, **done: Any) -> None:
        with self._lock:
            self.state["done"] |= done
            write_json(self.path, self.state | {"spent": self.spent})

    def once(self, name: str, work: Callable[[], Any]) -> Any:
        if name not in self.state["done"]:
            note(f"{self.spent / 60:.1f} min: {name}")
            self.save(**{name: work()})
        return self.state["done"][name]

    @contextlib.contextmanager
    def ticking(self) -> Iterator[None]:
        def tick() -> None:
            with contextlib.suppress(Interrupted):  # after a signal, nothing more is written
                while not ended.wait(1):
                    self.save()

        ended = threading.Event()
        threading.Thread(target=tick, daemon=True).start()
        try:
            yield
        finally:
            ended.set()
            self.save()


def checked(weights: str, folder: Path) -> dict[str, Any]:
    """The hardware's name, and a line for each check. One that fails ends the command."""
    with accelerator.process() as device, accelerator.process(JAX_PLATFORMS="cpu") as cpu:
        hardware = device.submit(agreement.start, True).result()
        cpu.submit(agreement.start, False).result()
        lines = list(
            map(accelerator.outcome, accelerator.verdict_checks(device, cpu, weights, folder))
        )
    if failed := [line for line in lines if line.startswith("FAILED")]:
        raise TuringError(f"{hardware} does not judge as the CPU does. {failed[0]}")
    return {"hardware": hardware, "lines": lines}


def trained(folder: Path, settings: dict[str, Any]) -> dict[str, float]:
    """In a process of its own, since a TPU has room for one. Return its seconds, and an epoch's."""
    flags = [f"--config.{name}={value}" for name, value in settings.items()]
    line = [sys.executable, "-m", "turing_jax.main", "--config=cifar10_cpu", f"--workdir={folder}"]
    start = time.monotonic()
    with subprocess.Popen([*line, *flags], stdout=subprocess.DEVNULL) as process:
        try:
            if process.wait():
                raise TuringError(f"the run {folder} has failed, and says why above")
        finally:
            process.terminate()  # it saves first
    train = read_json(folder / "metrics.json")["train"]
    return {"all": time.monotonic() - start, "epoch": train["images"] / train["images_per_second"]}


def epochs_for(seconds: float, trials: list[dict[str, float]]) -> int:
    """A run costs what its trial did, and its further epochs. At 1, the trials stand."""
    spare = seconds - sum(each["all"] for each in trials)
    return max(1, 1 + round(spare / sum(each["epoch"] for each in trials)))


def beside_the_paper(folders: dict[str, Path]) -> Table:
    papers = {
        (row["method"], row["score"], row["column"]): float(row["value"])
        for row in packaged_table("turing_jax.report", "published.csv")
        if (row["data"], row["backbone"]) == ("cifar10", "resnet50")
    }
    metrics = {method: read_json(folder / "metrics.json") for method, folder in folders.items()}
    table = [["method", "score", "accuracy", *(sets := list(metrics["turing"]["ood"]))]]
    for method, score in [(name, each) for name, own in SCORES.items() for each in own]:
        ours = {name: metrics[method]["ood"][name][score]["auroc"] for name in sets}
        table.append([method, score])
        for column, value in ({"accuracy": metrics[method]["accuracy"]} | ours).items():
            theirs = papers.get((method, score, column))
            table[-1].append(f"{value:.3f}" + (f" (paper {theirs:.3f})" if theirs else ""))
    return table


def main() -> None:
    parser = Parser("benchmarks.claim", __doc__)
    parser.add_argument("--minutes", type=float, required=True)
    parser.add_argument("--workdir", type=local_path, default="runs/claim")
    parser.add_argument("--weights", default="auto", help="a file of DINOv2-small, or else fetched")
    parser.add_argument("--set", action="append", default=[], metavar="NAME=VALUE")
    flags = parser.parse_args()
    progress = Progress(
        flags.workdir / "progress.json", {"minutes": flags.minutes, "set": flags.set}
    )
    with progress.ticking():
        checks = progress.once("checks", lambda: checked(flags.weights, flags.workdir / "checks"))
        on_cpu = " x cpu" in checks["hardware"]
        speed = progress.once("speed", lambda: accelerator.speed(on_cpu))
        alike = _ALIKE | (_ON_A_CPU if on_cpu else _ON_AN_ACCELERATOR) | settings_given(flags)

        def run(method: str, epochs: int) -> dict[str, float]:
            name, settings = (
                f"{method}-{epochs}",
                alike | {"method": method, "train.epochs": epochs},
            )
            return progress.once(name, lambda: trained(flags.workdir / name, settings))

        trials = [run(method, 1) for method in SCORES]
        epochs = progress.once(
            "epochs", lambda: epochs_for(60 * flags.minutes - progress.spent, trials)
        )
        for method in SCORES:
            run(method, epochs)
        table = beside_the_paper(
            {method: flags.workdir / f"{method}-{epochs}" for method in SCORES}
        )
        minutes = progress.once("minutes", lambda: progress.spent / 60)
    settings = ", ".join(f"{name}={value}" for name, value in alike.items())
    facts = [
        f"{checks['hardware']}; {minutes:.1f} of {flags.minutes:g} minutes.",
        *checks["lines"],
        *speed,
    ]
    ours = f"Epochs: {epochs}, with one seed, of cifar10_cpu with {settings}."
    theirs = (
        "The paper's figures are of a ResNet-50 after 200 to 400 epochs. The OOD sets have AUROCs."
    )
    text = "\n".join(f"- {line}" for line in (*facts, ours, theirs)) + f"\n\n{as_markdown(table)}"
    write_text(flags.workdir / "claim.md", text)
    print(text)


if __name__ == "__main__":
    run_command(main)
