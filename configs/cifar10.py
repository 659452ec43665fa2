"""The paper's TUrING recipe on CIFAR-10: ResNet-50 for 400 epochs. It needs an accelerator.

python -m turing_jax.main --config=cifar10 --workdir=runs/cifar10

The paper reports 94.9% accuracy and 0.946 AUROC against SVHN. We have not run it in full.
Table 1's other columns: --config.data.ood=svhn,cifar10_c,cifar100_c (6 GB to download).
"""

from turing_jax.config import Config, base_config


def get_config() -> Config:
    config = base_config()
    config.data.update(ood="svhn,cifar100", flip=True)
    return config
