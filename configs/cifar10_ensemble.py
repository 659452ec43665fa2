"""Five plain networks on CIFAR-10, each with the paper's recipe. It needs an accelerator.

python -m turing_jax.main --config=cifar10_ensemble --workdir=runs/cifar10_ensemble

The paper reports no ensemble on CIFAR. We have not run it in full.
"""

from turing_jax.config import Config, load_config


def get_config() -> Config:
    config = load_config("cifar10")
    config.method = "ensemble"
    config.train.epochs = 200
    return config
