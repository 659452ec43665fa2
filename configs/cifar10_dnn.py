"""The paper's recipe for a plain network on CIFAR-10 (Appendix B.3). It needs an accelerator.

python -m turing_jax.main --config=cifar10_dnn --workdir=runs/cifar10_dnn

The paper reports 95.5% accuracy and 0.927 AUROC against SVHN. We have not run it in full.
"""

from turing_jax.config import Config, load_config


def get_config() -> Config:
    config = load_config("cifar10")
    config.method = "dnn"
    config.train.epochs = 200
    return config
