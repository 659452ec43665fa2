"""Fit and evaluate one checkpoint of a run, also while it trains.

  turing score runs/c10                  the latest checkpoint
  turing score runs/c10 --epoch=200      one that log.keep_epochs has kept

The result is a run folder with a model and a report. --config.NAME=VALUE changes a setting that
needs no training, such as data.ood.
"""

from turing_jax.commands.train import settings_in
from turing_jax.runtime.process import Parser, import_without, tune


def main(arguments: list[str]) -> None:
    parser = Parser("turing score", __doc__)
    parser.add_argument("run", help="the run's folder")
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--epoch", type=int, help="the checkpoint at the end of this epoch")
    which.add_argument("--step", type=int, help="a folder's name in checkpoints/")
    parser.add_argument("--output", help="default: RUN/scored/epochN, or stepN")
    flags, rest = parser.parse_known_args(arguments)
    settings = settings_in(parser, rest)
    tune(device_per_core=True)
    import_without("tensorboardX", "torch")  # which takes up to 0.5 GB
    from turing_jax.experiment.rescoring import score_checkpoint
    from turing_jax.report.summary import summary

    metrics, folder = score_checkpoint(
        flags.run, flags.output, settings, epoch=flags.epoch, step=flags.step
    )
    print(f"{summary(metrics)}\n\nReport: {folder / 'report.html'}")
