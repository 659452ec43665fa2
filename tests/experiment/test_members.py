import shutil

import numpy as np
import pytest
from scipy.special import softmax
from scipy.stats import entropy

import turing_jax
from tests.helpers import digits, tiny
from turing_jax import TuringError, experiment
from turing_jax.data.dataset import load_dataset
from turing_jax.serialization.saved_model import load_state


def test_an_ensemble_of_finished_runs(tmp_path, tiny_run):
    members, probabilities = [tmp_path / "a", tmp_path / "b"], []
    configs = [tiny({"method": "dnn", "seed": seed, "data.holdout": 0.4}) for seed in (0, 1)]
    for config, path in zip(configs, members, strict=True):
        experiment.run(config, path)
        probabilities.append(softmax(load_state(path).scorer(digits()[0])["logits"], axis=-1))
    settings = {"method": "ensemble", "ensemble.members": members, "data.holdout": 0.4}
    figures = experiment.run(tiny(settings), tmp_path / "both")
    found = turing_jax.load(tmp_path / "both").scores(digits()[0])["ensemble"]
    np.testing.assert_allclose(found, entropy(np.mean(probabilities, 0), axis=-1), atol=1e-4)
    unseen = np.intersect1d(*(load_dataset(config).holdout.images.rows for config in configs))
    assert figures["verdict"]["calibration_images"] == -(-len(unseen) // 2)
    assert not (tmp_path / "both/checkpoints").exists()
    with pytest.raises(TuringError, match="is a turing run"):
        experiment.run(
            tiny(settings | {"ensemble.members": [members[0], tiny_run]}), tmp_path / "x"
        )

    shutil.rmtree(members[1])
    experiment.run(tiny({"method": "dnn", "seed": 2, "data.holdout": 0.4}), members[1])
    assert experiment.run(tiny(settings), tmp_path / "both")["nll"] != figures["nll"]
