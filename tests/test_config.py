import pytest

from tests.helpers import ROOT, command, error_line
from turing_jax import TuringError, experiment
from turing_jax.config import base_config, flatten, load_config, override, shipped_configs
from turing_jax.kinds import check_config


@pytest.mark.parametrize("name", shipped_configs())
def test_shipped_configs_are_valid_by_name_and_by_path(name):
    config = load_config(name)
    assert config == load_config(str(ROOT / "configs" / f"{name}.py"))
    check_config(override(config, {"data.name": "digits"}))


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("train.epoch", 5, "no setting train.epoch .did you mean train.epochs"),
        ("train.epochs", "2.5", "train.epochs must be a whole number"),
        ("train.epochs", 0, "train.epochs must be above 0"),
        ("train.learning_rate", "nan", "train.learning_rate must be"),
        ("train.milestones", "200,300", "train.milestones are fractions"),
        ("data.holdout", 1, "data.holdout must be"),
        ("data.flip", "maybe", "data.flip must be true or false"),
        ("data.name", "cifar1O", "did you mean cifar10"),
        ("data.name", "cifar10_c", "only test images"),
        ("model.backbone", "resnet51", "model.backbone must be one of"),
        ("model.freeze", True, "model.freeze needs model.pretrained"),
        ("posthoc.detectors", "vim,reakt", "no detector reakt .did you mean react"),
        ("data.groups", "(", "data.groups is no regular expression"),
        ("method", "turring", "did you mean turing"),
    ],
)
def test_bad_settings_are_named_before_any_work(name, value, words, tmp_path):
    with pytest.raises(TuringError, match=words):
        experiment.run(override(base_config(), {name: value}), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_misspelt_setting_in_a_file_or_a_flag_is_one_line(tmp_path):
    (tmp_path / "mine.py").write_text("def get_config():\n    return {'train': {'epocs': 1}}\n")
    assert "train.epocs" in error_line(command("turing_jax.main", f"--config={tmp_path}/mine.py"))
    assert "sead" in error_line(command("turing_jax.main", "--config=digits", "--config.sead", "1"))


def test_every_setting_is_documented():
    page = (ROOT / "docs/settings.md").read_text()
    assert [name for name in flatten(base_config()) if f"`{name}`" not in page] == []
