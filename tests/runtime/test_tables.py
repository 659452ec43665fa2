import gc

import numpy as np
import pytest

import turing_jax
from turing_jax.config import base_config, override
from turing_jax.data.dataset import load_dataset
from turing_jax.data.readers import Vectors
from turing_jax.data.samples import Images
from turing_jax.runtime import tables


@pytest.fixture
def on_disk(monkeypatch):
    monkeypatch.setattr(tables, "_MOST_BYTES_IN_MEMORY", 0)
    monkeypatch.setattr(tables, "_NUMBERS_AT_ONCE", 100)


def test_a_table_on_disk_reads_as_the_array_that_was_written(on_disk):
    rng = np.random.default_rng(0)
    values, order = rng.standard_normal((50, 7), np.float32), rng.permutation(50)
    table = tables.empty_table(*values.shape)
    table[order] = values[order]
    table[10:20] = values[10:20] = np.ones((10, 7))
    view = tables.selected(tables.selected(table, order), slice(5, None, 2))
    del table
    gc.collect()
    pieces = list(tables.in_pieces(view))
    assert [len(piece) for _, piece in pieces] == [14, 9]
    for rows, piece in pieces:
        np.testing.assert_array_equal(piece, values[order][5::2][rows])


def test_a_model_is_the_same_whether_or_not_its_table_fits_in_memory(request):
    rng, labels = np.random.default_rng(0), np.arange(300) % 12
    exits = [
        rng.standard_normal((12, 40))[labels] + 2 * rng.standard_normal((300, 40)) for _ in range(2)
    ]

    def verdicts():
        model = turing_jax.fit_features(exits, labels, {"solved.exact_up_to": 100})
        return model.predict([x[:50] + 1 for x in exits], coverage=0.9)

    expected = verdicts()
    request.getfixturevalue("on_disk")
    found = verdicts()
    for name in ("p_value", "probabilities", "candidates"):
        np.testing.assert_array_equal(getattr(found, name), getattr(expected, name))


def test_rows_of_a_file_outlive_it(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (9, 4, 5, 3), np.uint8)
    np.save(tmp_path / "x.npy", pixels)
    with (tmp_path / "x.npy").open("rb") as file:
        table = tables.DiskTable(file, pixels.shape)
    (tmp_path / "x.npy").unlink()
    for rows in (3, -1, slice(2, None, 3), np.array([[8, 0], [1, 1]]), np.arange(0)):
        np.testing.assert_array_equal(table[rows], pixels[rows])
    with pytest.raises(IndexError):
        table[9]


def test_solving_never_reads_a_large_table_whole(on_disk, monkeypatch):
    rng, labels, read = np.random.default_rng(0), np.arange(900) % 3, []
    x, item = (
        rng.standard_normal((3, 40))[labels] + rng.standard_normal((900, 40)),
        Images.__getitem__,
    )
    scorer = turing_jax.fit_features(x[:30], labels[:30]).scorer
    config = override(base_config(), {"method": "solved", "solved.exact_up_to": 100})
    dataset = load_dataset(config, Vectors.source(x, labels))
    for name in (
        "heads.regression._AT_ONCE",
        "posthoc.neighbours._AT_ONCE",
        "calibration.outliers._MOST_COMPARED",
    ):
        monkeypatch.setattr(f"turing_jax.{name}", 64)
    monkeypatch.setattr(tables, "_NUMBERS_AT_ONCE", 400)
    monkeypatch.setattr(Images, "__getitem__", lambda *a: read.append(len(item(*a))) or item(*a))
    _, left_out = scorer.fit(dataset, config, lambda samples, _: samples.images)
    assert (left_out.head.prediction == labels).mean() > 0.95 and max(read) < 200
