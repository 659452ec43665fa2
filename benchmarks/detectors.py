"""Whether each detector ranks images as pytorch-ood's does, on the same features and logits.

  python -m benchmarks.detectors runs/dnn

The run is a finished `dnn` with an OOD set. It needs the extra `peers`.
"""

from pathlib import Path
from typing import Any

import jax
import numpy as np
import torch
from pytorch_ood import detector as theirs
from scipy.stats import spearmanr

from turing_jax.data.dataset import load_dataset
from turing_jax.data.ood import load_ood
from turing_jax.deploy.saved_model import load_contents
from turing_jax.experiment.run_folder import read_run
from turing_jax.posthoc.detectors import DETECTORS
from turing_jax.posthoc.detectors.base import Setup
from turing_jax.posthoc.detectors.vim import principal_dims
from turing_jax.report.tables import as_markdown
from turing_jax.runtime.devices import local_mesh
from turing_jax.runtime.process import Parser, run_command, tune
from turing_jax.scoring.inference import Pass
from turing_jax.scoring.network import Network

_TRAINING_IMAGES, _SCORED_IMAGES = 5000, 1000


@torch.no_grad()
def _peer_scores(train: Any, labels: Any, x: Any, weights: Any, bias: Any) -> dict[str, Any]:
    """With the papers' settings, where its defaults are others."""
    head = torch.nn.Linear(*weights.shape)
    head.weight.data, head.bias.data = weights.T, bias
    same, unit = torch.nn.Identity(), torch.nn.functional.normalize
    of_maps = torch.nn.Sequential(torch.nn.Flatten(), head)
    train_maps, maps = train[..., None, None], x[..., None, None]
    on_features = {
        "relative_mahalanobis": theirs.RMD(same),
        "vim": theirs.ViM(same, principal_dims(x.shape[1]), weights.T, bias),
        "she": theirs.SHE(same, head),
        "nnguide": theirs.NNGuide(same, head, k=10),
        "fdbd": theirs.fDBD(same, head),
    }
    react = theirs.ReAct(same, of_maps).fit_feature_maps(train_maps, labels)
    on_sphere = theirs.Mahalanobis(same).fit_features(unit(train), labels)
    return {
        "max_logit": theirs.MaxLogit(same).predict_logits(head(x)),
        "gen": theirs.GEN(same, M=100).predict_logits(head(x)),
        "kl_matching": theirs.KLMatching(same).fit_logits(head(train)).predict_logits(head(x)),
        "unit_mahalanobis": on_sphere.predict_features(unit(x)),
        "react": react.predict_feature_maps(maps),
        "ash": theirs.ASH(same, of_maps, percentile=0.9).predict_feature_maps(maps),
        "scale": theirs.SCALE(same, of_maps, percentile=0.85).predict_feature_maps(maps),
        **{n: d.fit_features(train, labels).predict_features(x) for n, d in on_features.items()},
    }


def main() -> None:
    parser = Parser("benchmarks.detectors", __doc__)
    parser.add_argument("run", type=Path)
    folder = parser.parse_args().run
    tune(device_per_core=True)
    config, network = read_run(folder)[0], load_contents(folder).scorer.head
    assert isinstance(network, Network)
    dataset, run = load_dataset(config), Pass(network, ["features"], 64, local_mesh())
    sets = [dataset.test.images, *(p[0].load().images for p in load_ood(config, dataset).values())]
    x = np.concatenate([run(each.select(slice(_SCORED_IMAGES)))["features"] for each in sets])
    train = run(dataset.train.images.select(slice(_TRAINING_IMAGES)))["features"]
    labels, layer = dataset.train.labels[:_TRAINING_IMAGES], network.last_layer()

    def head(features: Any) -> Any:
        return features @ layer["weights"] + layer["bias"]

    def batch(features: np.ndarray) -> dict[str, Any]:
        last = layer | {"inputs": features}
        return {"features": features, "logits": head(features), "last_layer": last, "head": head}

    tensors = map(torch.tensor, (train, labels, x, layer["weights"], layer["bias"]))
    table = [["detector", f"Spearman, {len(x)} images"]]
    for name, expected in _peer_scores(*tensors).items():
        detector = DETECTORS[name](Setup(len(dataset.class_names), neighbours=10))
        detector.add(batch(train) | {"labels": labels, "sampled": labels >= 0})
        found = detector.score(jax.tree.map(np.float32, detector.fitted()), batch(x))
        table.append([name, f"{spearmanr(found, expected.numpy())[0]:.5f}"])
    print(as_markdown(table))


if __name__ == "__main__":
    run_command(main)
