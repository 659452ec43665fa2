"""The paper's TUrING recipe on CIFAR-100: ResNet-50 for 400 epochs. It needs an accelerator.

python -m turing_jax.main --config=cifar100 --workdir=runs/cifar100

The paper reports 78.4% accuracy and 0.955 AUROC against SVHN. We have not run it in full.
"""

from turing_jax.config import Config, base_config


def get_config() -> Config:
    config = base_config()
    config.data.update(name="cifar100", ood="svhn,cifar10", flip=True)
    return config
