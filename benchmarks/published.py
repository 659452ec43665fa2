"""Published classifiers beside timm and transformers, from files to logits.

  python -m benchmarks.published waste/test

It takes 50 of the folder's JPEG files, and needs the extra `peers`.
"""

import tempfile
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image
from transformers import AutoModelForImageClassification, ViTImageProcessorPil

import turing_jax
from turing_jax.models.backbones import BACKBONES
from turing_jax.runtime.process import Parser, run_command, tune

_FILES = 50


@torch.inference_mode()
def _their_logits(repository: str, paths: list[Path]) -> np.ndarray:
    pictures = [Image.open(path).convert("RGB") for path in paths]
    if repository.startswith("timm/"):
        model = timm.create_model(f"hf_hub:{repository}", pretrained=True).eval()
        prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
        return model(torch.stack(list(map(prepare, pictures)))).numpy()
    given = ViTImageProcessorPil.from_pretrained(repository)(pictures, return_tensors="pt")
    return AutoModelForImageClassification.from_pretrained(repository)(**given).logits.numpy()


def _of_many_sizes(files: list[Path], folder: Path) -> list[Path]:
    """Every other one is saved anew, from 150 to 1,400 pixels a side."""
    sizes = np.random.default_rng(0).integers(150, 1400, (len(files), 2)).tolist()
    for at in range(0, len(files), 2):
        Image.open(files[at]).resize(sizes[at]).save(path := folder / f"{at}.jpg")
        files[at] = path
    return files


def main() -> None:
    parser = Parser("benchmarks.published", __doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--backbones", nargs="+", default=["resnet18", "resnet50", "vit_b16"])
    flags = parser.parse_args()
    tune(device_per_core=True)
    files = sorted(flags.folder.rglob("*.jpg"))
    with tempfile.TemporaryDirectory() as folder:
        paths = _of_many_sizes(files[:: len(files) // _FILES][:_FILES], Path(folder))
        for name in flags.backbones:
            # The labels only serve the verdict, which is not compared.
            settings = {"model.backbone": name, "posthoc.detectors": "", "eval.batch_size": 4}
            model = turing_jax.fit(paths[:24], np.arange(24) % 2, settings, config="pretrained")
            ours, theirs = (
                model.outputs(paths)["logits"],
                _their_logits(BACKBONES[name].repository, paths),
            )
            gap = abs(ours - theirs).max()
            print(f"{name}: on {len(paths)} files, logits differ by at most {gap:.1e}", flush=True)


if __name__ == "__main__":
    run_command(main)
