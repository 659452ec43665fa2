"""Write a model as one ONNX file, from pixels (batch, height, width, channels) to the verdict.

turing export --model=runs/pets --output=pets.onnx --any-size
"""

from turing_jax.runtime.process import Parser


def main(arguments: list[str]) -> None:
    parser = Parser("turing export", __doc__)
    parser.add_model()
    parser.add_argument("--output", required=True, help="the .onnx file to write")
    parser.add_argument(
        "--any-size",
        action="store_true",
        help="take grey, RGB or RGBA pictures of any size, and resize inside the graph",
    )
    parser.add_rates()
    flags = parser.parse_args(arguments)
    from turing_jax.deploy.predictor import load

    predictor = load(flags.model)
    options = {key: getattr(flags, key) for key in ("error_rate", "coverage", "any_size")}
    predictor.export(flags.output, flags.false_alarm_rate, **options)
    if sizes := predictor.model.description.feature_sizes:
        takes = f"float32 input of shape {('batch', sum(sizes))}"
    elif flags.any_size:
        takes = f"{'uint16' if predictor.deep else 'uint8'} pictures of any size"
    else:
        takes = f"uint8 input of shape {('batch', *predictor.image_shape)}"
    print(f"Wrote {flags.output}, for {takes}")
