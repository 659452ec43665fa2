"""The whole job on data that ships with scikit-learn: digits 0 to 6, in about a minute on a CPU.

python -m turing_jax.main --config=digits
"""

from turing_jax.config import Config, base_config


def get_config() -> Config:
    config = base_config()
    config.model.backbone = "resnet14"
    config.gp.length_scale = 6.0
    config.data.update(name="digits", ood="digits_unseen,photo_patches", holdout=0.2)
    config.data.update(crop=0, cutout=0)
    config.train.update(epochs=10, batch_size=32, learning_rate=0.1, schedule="linear", warmup=0.15)
    return config
