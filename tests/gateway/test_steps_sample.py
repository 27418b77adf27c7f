"""Every release must go on with the committed sample of a gateway's store in the middle of a catch-up.

`PYTHONPATH=tests python tests/gateway/test_steps_sample.py FOLDER` writes such a store. The committed
`layout2_steps/` stands for users' stores. If a release cannot read it, mend the release.
"""

import asyncio
import shutil
import sys
from contextlib import AsyncExitStack
from pathlib import Path

import pytest
from gateways import World, drawn
from test_catching_up import Job, reused

pytestmark = pytest.mark.anyio

CHECKPOINT = {"checkpoint": "a", "identity": {"rate": 1}}


async def main(store):
    """Steps 1 to 3 are lost, and the trainer has rebuilt step 1."""
    async with AsyncExitStack() as stack:
        world = World(store.parent, stack)
        server = await world.server()
        job = Job(world, server, await world.gateway(server, store=str(store)))
        for end in (3, 1):
            await job.restore(0, **CHECKPOINT)
            await job.train(0, end)
        await job.ask(1)


@pytest.mark.parametrize(("weights", "tokens"), [(2, 8), pytest.param(7, 0, marks=pytest.mark.slow)])
async def test_the_lost_steps_come_back_if_their_fingerprints_agree(world, tmp_path, weights, tokens):
    store = shutil.copytree(Path(__file__).with_name("layout2_steps"), tmp_path / "sample")
    server = await world.server()
    job = await Job(world, server, await world.gateway(server, store=str(store))).restore(0, **CHECKPOINT)
    samples = await job.train(0, 1) + await job.ask(1)
    await job.serve(2, samples[1:], weights)
    samples += await job.ask(2)
    assert reused(samples) == [8, 8, tokens] and samples[1].ids == drawn(0, 8, start=1, weights=1)


if __name__ == "__main__":
    asyncio.run(main(Path(sys.argv[1])))
