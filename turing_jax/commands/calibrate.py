"""Write a new model, whose verdict is reset on a new site's ordinary images.

  turing calibrate --model=runs/pets --output=models/site2 site2_photos/

With labels (class folders or a table), its probabilities and guarantees are reset too.
"""

from pathlib import Path

from turing_jax.errors import TuringError, counted
from turing_jax.runtime.outputs import may_replace
from turing_jax.runtime.process import Parser, tune
from turing_jax.runtime.spreadsheets import as_csv
from turing_jax.runtime.storage import local_path, write_text


def main(arguments: list[str]) -> None:
    parser = Parser("turing calibrate", __doc__)
    parser.add_argument(
        "images", nargs="+", help="a folder, a CSV table, an .npz file, or pictures"
    )
    parser.add_model()
    parser.add_argument("--output", required=True, help="the folder for the new model")
    parser.add_recurring_groups()
    flags = parser.parse_intermixed_args(arguments)
    output = local_path(flags.output)
    tune(device_per_core=True)
    from turing_jax.data.samples import ExclusionLog
    from turing_jax.deploy.model import load
    from turing_jax.serialization.model_files import check_target, model_folder

    source = model_folder(local_path(flags.model))
    if output.resolve() == source.resolve():
        raise TuringError("--output is the old model; choose another folder")
    check_target(output, source)
    listed = Path(f"{output.resolve()}.set_aside.csv")
    if not may_replace(listed, as_csv(ExclusionLog().table())):
        raise TuringError(f"{listed} is not a list of ours; move it away, or choose another folder")
    images = flags.images if flags.images[1:] else flags.images[0]
    site = load(flags.model).calibrate(images, recurring_groups=flags.recurring_groups)
    site.save(output)
    print(f"Wrote {output}, calibrated on {site.scorer.verdict.calibration_size} images or groups")
    if site.set_aside or listed.exists():
        write_text(listed, as_csv(site.set_aside.table()))
        print(f"{listed} lists {counted(len(site.set_aside), 'merged or set-aside image[s]')}")
