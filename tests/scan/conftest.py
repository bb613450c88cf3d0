import pytest
from scan_oracle import in_float64


@pytest.fixture(autouse=True)
def _in_float64():
    with in_float64():
        yield
