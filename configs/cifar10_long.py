"""CIFAR-10 in an afternoon on a CPU: ResNet-20 for 30 epochs, with every score and shift.

python -m turing_jax.main --config=cifar10_long --workdir=runs/long

The exits are as the paper's text has them. docs/results.md has the comparison that it is for.
"""

from turing_jax.config import Config, load_config


def get_config() -> Config:
    config = load_config("cifar10")
    config.model.backbone = "resnet20"
    config.data.update(shifts="all", split_seed=0, crop=4, cutout=0)
    config.train.update(epochs=30, batch_size=64, learning_rate=0.1, schedule="linear", warmup=0.1)
    config.posthoc.detectors = "all"
    return config
