"""Measure a saved model on labelled images, and write metrics.json, scores.npz and report.html.

  turing evaluate --model=runs/pets --output=march/ labelled/ --ood=strays/
  turing evaluate --model=runs/pets --against=models/old --output=march/ labelled/

A class that the model lacks is named, and its images count as errors where they are accepted.
"""

from turing_jax.runtime.process import RATES, Parser, tune
from turing_jax.runtime.storage import local_path


def main(arguments: list[str]) -> None:
    parser = Parser("turing evaluate", __doc__)
    parser.add_argument("images", help="class folders, a CSV table of labels, or an .npz file")
    parser.add_model()
    parser.add_argument("--output", required=True, help="the folder for the results")
    parser.add_argument(
        "--ood", action="append", default=[], help="sets that should be flagged, comma-separated"
    )
    parser.add_argument(
        "--against", metavar="MODEL", help="compare with this one, on images that neither has seen"
    )
    parser.add_recurring_groups()
    parser.add_rates()
    flags = parser.parse_args(arguments)
    output = local_path(flags.output)
    tune(device_per_core=True)
    from turing_jax.config import items
    from turing_jax.deploy.model import load
    from turing_jax.report.summary import summary

    strays = [
        each
        for text in flags.ood
        for each in ([text] if local_path(text).exists() else items(text))
    ]
    model = load(flags.model)
    passed_on = "against", "recurring_groups", *RATES
    options = {name: vars(flags)[name] for name in passed_on}
    metrics = model.evaluate(flags.images, ood=strays, output=output, **options)
    print(f"{summary(metrics, flags.model)}\n\nReport: {output / 'report.html'}")
