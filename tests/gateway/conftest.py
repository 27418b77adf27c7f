from contextlib import AsyncExitStack

import pytest
from gateways import World

from rl_checkpoint import config


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
async def world(anyio_backend, tmp_path, monkeypatch):
    monkeypatch.setattr(config, "UPSTREAM_POLL_DOWN", 0.01)
    monkeypatch.setattr(config, "UPSTREAM_POLL_UP", 0.05)
    async with AsyncExitStack() as stack:
        yield World(tmp_path, stack)
