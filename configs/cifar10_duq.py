"""The paper's recipe for DUQ on CIFAR-10 (Appendix B.3). It needs an accelerator.

python -m turing_jax.main --config=cifar10_duq --workdir=runs/cifar10_duq

The paper reports 88.9% accuracy and 0.829 AUROC against SVHN. We have not run it in full.
"""

from turing_jax.config import Config, load_config


def get_config() -> Config:
    config = load_config("cifar10")
    config.method = "duq"
    config.train.update(epochs=600, learning_rate=0.05, milestones="0.5,0.625,0.75,0.875")
    return config
