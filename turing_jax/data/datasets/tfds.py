"""Any image classification set of TensorFlow Datasets, which is imported only here."""

import functools
import os
from typing import Any

import numpy as np

from turing_jax.data.arrays import as_pixels
from turing_jax.data.images.preprocess import Preprocessing
from turing_jax.data.samples import ClassName, Images, Samples, Source
from turing_jax.errors import TuringError
from turing_jax.runtime.storage import data_folder


def _prepared(name: str) -> Any:
    advice = "pip install 'turing-jax[tfds]' brings TFDS and TensorFlow"
    try:
        import tensorflow_datasets as tfds

        folder = os.environ.get("TFDS_DATA_DIR") or data_folder() / "tfds"
        builder = tfds.builder(name, data_dir=folder)
        if not builder.is_prepared():
            builder.download_and_prepare(file_format="array_record")
    except ImportError as error:
        raise TuringError(
            f"tfds:{name} needs {error.name or 'a missing package'}; {advice}"
        ) from error
    except Exception as error:  # TFDS has no common base for its errors.
        cause = str(error).strip().splitlines()[0]
        raise TuringError(f"TFDS could not prepare {name} in {folder}: {cause}") from error
    return builder


def tfds_source(name: str, resizing: Preprocessing | None) -> Source:
    """Images of differing sizes are resized as they are read."""
    builder = functools.cache(lambda: _prepared(name))

    def keys() -> tuple[str, str]:
        image, label = builder().info.supervised_keys or ("image", "label")
        features = builder().info.features
        if image not in features or label not in features or not hasattr(features[label], "names"):
            raise TuringError(f"tfds:{name} is not an image classification set")
        return image, label

    def read(split: str) -> Samples | None:
        splits = builder().info.splits
        validation = next((key for key in ("validation", "val") if key in splits), None)
        # Without a test split the validation split tests, and the hold-out comes from training.
        roles = {"val": validation, "test": "test"} if "test" in splits else {"test": validation}
        key = (roles | {"train": "train"}).get(split)
        if key is None or key not in splits:
            return None
        (image, label), images, labels, sizes = keys(), [], [], []
        varying = None in builder().info.features[image].shape
        if varying and resizing is None:
            raise TuringError(f"the images of tfds:{name} vary in size; set data.image_size")
        if builder().info.file_format.value == "tfrecord":
            examples = builder().as_dataset(split=key).as_numpy_iterator()
        else:
            examples = builder().as_data_source(split=key)
        for example in examples:
            pixels = as_pixels(example[image][None], f"tfds:{name}")[0]
            images.append(resizing(pixels) if varying and resizing else pixels)
            labels.append(example[label])
            sizes.append(pixels.shape[:2])
        # TFDS marks a withheld label with -1.
        return Samples(
            Images(np.stack(images)),
            np.array(labels, np.int64) if min(labels) >= 0 else None,
            sizes=np.array(sizes) if varying else None,
        )

    def class_names() -> list[ClassName]:
        return list(builder().info.features[keys()[1]].names)

    return Source(read, class_names)
