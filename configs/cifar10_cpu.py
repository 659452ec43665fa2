"""CIFAR-10 on a laptop: ResNet-14 for 6 epochs. Results: docs/results.md.

python -m turing_jax.main --config=cifar10_cpu --workdir=runs/cifar10_cpu
"""

from turing_jax.config import Config, base_config


def get_config() -> Config:
    config = base_config()
    config.model.backbone = "resnet14"
    # At the default of 1 the heads need more than six epochs to get going.
    config.gp.length_scale = 6.0
    config.data.update(ood="svhn,cifar100", flip=True, crop=1, cutout=0)
    config.train.update(epochs=6, batch_size=64, learning_rate=0.15, schedule="linear", warmup=0.15)
    return config
