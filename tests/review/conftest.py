import pytest

import turing_jax
from tests.helpers import digits
from tests.running import encoded


@pytest.fixture(scope="module")
def model(tiny_run):
    return turing_jax.load(tiny_run)


@pytest.fixture
def hundred(tmp_path):
    (tmp_path / "in").mkdir()
    for at, pixels in enumerate(digits()[0][:100]):
        (tmp_path / f"in/{at:02}.png").write_bytes(encoded(pixels))
    return [tmp_path / "in"], tmp_path / "reviewed.csv"
