"""How far our ViTs' embeddings are from those of transformers.

python -m benchmarks.embeddings
"""

import numpy as np
import torch
from sklearn.datasets import load_sample_images
from transformers import AutoModel

from turing_jax.config import load_config, override
from turing_jax.data.readers import Pictures
from turing_jax.data.samples import Images
from turing_jax.heads.encoders import FrozenBackbone
from turing_jax.heads.forward import BatchedForward
from turing_jax.heads.scorer import Description
from turing_jax.models.backbones import BACKBONES, load_weights
from turing_jax.runtime.devices import local_mesh
from turing_jax.runtime.process import run_command


@torch.inference_mode()
def largest_difference(name: str, side: int) -> float:
    """Over two photos, all four exits, the class token and the patches' mean."""
    row, config = BACKBONES[name], override(load_config("photos"), {"model.backbone": name})
    reader = Pictures((side, side, 3), "bicubic")
    description = Description(config, [0], reader, row.mean, row.std)
    pixels = np.stack(list(map(reader, load_sample_images().images)))
    embedder = FrozenBackbone(description)
    load_weights(config, [embedder.backbone])
    ours = BatchedForward(embedder, ["embedding"], 2, local_mesh(1))(Images(pixels))["embedding"]

    model = AutoModel.from_pretrained(row.repository).eval()
    x = torch.tensor((pixels / 255 - row.mean) / row.std).float().permute(0, 3, 1, 2)
    model = getattr(model, "vision_model", model)
    options = {} if name.startswith("dinov2") else {"interpolate_pos_encoding": True}
    states = model(x, output_hidden_states=True, **options).hidden_states

    def pooled(tokens: torch.Tensor) -> list[torch.Tensor]:
        if name.startswith("siglip"):
            tokens = model.post_layernorm(tokens)
            return [tokens.mean(1), model.head(tokens)]
        tokens = model.layernorm(tokens)
        return [tokens[:, 0], tokens[:, 1:].mean(1)]

    theirs = torch.cat([part for block in (3, 6, 9, 12) for part in pooled(states[block])], 1)
    return float(np.abs(ours - theirs.numpy()).max())


def main() -> None:
    for name in ("dinov2_small", "dinov2_base", "vit_b16", "siglip2_base"):
        for side in (224, 112):
            print(f"{name} at {side} pixels: {largest_difference(name, side):.1e}", flush=True)


if __name__ == "__main__":
    run_command(main)
