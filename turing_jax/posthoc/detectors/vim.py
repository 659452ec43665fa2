"""Virtual-logit matching (Wang et al. 2022): energy plus the length outside a principal space."""

import jax.numpy as jnp
import numpy as np

from turing_jax.posthoc.detectors.base import Batch, Sampling, Scores, State
from turing_jax.posthoc.scores import energy


def principal_dims(dims: int) -> int:
    """The paper's 1,000 for wide features and 512 for others; half, where there are fewer."""
    return 1000 if dims > 1500 else 512 if dims >= 768 else dims // 2


class ViM(Sampling):
    needs = ("last_layer",)

    def keep(self, batch: Batch) -> np.ndarray:
        self.weights, self.bias = (batch["last_layer"][name] for name in ("weights", "bias"))
        return batch["last_layer"]["inputs"]

    def fitted(self) -> State:
        x = self.sample().astype(np.float64)
        origin = -self.bias @ np.linalg.pinv(self.weights.astype(np.float64))
        centred, dims = x - origin, x.shape[1]
        # A space that holds every image would leave nothing to scale by.
        kept = min(principal_dims(dims), len(x) // 2)
        residual = np.linalg.eigh(centred.T @ centred)[1][:, : dims - kept]
        length = np.linalg.norm(centred @ residual, axis=1).mean() + 1e-6
        alpha = abs((x @ self.weights + self.bias).max(-1).mean()) / length
        return {"origin": origin, "residual": alpha * residual}

    def score(self, state: State, batch: Batch) -> Scores:
        layer = batch["last_layer"]
        outside = (layer["inputs"] - state["origin"][None]) @ state["residual"]
        logits = layer["inputs"] @ layer["weights"] + layer["bias"][None]
        return jnp.linalg.norm(outside, axis=-1) + energy(logits)
