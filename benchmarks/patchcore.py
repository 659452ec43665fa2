"""anomalib's PatchCore with its defaults, for `benchmarks.inspection`.

It imports nothing of ours, so that anomalib can have an environment of its own. Standard input has
the training and the test files as JSON, and the argument names the .npz file to write.
"""

import json
import sys

import numpy as np
import torch
from anomalib.data.utils import read_image
from anomalib.models import Patchcore


def main() -> None:
    torch.manual_seed(0)
    np.random.seed(0)
    (train, test), module = json.load(sys.stdin), Patchcore()

    def forward(path: str) -> torch.Tensor:
        return module.model(module.pre_processor.transform(read_image(path, as_tensor=True))[None])

    module.model.train()  # which stores the patches; its backbone stays in evaluation mode
    module.model.feature_extractor.eval()
    for path in train:
        forward(path)
    module.fit()
    module.model.eval()
    found = list(map(forward, test))
    scores = [each.pred_score.item() for each in found]
    np.savez(sys.argv[1], scores, [each.anomaly_map[0, 0].numpy() for each in found])


if __name__ == "__main__":
    main()
