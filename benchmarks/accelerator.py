"""Check that all is well on this GPU or TPU. It needs no data set and no network.

  python -m benchmarks.accelerator

It compares a training step and every score with the CPU's, in float32 and bfloat16, saves and
resumes, and prints images a second, beside PyTorch if that is installed. On a CPU it runs small.
"""

import importlib.util
import multiprocessing
import os
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import agreement
from benchmarks.workers import Worker
from turing_jax.errors import TuringError
from turing_jax.evaluation.timing import alternate
from turing_jax.methods import METHODS
from turing_jax.runtime.process import Parser, run_command

# The largest error, as a share of the length of the CPU's float32 result. docs/runs.md has the
# errors that were measured. bfloat16 turns a step, but hardly changes its length.
STEP_LIMITS = {"float32": 0.02, "bfloat16": 0.35}
LENGTH_LIMIT, SCORE_LIMIT, RESUME_LIMIT = 0.05, 0.01, 0.02
VERDICT_LIMIT = 0.1
SOLVED_LIMITS = {"float32": SCORE_LIMIT, "bfloat16": 0.05}

Check = tuple[str, agreement.Arrays, agreement.Arrays, float]


def process(**variables: str) -> ProcessPoolExecutor:
    """JAX chooses its platform once, and only one process at a time can hold a TPU."""
    pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    before = os.environ.copy()
    os.environ.update(variables)
    pool.submit(int).result()
    os.environ.clear()
    os.environ.update(before)
    return pool


def step_checks(
    method: str, dtype: str, found: agreement.Arrays, expected: agreement.Arrays
) -> Iterator[Check]:
    yield f"{method}: a step in {dtype}", found, expected, STEP_LIMITS[dtype]
    ours, theirs = [{"length": np.r_[np.linalg.norm(each["update"])]} for each in (found, expected)]
    yield f"{method}: its length", ours, theirs, min(LENGTH_LIMIT, STEP_LIMITS[dtype])


def _checks(
    device: ProcessPoolExecutor, cpu: ProcessPoolExecutor, methods: list[str], folder: Path
) -> Iterator[Check]:
    for method in methods:
        expected = cpu.submit(agreement.one_step, method, "float32", folder / f"{method}-cpu")
        for dtype in STEP_LIMITS:
            found = device.submit(agreement.one_step, method, dtype, folder / f"{method}-{dtype}")
            yield from step_checks(method, dtype, found.result(), expected.result())
        # Scoring is always in float32, so one method shows that for weights of either training.
        for dtype in list(STEP_LIMITS)[method != methods[0] :]:
            run = folder / f"{method}-{dtype}-run"
            device.submit(agreement.make_run, method, dtype, run).result()
            ours, theirs = [each.submit(agreement.scores, run) for each in (device, cpu)]
            title = f"{method}: {len(ours.result())} scores after training in {dtype}"
            yield title, ours.result(), theirs.result(), SCORE_LIMIT
    expected = cpu.submit(agreement.solved_scores, "float32")
    for dtype, limit in SOLVED_LIMITS.items():
        found = device.submit(agreement.solved_scores, dtype)
        yield f"a ViT in {dtype}, and solved exits", found.result(), expected.result(), limit
    cut, whole = [device.submit(agreement.eight_steps, folder / str(s), s) for s in (True, False)]
    yield "saved and resumed, against undisturbed", cut.result(), whole.result(), RESUME_LIMIT


def verdict_checks(device: Any, cpu: Any, weights: str, folder: Path) -> Iterator[Check]:
    """Models that are fitted on the CPU, and judge on both, each in its own precision."""
    for recipe in ("photos", "inspect"):
        cpu.submit(agreement.fit_recipe, recipe, weights, folder / recipe).result()
        ours, theirs = [each.submit(agreement.verdicts, folder / recipe) for each in (device, cpu)]
        yield f"the verdicts of {recipe}", ours.result(), theirs.result(), VERDICT_LIMIT


def outcome(check: Check) -> str:
    title, found, expected, limit = check
    error = largest_error(found, expected)
    return (
        f"{'ok    ' if error <= limit else 'FAILED'} {title}: off by {error:.1e}, limit {limit:g}"
    )


def largest_error(found: agreement.Arrays, expected: agreement.Arrays) -> float:
    """NaN if anything is."""
    norm = np.linalg.norm
    return float(np.max([norm(found[k] - v) / (norm(v) + 1e-30) for k, v in expected.items()]))


def speed(on_cpu: bool) -> list[str]:
    """Of training, beside PyTorch if that is installed."""
    (backbone, batch_size, rounds), lines = (
        ("resnet14", 32, 5) if on_cpu else ("resnet50", 128, 9),
        [],
    )
    rivals = {"ours": Worker("benchmarks.ours:training", backbone, batch_size)}
    facts = rivals["ours"].facts
    if importlib.util.find_spec("torch") and "TPU" not in facts["library"]:
        twin = "benchmarks.torch_twin:training", facts["layout"], batch_size, facts["steps"]
        rivals["theirs"] = Worker(*twin)
    for name, seconds in alternate(rivals, rounds).items():
        rate = batch_size * facts["steps"] / np.median(seconds)
        library = rivals[name].facts["library"]
        lines.append(f"{backbone}, batch {batch_size}, {library}: {rate:.0f} images/s")
        rivals[name].finish()
    return lines


def main() -> None:
    parser = Parser("benchmarks.accelerator", __doc__)
    parser.add_argument(
        "--methods", nargs="+", choices=METHODS, help="default: all; on a CPU turing"
    )
    flags, failed = parser.parse_args(), 0
    with (
        tempfile.TemporaryDirectory() as folder,
        process() as device,
        process(JAX_PLATFORMS="cpu") as cpu,
    ):
        hardware = device.submit(agreement.start, True).result()
        print(f"{hardware}, against {cpu.submit(agreement.start, False).result()}")
        if small := " x cpu" in hardware:
            print("JAX finds no GPU or TPU, so this is only a rehearsal.")
        methods = flags.methods or (["turing"] if small else list(METHODS))
        for line in map(outcome, _checks(device, cpu, methods, Path(folder))):
            failed += line.startswith("FAILED")
            print(line, flush=True)
    print(*speed(small), sep="\n")
    if failed:
        raise TuringError(f"{failed} checks failed")


if __name__ == "__main__":
    run_command(main)
