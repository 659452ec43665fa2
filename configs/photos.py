"""Your own photos: exits solved on a frozen DINOv2, with nothing to tune. Results: docs/photos.md.

turing train pets/ runs/pets
python -m turing_jax.main --config=photos --config.data.name=pets/ --workdir=runs/pets
"""

from turing_jax.config import Config, base_config


def get_config() -> Config:
    config = base_config()
    config.method = "solved"
    config.model.update(backbone="dinov2_small", pretrained="auto", freeze=True)
    config.data.update(name="", image_size=224, resize="bicubic", crop=0, cutout=0)
    config.eval.batch_size = 32
    return config
