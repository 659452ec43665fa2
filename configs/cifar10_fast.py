"""A large-batch recipe that aims for 94% on CIFAR-10 in minutes on one GPU.

python -m turing_jax.main --config=cifar10_fast --workdir=runs/cifar10_fast

Neither its accuracy nor its time has been measured: it has not run on a GPU.
"""

from turing_jax.config import Config, load_config


def get_config() -> Config:
    config = load_config("cifar10")
    config.model.backbone = "resnet18"
    config.gp.length_scale = 6.0
    config.data.cutout = 8
    config.train.update(epochs=50, batch_size=512, learning_rate=0.4, schedule="linear", warmup=0.2)
    config.eval.batch_size = 1024
    return config
