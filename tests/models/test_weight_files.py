"""Pretrained weights: their revision, and the normalisation that their publisher states."""

import json

import huggingface_hub
import pytest
from safetensors.numpy import save_file

import turing_jax
from tests.helpers import digits, vit_weights
from turing_jax import TuringError
from turing_jax.config import load_config, override
from turing_jax.models.backbones import BACKBONES, moments_of
from turing_jax.models.weights import PINS, find_weights

STATED = (0.1, 0.2, 0.3), (0.4, 0.5, 0.6)
TRANSFORMERS = dict(zip(("image_mean", "image_std"), STATED, strict=True))
TIMM = {"pretrained_cfg": dict(zip(("mean", "std"), STATED, strict=True))}


def test_the_normalisation_is_the_publishers_or_is_asked_for(tmp_path):
    (tmp_path / "model.safetensors").touch()
    settings = {"model.backbone": "vit_b16", "model.pretrained": tmp_path / "model.safetensors"}
    config = override(load_config("photos"), settings)
    with pytest.raises(TuringError, match="set model.mean and model.std"):
        moments_of(config, "unknown")
    assert moments_of(config, PINS["google/vit-base-patch16-224"][1]) == ((0.5,) * 3,) * 2
    assert (
        moments_of(override(config, {"model.mean": STATED[0], "model.std": STATED[1]}), "")
        == STATED
    )
    for name, content in {"preprocessor_config.json": TRANSFORMERS, "config.json": TIMM}.items():
        (tmp_path / name).write_text(json.dumps(content))
        assert moments_of(config, "unknown") == STATED
        (tmp_path / name).unlink()


def test_a_revision_is_pinned_or_given_and_recorded(small_vit, tmp_path, monkeypatch):
    commit, asked = tmp_path / ("c" * 40), []
    commit.mkdir()
    fine_tuned = {f"dinov2.{name}": values for name, values in vit_weights().items()}
    fine_tuned["classifier.bias"] = fine_tuned["dinov2.layernorm.bias"].copy()
    save_file(fine_tuned, commit / "model.safetensors")
    (commit / "preprocessor_config.json").write_text(json.dumps(TRANSFORMERS))

    def download(repository, file, revision):
        asked.append((repository, revision))
        if not (commit / file).exists():
            raise huggingface_hub.errors.EntryNotFoundError(file)
        return commit / file

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_, **__: None)
    find_weights(shipped := BACKBONES["dinov2_small"].repository)
    assert asked == [(shipped, PINS[shipped][0])]
    settings = small_vit | {"model.pretrained": "someone/tuned@v2"}
    images, labels = (each[:60] for each in digits())
    model = turing_jax.fit(images, labels, settings, config="photos", workdir=tmp_path / "run")
    assert asked[1] == ("someone/tuned", "v2")
    assert (model.description.mean, model.description.std) == STATED
    assert (
        json.loads((tmp_path / "run/config.json").read_text())["backbone_revision"] == commit.name
    )
