"""The paper's recipe for a plain network, five at once, on CIFAR-10 (Appendix B.3). It needs an accelerator.

python -m turing_jax.main --config=cifar10_ensemble --workdir=runs/cifar10_ensemble

The paper reports no ensemble on CIFAR. We have not run it in full.
"""

from turing_jax.config import Config, load_config


def get_config() -> Config:
    config = load_config("cifar10")
    config.method = "ensemble"
    config.train.epochs = 200
    return config
