"""Who may use the gateway, and what of a request reaches the servers."""

import pytest
from gateways import COMPLETIONS, body_for

from rl_checkpoint.errors import InvalidValueError
from rl_checkpoint.gateway.settings import GatewaySettings

pytestmark = pytest.mark.anyio

PAGES = [{"Origin": "https://pages.example"}, {"Origin": "null"}, {"Sec-Fetch-Site": "cross-site"}]


@pytest.mark.parametrize(
    ("headers", "is_trusted"),
    [
        *((page, is_trusted) for page in PAGES for is_trusted in (False, True)),
        ({"Host": "pages.example"}, False),
    ],
)
async def test_a_web_page_cannot_use_a_gateway_without_a_key(world, headers, is_trusted):
    server = await world.server()
    gateway = await world.gateway(server, trusted_network=is_trusted)
    await gateway.sample()
    for method, path in (("POST", "/rl-checkpoint/restored"), ("GET", "/flush_cache"), ("POST", "/workers")):
        assert (await gateway.ask(method, path, data='{"step": 7}', headers=headers))[0] == 403
    assert (await gateway.status())["kept"]["calls"] == 1 and not server.admin


@pytest.mark.parametrize(
    ("headers", "settings"),
    [
        ({"Origin": "http://localhost:3000"}, {}),
        ({"Host": "gateway.cluster:8100"}, {"trusted_network": True}),
        ({"Host": "pages.example", "Origin": "https://pages.example", "X-Api-Key": "k"}, {"key": "k"}),
    ],
)
async def test_who_may(world, headers, settings):
    assert await (await world.gateway(await world.server(), **settings)).sample(headers=headers)


def test_a_trusted_network_needs_no_key():
    with pytest.raises(InvalidValueError, match="--trusted-network"):
        GatewaySettings(store="s", host="10.0.0.5")
    assert not GatewaySettings(store="s", host="10.0.0.5", trusted_network=True).is_local


@pytest.mark.parametrize("ours", [{"Authorization": "Bearer secret"}, {"X-Api-Key": "secret"}])
async def test_the_gateways_key_and_the_connections_headers_stay_here(world, ours):
    server = await world.server()
    gateway = await world.gateway(server, key="secret")
    headers = ours | {"Connection": "keep-alive, X-Hop", "X-Hop": "secret", "X-Mine": "kept"}
    for path, body in ((COMPLETIONS, body_for(COMPLETIONS)), ("/tokenize", {"prompt": "a"}), ("/resume", {})):
        await gateway.post(path, body, headers)
    assert not any("secret" in value for given in server.headers for value in given.values())
    assert sum("X-Mine" in given for given in server.headers) >= 3
    await gateway.post("/resume", {}, ours | {"RL-Checkpoint-Key": "secret"})
    assert any("secret" in value for given in server.headers for value in given.values())


async def test_no_adapter_suffix_can_stall_the_gateway(world):
    """Python's own matcher would need days for this name."""
    gateway = await world.gateway(await world.server())
    await gateway.tell("restored", step=0, adapter_suffix="(a+)+b")
    assert await gateway.sample(model="a" * 60)
