"""The paper's recipe for SNGP on CIFAR-10 (Appendix B.3). It needs an accelerator.

python -m turing_jax.main --config=cifar10_sngp --workdir=runs/cifar10_sngp

The paper reports 95.0% accuracy and 0.976 AUROC against SVHN. We have not run it in full.
"""

from turing_jax.config import Config, load_config


def get_config() -> Config:
    config = load_config("cifar10")
    config.method = "sngp"
    config.train.epochs = 200
    return config
