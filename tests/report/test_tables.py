import pytest

from turing_jax.config import load_config, override
from turing_jax.report.comparison import published
from turing_jax.report.tables import as_latex, as_markdown


def test_the_papers_figure_appears_only_for_the_papers_setting():
    assert published(load_config("cifar10"))["turing", "svhn"] == 0.946
    assert published(load_config("cifar100"))["turing", "accuracy"] == pytest.approx(0.78437)
    deeper = override(load_config("cifar10_sngp"), {"model.backbone": "resnet101", "seed": 2})
    assert published(deeper)["sngp", "svhn"] == 0.906
    assert not published(load_config("cifar10_cpu"))
    assert not published(override(load_config("cifar10"), {"train.epochs": 5}))


def test_tables_escape_users_text():
    assert as_markdown([["a|<b>"]]).startswith(r"| a\|\<b\> |")
    assert r"50\%\_\textbackslash{}input" in as_latex([[r"50%_\input"]])
