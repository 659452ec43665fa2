"""Whether `fit_detector` ranks images as pytorch-ood does, on a PyTorch classifier's arrays.

  python -m benchmarks.detectors

The classifier is timm's ResNet-18, under a new last layer for CIFAR-10. It needs the extra `peers`.
"""

from typing import Any

import numpy as np
import timm
import torch
from pytorch_ood import detector as theirs
from scipy.stats import spearmanr
from sklearn.linear_model import LogisticRegression

from turing_jax import fit_detector
from turing_jax.data.datasets import open_source
from turing_jax.posthoc.detectors.vim import principal_dims
from turing_jax.report.tables import as_markdown
from turing_jax.runtime.process import run_command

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
        "mahalanobis": theirs.Mahalanobis(same),
        "relative_mahalanobis": theirs.RMD(same),
        "knn": theirs.KNN(same, k=10),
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
        "energy": theirs.EnergyBased(same).predict_logits(head(x)),
        "msp": theirs.MaxSoftmax(same).predict_logits(head(x)),
        "entropy": theirs.Entropy(same).predict_logits(head(x)),
        "react": react.predict_feature_maps(maps),
        "ash": theirs.ASH(same, of_maps, percentile=0.9).predict_feature_maps(maps),
        "scale": theirs.SCALE(same, of_maps, percentile=0.85).predict_feature_maps(maps),
        **{n: d.fit_features(train, labels).predict_features(x) for n, d in on_features.items()},
    }


@torch.no_grad()
def main() -> None:
    network = timm.create_model(
        "hf_hub:timm/resnet18.a1_in1k", pretrained=True, num_classes=0
    ).eval()

    def read(name: str, role: str, count: int) -> tuple[Any, Any]:
        found: Any = open_source(name).read(role)
        pixels = torch.tensor(found.images[:count]).permute(0, 3, 1, 2) / 64 - 2
        parts = (torch.nn.functional.interpolate(each, 48) for each in pixels.split(100))
        return torch.cat(list(map(network, parts))), torch.tensor(found.labels[:count]).long()

    train, labels = read("cifar10", "train", _TRAINING_IMAGES)
    x = torch.cat(
        [read(name, "test", _SCORED_IMAGES)[0] for name in ("cifar10", "cifar100", "svhn")]
    )
    layer = LogisticRegression(C=0.01, max_iter=500).fit(train, labels)
    weights, bias = (torch.tensor(np.float32(each)) for each in (layer.coef_.T, layer.intercept_))
    given = {"features": train, "logits": train @ weights + bias, "labels": labels}
    table = [["detector", f"Spearman, {len(x)} images"]]
    for name, expected in _peer_scores(train, labels, x, weights, bias).items():
        detector = fit_detector(name, **given, weights=weights, bias=bias)
        found = detector.score(features=x, logits=x @ weights + bias)
        table.append([name, f"{spearmanr(found, expected.numpy())[0]:.5f}"])
    print(as_markdown(table))


if __name__ == "__main__":
    run_command(main)
