"""`photos` on SigLIP 2 base: better at unseen classes, and slower. Results: docs/photos.md.

turing train pets/ runs/pets --config=photos_large
"""

from turing_jax.config import Config, load_config


def get_config() -> Config:
    config = load_config("photos")
    config.model.backbone = "siglip2_base"
    config.data.update(framing="stretch", resize="bilinear")  # as in its pretraining
    return config
