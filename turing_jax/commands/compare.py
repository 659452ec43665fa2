"""Turn finished runs into Markdown, CSV and LaTeX tables, and plots.

  turing compare --output=tables/ runs/*
  turing compare --figures=auroc,fpr95,aurc --scores=turing,energy,exits runs/*

Runs that differ only in their seed become one row: mean, standard deviation, number of seeds.
The paper's figure stands beside ours where the setting is the paper's. The best of each
column is marked, among rows that were tested on the same images.
"""

from turing_jax.config import items
from turing_jax.report.tables import FIGURES
from turing_jax.runtime.process import Parser, tune
from turing_jax.runtime.storage import local_path


def main(arguments: list[str]) -> None:
    parser = Parser("turing compare", __doc__)
    parser.add_argument("runs", nargs="+", type=local_path, help="run folders")
    parser.add_argument("--output", default="tables", help="default: tables/")
    parser.add_argument(
        "--time", action="store_true", help="also time each model against a plain network"
    )
    parser.add_argument(
        "--figures", default="auroc", help=f"any of {', '.join(FIGURES)} (default: auroc)"
    )
    parser.add_argument(
        "--scores", default="", help="their names, exits, or all (default: all but the exits')"
    )
    flags = parser.parse_intermixed_args(arguments)
    figures = list(dict.fromkeys(items(flags.figures.lower())))
    if not figures or set(figures) - set(FIGURES):
        parser.error(f"--figures takes any of {', '.join(FIGURES)}, not {flags.figures!r}")
    tune(device_per_core=False)
    from turing_jax.experiment.compare_runs import read_runs, write_comparison

    runs = read_runs(flags.runs, timed=flags.time)
    print(write_comparison(runs, local_path(flags.output), figures, items(flags.scores)))
