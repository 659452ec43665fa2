"""DINOv2-small in transformers: the backbone alone, and the plain recipe from files to verdicts."""

import numpy as np
import torch
from PIL import Image
from transformers import Dinov2Config, Dinov2Model

from benchmarks.plain_recipe import PlainRecipe
from benchmarks.torch_twin import DEVICE, at_its_fastest
from benchmarks.workers import Job

_MOMENTS = [[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]
_BATCH = 8 if DEVICE == "cpu" else 32


def class_tokens(model: torch.nn.Module, pixels: np.ndarray) -> np.ndarray:
    mean, std = torch.tensor(_MOMENTS, device=DEVICE)
    x = ((torch.from_numpy(pixels).to(DEVICE) / 255 - mean) / std).permute(0, 3, 1, 2)
    with torch.inference_mode():
        parts = x.to(model.dtype).split(_BATCH)
        tokens = [model(part).last_hidden_state[:, 0].clone() for part in parts]
        return torch.cat(tokens).float().cpu().numpy()


def many(paths: list[str], dtype: str) -> Job:
    """The weights are random, and made for 224 pixels so that no call interpolates positions."""
    layout = Dinov2Config(hidden_size=384, num_attention_heads=6, image_size=224, patch_size=14)
    model = at_its_fastest(Dinov2Model(layout).eval().to(DEVICE, getattr(torch, dtype)))
    rng = np.random.default_rng(0)
    recipe = PlainRecipe(rng.standard_normal((600, 384)), np.arange(600) % 6)
    noise = rng.integers(0, 256, (len(paths), 224, 224, 3), np.uint8)

    def files() -> None:
        pictures = (Image.open(path).convert("RGB").resize((224, 224)) for path in paths)
        tokens = class_tokens(model, np.stack([np.asarray(picture) for picture in pictures]))
        recipe.classifier.predict(tokens)
        recipe.neighbours.kneighbors(tokens)

    calls = {"pixels": lambda: class_tokens(model, noise), "JPEGs": files}
    return Job(calls, {"library": f"torch {torch.__version__}, {dtype}"})
