"""Write a model as one ONNX file, from pixels (batch, height, width, channels) to the verdict.

turing export --model=runs/pets --output=pets.onnx
"""

from turing_jax.runtime.process import RATES, Parser, share_the_gpu


def main(arguments: list[str]) -> None:
    parser = Parser("turing export", __doc__)
    parser.add_model()
    parser.add_argument("--output", required=True, help="the .onnx file to write")
    parser.add_argument("--probabilities", action="store_true", help="add that output")
    parser.add_argument(
        "--uint16",
        action="store_true",
        help="for a model of 16-bit pictures: take them as they are",
    )
    parser.add_argument(
        "--portable",
        action="store_true",
        help="give the boolean `accepted` for the text `decision`, which OpenCV cannot load",
    )
    parser.add_argument(
        "--int8",
        action="store_true",
        help="a smaller file for onnxruntime, calibrated anew on the run's training images",
    )
    parser.add_rates()
    flags = parser.parse_args(arguments)
    share_the_gpu()
    from turing_jax.deploy.model import load
    from turing_jax.export.inputs import graph_input

    model, rates = load(flags.model), {name: vars(flags)[name] for name in RATES}
    form = {name: vars(flags)[name] for name in ("probabilities", "uint16", "portable")}
    if flags.int8:
        from turing_jax.experiment.rescoring import export_int8
        from turing_jax.report.summary import summary

        metrics = export_int8(flags.model, flags.output, **rates, **form)
        print(f"In int8:\n\n{summary(metrics)}\n")
    else:
        model.export(flags.output, **rates, **form)
    taken = graph_input(model.description.reader, flags.uint16)
    dtype, shape = taken.dtype, taken.shape
    print(f"Wrote {flags.output}, for {dtype.__name__} input of shape {('batch', *shape)}")
