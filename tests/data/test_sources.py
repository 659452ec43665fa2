import gzip
import io

import numpy as np
import pytest
import scipy.io
from PIL import Image

from tests.helpers import noise, tiny
from turing_jax import TuringError
from turing_jax.data.dataset import load_dataset, load_ood
from turing_jax.data.datasets import open_source
from turing_jax.data.datasets.public import CORRUPTIONS
from turing_jax.data.ood import SHIFTS, shifted

PIXELS, LABELS = noise(10, (32, 32, 3)), np.arange(10, dtype=np.uint8)


def assert_reads(name, pixels=PIXELS):
    found = open_source(name, None).read("test")
    np.testing.assert_array_equal(found.images[:], pixels)
    np.testing.assert_array_equal(found.labels, LABELS)


@pytest.mark.parametrize(
    ("name", "file", "labels"),
    [
        ("cifar10", "cifar-10-batches-bin/test_batch.bin", [LABELS]),
        ("cifar100", "cifar-100-binary/test.bin", [0 * LABELS, LABELS]),
    ],
)
def test_cifar(name, file, labels, data):
    (data / file).parent.mkdir()
    planes = [PIXELS[..., channel].reshape(10, -1) for channel in range(3)]
    np.column_stack([*labels, *planes]).tofile(data / file)
    assert_reads(name)
    (data / file).write_bytes((data / file).read_bytes()[:-5])
    with pytest.raises(TuringError, match="bin is damaged or incomplete"):
        assert_reads(name)


def test_svhns_label_10_is_the_digit_0(data):
    labels = np.where(LABELS == 0, 10, LABELS)[:, None]
    scipy.io.savemat(data / "test_32x32.mat", {"X": np.moveaxis(PIXELS, 0, -1), "y": labels})
    assert_reads("svhn")


@pytest.mark.parametrize("name", ["mnist", "fashion_mnist"])
def test_idx(name, data):
    (data / name).mkdir()
    for kind, array in (("images-idx3", PIXELS[..., 0]), ("labels-idx1", LABELS)):
        header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
        (data / name / f"t10k-{kind}-ubyte.gz").write_bytes(gzip.compress(header + array.tobytes()))
    assert_reads(name, PIXELS[..., :1])


def test_organ_planes_keep_their_labels_as_ood_sets(data):
    arrays = {"images": PIXELS[..., 0], "labels": LABELS[:, None]}
    for name in ("organamnist", "organcmnist"):
        splits = {f"{s}_{k}": v for s in ("train", "val", "test") for k, v in arrays.items()}
        np.savez(
            data / name,
            **splits | {f"{s}_images": noise(10, (32, 32), 1) for s in ("train", "val")},
        )
    assert_reads("organcmnist", PIXELS[..., :1])
    config = tiny({"data.name": "organamnist", "data.ood": "organcmnist"})
    dataset = load_dataset(config)
    assert (len(dataset.train), len(dataset.holdout)) == (10, 10)
    np.testing.assert_array_equal(
        load_ood(config, dataset)["organcmnist"][0].samples.labels, LABELS
    )


def test_cifar_c_is_memory_mapped_by_corruption_and_severity(data):
    (data / "CIFAR-10-C").mkdir()
    for name in [*CORRUPTIONS, "spatter"]:
        np.save(data / "CIFAR-10-C" / name, PIXELS)
    config = tiny({"data.ood": "cifar10_c,cifar10_c:spatter:4"})
    sets = load_ood(config, load_dataset(config))
    assert len(sets["cifar10_c"]) == 75
    (part,) = sets["cifar10_c:spatter:4"]
    assert isinstance(part.samples.images.pixels, np.memmap)
    np.testing.assert_array_equal(part.samples.images.pixels, PIXELS[6:8])


def test_a_set_prepared_by_tfds(data):
    import tensorflow_datasets as tfds

    def png(pixels):
        Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
        return file.getvalue()

    class TenSquares(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            label = tfds.features.ClassLabel(names=list("abcdefghij"))
            features = tfds.features.FeaturesDict({"picture": tfds.features.Image(), "kind": label})
            return tfds.core.DatasetInfo(
                builder=self,
                features=features,
                supervised_keys=("picture", "kind"),
                disable_shuffling=True,
            )

        def _split_generators(self, _):
            return {
                "train": self._generate_examples(~PIXELS),
                "test": self._generate_examples(PIXELS),
            }

        def _generate_examples(self, pixels):
            return ((i, {"picture": png(pixels[i]), "kind": i}) for i in range(10))

    with pytest.raises(TuringError, match="vary in size; set data.image_size"):
        load_dataset(tiny({"data.name": "tfds:ten_squares"}))
    dataset = load_dataset(tiny({"data.name": "tfds:ten_squares", "data.image_size": 32}))
    assert list(data.glob("tfds/ten_squares/1.0.0/*array_record*"))
    assert dataset.class_names == list("abcdefghij")
    np.testing.assert_array_equal(dataset.test.images[:], PIXELS[dataset.test.labels])


@pytest.mark.parametrize("name", SHIFTS)
@pytest.mark.parametrize("channels", [1, 3])
def test_shifts_grow_with_severity_and_repeat(name, channels):
    pixels = open_source("photo_patches", None).read("test").images[:][::20, :, :, :channels]
    changes = [np.abs(shifted(pixels, name, s) - pixels.astype(int)).mean() for s in range(1, 6)]
    assert changes[0] > 0 and changes[0] < changes[2] < changes[4]
    np.testing.assert_array_equal(shifted(pixels, name, 3), shifted(pixels, name, 3))
