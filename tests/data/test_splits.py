import numpy as np
import pytest

from tests.helpers import digits, tiny
from turing_jax.data import splits
from turing_jax.data.dataset import load_dataset, load_ood
from turing_jax.serialization.legacy.runs import dataset_by_format


def test_the_holdout_is_disjoint_and_follows_the_seed():
    first, second = (load_dataset(tiny({"seed": seed})) for seed in (0, 1))
    rows = np.r_[first.train.images.rows, first.holdout.images.rows]
    assert sorted(rows) == [*range(len(digits("train")[1]))]
    assert first.digest != second.digest
    assert first.digest == load_dataset(tiny({"seed": 1, "data.split_seed": 0})).digest


def test_left_out_classes_become_an_ood_set():
    config = tiny({"data.classes": "2,5", "data.ood": "unseen_classes"})
    dataset, (pixels, labels) = load_dataset(config), digits()
    np.testing.assert_array_equal(
        dataset.test.images[dataset.test.labels == 1], pixels[labels == 5]
    )
    (part,) = load_ood(config, dataset)["unseen_classes"]
    np.testing.assert_array_equal(part.load().images[:], pixels[~np.isin(labels, [2, 5])])


def test_imbalance_is_appendix_b1s():
    labels = np.repeat(np.arange(100), 100)
    for severity, touched in ((1.0, 50), (0.2, 10), (0.0, 0)):
        shares = splits.imbalance_shares(100, severity)
        train, test = (np.bincount(labels[splits.thin(labels, s, 0)]).tolist() for s in shares)
        assert train == [20] * touched + [100] * (100 - touched)
        assert test == [100] * touched + [10] * touched + [100] * (100 - 2 * touched)
    halved = load_dataset(tiny({"data.removal": 0.5}))
    assert len(halved.test) == pytest.approx(len(digits()[1]) / 2, abs=4)


def test_a_training_subset_follows_the_splits_seed_and_the_test_subset_does_not():
    def rows(seed, split_seed=-1, load=load_dataset):
        limits = {"data.train_limit": 200, "data.test_limit": 50}
        config = tiny(limits | {"seed": seed, "data.split_seed": split_seed})
        dataset = load(config)
        return set((dataset.train + dataset.holdout).hashes), set(dataset.test.hashes)

    assert len(rows(0)[0] & rows(1)[0]) < 100 and rows(0)[1] == rows(1)[1]
    assert rows(1, split_seed=0) == rows(0) == rows(1, load=lambda c: dataset_by_format(c, None, 4))
