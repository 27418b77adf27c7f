import pytest

from rl_checkpoint import Capture, open_sink


@pytest.fixture
def sink():
    return open_sink("memory://")


@pytest.fixture
def capture(sink):
    return Capture(sink)
