"""A published classifier as it is, with every detector and a verdict fitted on it.

turing train imagenet_lists/ runs/r50 --config=pretrained
turing train imagenet_lists/ runs/vit --config=pretrained --config.model.backbone=vit_b16

Nothing is trained. docs/your-classifier.md has the rest. We have not run it on ImageNet.
"""

from turing_jax.config import Config, base_config


def get_config() -> Config:
    config = base_config()
    config.method = "pretrained"
    config.model.update(backbone="resnet50", stem="imagenet", pretrained="auto", freeze=True)
    config.data.update(name="", crop=0, cutout=0, train_limit=50_000)
    config.posthoc.detectors = "all"
    config.eval.batch_size = 32
    return config
