"""The paper's three-arm spiral, with exits on the first two layers of an MLP (Appendix B.4).

python -m turing_jax.main --config=spiral

Figure 6 sets this beside an ensemble: python -m launch.paper figure6
"""

from turing_jax.config import Config, base_config


def get_config() -> Config:
    config = base_config()
    config.model.backbone = "mlp"
    config.exits.update(positions="0,1", head="linear", last_head="linear")
    config.data.update(name="spiral", crop=0, cutout=0)
    config.train.update(epochs=800, optimizer="adam", learning_rate=1e-3, weight_decay=0.0)
    config.train.milestones = ""
    return config
