"""Your own images, in class folders, on a pretrained ResNet-18. See docs/own-images.md.

python -m turing_jax.main --config=folder --config.data.name=pets/ --workdir=runs/pets
"""

from turing_jax.config import Config, base_config


def get_config() -> Config:
    config = base_config()
    config.model.update(backbone="resnet18", stem="imagenet", pretrained="timm/resnet18.a1_in1k")
    config.model.freeze = True
    # Its middle blocks tell classes apart better than its last, and their maxima are mostly noise.
    config.exits.update(positions="4,5,6,7", last_head="linear", grid=0, vote=True)
    config.gp.length_scale = 6.0
    config.data.update(name="", image_size=224, holdout=0.2, crop=0, cutout=0)
    config.train.update(epochs=6, batch_size=16, schedule="cosine", warmup=0.1)
    config.train.update(optimizer="adam", learning_rate=0.005)
    config.train.backbone_rate = 0.1  # for model.freeze=false
    config.eval.batch_size = 32
    return config
