"""Every release must go on with the committed samples of a gateway's store that have texts and whole calls.

`PYTHONPATH=tests python tests/gateway/test_layout3_sample.py FOLDER` writes such a store. `layout3/` is one.
`layout2_stops/` has the same continued calls, as the release of layout 2 wrote them: with their stop strings.
If a release cannot read one, mend the release.
"""

import asyncio
import shutil
import sys
from contextlib import AsyncExitStack
from pathlib import Path

import pytest
from gateways import CHAT, COMPLETIONS, World, body_for
from scripted_server import END

SCRIPT = [*b"Hiab ENDmore", END]
ASKED = [
    {"route": route, "limit": limit, "stop": ["END"]} for route in (COMPLETIONS, CHAT) for limit in (20, 30)
]
WHOLE = body_for(COMPLETIONS, 3, presence_penalty=1)


async def make(world, store):
    """On each route, the call with the lower limit has ended, and the other is cut inside its stop string."""
    server = await world.server()
    server.script = SCRIPT
    gateway = await world.gateway(server, store=str(store))
    await gateway.post(COMPLETIONS, WHOLE)
    for asked in ASKED[::2]:
        await gateway.sample(**asked)
    before = await gateway.count("tokens", "generated")
    server.hold_at(len("Hiab EN"))
    for asked in ASKED[1::2]:
        gateway.begin(**asked)
    await gateway.until_generated(before + 2 * len("ab EN"))
    await gateway.stop()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("name", ["layout2_stops", "layout3", "made now"])
async def test_a_replay_gives_each_text_without_its_stop_string(world, tmp_path, name, stream):
    store = tmp_path / "sample"
    await make(world, store) if name == "made now" else shutil.copytree(Path(__file__).with_name(name), store)
    server = await world.server()
    server.script = SCRIPT
    gateway = await world.gateway(server, store=str(store), replay=True)
    samples = [await gateway.sample(**asked, stream=stream) for asked in ASKED]
    assert [(sample.text, sample.note["reused_tokens"]) for sample in samples] == [("ab ", 6), ("ab ", 5)] * 2
    (reply,) = await gateway.post(COMPLETIONS, WHOLE)
    assert reply["choices"][0]["text"] == "ab "
    assert reply["rl_checkpoint"][0]["reused_tokens"] == (0 if name == "layout2_stops" else 3)


async def main(store):
    async with AsyncExitStack() as stack:
        await make(World(store.parent, stack), store)


if __name__ == "__main__":
    asyncio.run(main(Path(sys.argv[1])))
