"""Turn finished runs into Markdown, CSV and LaTeX tables, and plots.

  turing compare --output=tables/ runs/*

Runs that differ only in their seed become one row: mean, standard deviation, number of seeds.
The paper's figure stands beside ours where the setting is the paper's.
"""

from turing_jax.runtime.process import Parser, tune
from turing_jax.runtime.storage import local_path


def main(arguments: list[str]) -> None:
    parser = Parser("turing compare", __doc__)
    parser.add_argument("runs", nargs="+", type=local_path, help="run folders")
    parser.add_argument("--output", default="tables", help="default: tables/")
    parser.add_argument(
        "--time", action="store_true", help="also time each model against a plain network"
    )
    flags = parser.parse_intermixed_args(arguments)
    tune(device_per_core=False)
    from turing_jax.experiment.collation import read_runs, write_comparison

    print(write_comparison(read_runs(flags.runs, timed=flags.time), local_path(flags.output)))
