"""Reading finished runs, and writing their comparison."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from turing_jax.config import fitting_settings, items
from turing_jax.data.datasets import is_published
from turing_jax.errors import TuringError, warn
from turing_jax.evaluation.timing import relative_run_time
from turing_jax.experiment.provenance import code_digest
from turing_jax.experiment.run_folder import RunFolder, read_run
from turing_jax.report import comparison
from turing_jax.report.comparison import bar_plots
from turing_jax.report.tables import as_latex, as_markdown, as_text
from turing_jax.runtime.outputs import results_in
from turing_jax.runtime.spreadsheets import as_csv
from turing_jax.runtime.storage import read_json, write_text
from turing_jax.serialization.saved_model import load_state

_SEEDS = ("seed", "data.split_seed")
_SETS = ("data.ood", "data.shifts")


def _run_time(folder: Path) -> float:
    model = load_state(folder)
    return relative_run_time(model.scorer, model.description)


def read_runs(folders: Iterable[Path], *, timed: bool = False) -> list[comparison.Run]:
    """Unfinished runs, and other things that a wildcard matched, are passed over with a warning."""
    runs = []
    for folder in folders:
        if not folder.exists():
            raise TuringError(f"{folder} does not exist")
        if not RunFolder(folder).finished:
            warn(f"{folder} is no finished run, and is left out")
            continue
        config, record = read_run(folder)
        settings = {k: v for k, v in fitting_settings(config).items() if k not in _SEEDS}
        settings |= {name: config[name] for name in ("data.name", "data.test_limit")}
        settings |= {name: ",".join(sorted(items(config[name]))) for name in _SETS}
        settings["eval.shift_images"] = config.eval.shift_images if config.data.shifts else 0
        # A format that has no digest of the whole source tells its data apart only by seed.
        source = record.get("source_sha256", "")[:8]
        settings["images"] = "" if is_published(config.data.name) else source
        metrics = read_json(folder / "metrics.json")
        if epoch := record.get("scored_epoch"):
            settings["scored_epoch"] = f"{epoch:.4g}"
        slower, code = _run_time(folder) if timed else None, code_digest(metrics.get("code", {}))
        runs.append(comparison.Run(config, settings, metrics, slower, record["data_sha256"], code))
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
