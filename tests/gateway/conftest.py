from contextlib import AsyncExitStack

import pytest
from gateways import World

from rl_checkpoint import config
from rl_checkpoint.gateway.archive import Archive


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
async def world(anyio_backend, tmp_path, monkeypatch):
    monkeypatch.setattr(config, "UPSTREAM_POLL_DOWN", 0.01)
    monkeypatch.setattr(config, "UPSTREAM_POLL_UP", 0.05)
    async with AsyncExitStack() as stack:
        yield World(tmp_path, stack)


@pytest.fixture(params=["in memory", pytest.param("packed", marks=pytest.mark.slow)])
def in_memory_or_packed(request, monkeypatch):
    """The test runs a second time with a gateway that packs each call as soon as its request has ended."""
    if request.param == "in memory":
        yield
        return
    added, add = [], Archive.add
    monkeypatch.setattr(Archive, "add", lambda *arguments: added.append(add(*arguments)))
    monkeypatch.setattr(config, "PACK_EVERY", 0.005)
    monkeypatch.setattr(config, "PACK_BYTES", 1)
    yield
    assert added
