"""Reading finished runs, timing them against a plain network, and writing their comparison."""

import dataclasses
import re
import time
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from turing_jax.calibration.verdict import SCORE
from turing_jax.config import fitting_settings, items, override
from turing_jax.data.datasets import is_published
from turing_jax.data.samples import Images
from turing_jax.errors import TuringError
from turing_jax.experiment.provenance import code_digest
from turing_jax.experiment.run_folder import RunFolder, read_run
from turing_jax.heads.forward import BatchedForward
from turing_jax.heads.scorer import Description, Scorer
from turing_jax.kinds import build_scorer
from turing_jax.report import comparison
from turing_jax.report.comparison import bar_plots
from turing_jax.report.tables import as_csv, as_latex, as_markdown, as_text
from turing_jax.runtime.devices import local_mesh
from turing_jax.runtime.outputs import results_in
from turing_jax.runtime.storage import read_json, write_text

_SEEDS = ("seed", "data.split_seed")
_SETS = ("data.ood", "data.shifts")


def alternate(
    rivals: Mapping[str, Callable[[], object]], rounds: int, pause: float = 0
) -> dict[str, np.ndarray]:
    """Return each rival's seconds in every round. Each must have been called once already."""
    seconds = {name: np.empty(rounds) for name in rivals}
    # Shuffled: in a fixed pattern, some rivals would always find the caches as they left them.
    names, rng = list(rivals), np.random.default_rng(0)
    for number in range(rounds):
        rng.shuffle(names)
        for name in names:
            time.sleep(pause)
            start = time.perf_counter()
            rivals[name]()
            seconds[name][number] = time.perf_counter() - start
    return seconds


def one_batch(
    scorer: Scorer, shape: tuple[int, ...], wanted: tuple[str, ...]
) -> Callable[[], object]:
    """Return a compiled call that predicts one batch of this shape, as the predictor does."""
    images = Images(np.random.default_rng(0).integers(0, 256, shape, np.uint8))
    run = BatchedForward(scorer, ("prediction", *wanted), shape[0], local_mesh(1))
    run(images)
    return lambda: run(images)


def plain_network(description: Description) -> Scorer:
    """The same backbone under one linear head. Its weights do not affect its speed."""
    config = override(description.config, {"method": "dnn"})
    return build_scorer(dataclasses.replace(description, config=config))


def relative_run_time(scorer: Scorer, description: Description, rounds: int = 9) -> float:
    """The time for a batch with the method's own score, over the plain network's (Table 4)."""
    config = description.config
    shape = (config.eval.batch_size, *description.reader.shape)
    own = config.method if config.method in scorer.score_names else "fused"
    own = "msp" if config.method == "dnn" else own
    rivals = {
        "method": one_batch(scorer, shape, (SCORE + own,)),
        "plain": one_batch(plain_network(description), shape, (SCORE + "msp",)),
    }
    seconds = alternate(rivals, rounds)
    return float(np.median(seconds["method"] / seconds["plain"]))


def _run_time(folder: Path) -> float:
    from turing_jax.serialization.saved_model import load_state

    model = load_state(folder)
    return relative_run_time(model.scorer, model.description)


def read_runs(folders: Iterable[Path], *, timed: bool = False) -> list[comparison.Run]:
    """Unfinished runs, and other things that a wildcard matched, are passed over with a warning."""
    runs = []
    for folder in folders:
        if not folder.exists():
            raise TuringError(f"{folder} does not exist")
        if not RunFolder(folder).finished:
            warnings.warn(f"{folder} is no finished run, and is left out", stacklevel=2)
            continue
        config, record = read_run(folder)
        settings = {k: v for k, v in fitting_settings(config).items() if k not in _SEEDS}
        settings |= {name: config[name] for name in ("data.name", "data.test_limit")}
        settings |= {name: ",".join(sorted(items(config[name]))) for name in _SETS}
        settings["eval.shift_images"] = config.eval.shift_images if config.data.shifts else 0
        # A format that has no digest of the whole source tells its data apart only by seed.
        settings["images"] = (
            "" if is_published(config.data.name) else record.get("source_sha256", "")[:8]
        )
        metrics = read_json(folder / "metrics.json")
        if epoch := record.get("scored_epoch"):
            settings["scored_epoch"] = f"{epoch:.4g}"
        runs.append(
            comparison.Run(
                config,
                settings,
                metrics,
                _run_time(folder) if timed else None,
                record["data_sha256"],
                code_digest(metrics.get("code", {})),
            )
        )
    if not runs:
        raise TuringError("none of these folders holds a finished run")
    return runs


def write_comparison(
    runs: list[comparison.Run],
    output: Path,
    measures: Sequence[str] = ("auroc",),
    scores: Sequence[str] = (),
) -> str:
    """Write tables and plots into `output`, and return the tables as text."""
    cells = comparison.cells(runs, measures, scores)
    tables = comparison.tables(cells).items()
    with results_in(output) as scratch:
        markdown = (f"## {title}\n\n{as_markdown(table)}" for title, table in tables)
        latex = (f"% {title}\n{as_latex(table)}" for title, table in tables)
        write_text(scratch / "results.md", "\n".join(markdown))
        write_text(scratch / "results.tex", "\n".join(latex))
        write_text(scratch / "results.csv", as_csv(comparison.long_form(cells)))
        for name, plot in bar_plots(cells).items():
            plot.savefig(scratch / (re.sub(r"\W", "_", name) + ".png"), dpi=130)
    return "\n\n".join(f"{title}\n{as_text(table)}" for title, table in tables)
