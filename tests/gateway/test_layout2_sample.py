"""Every release must go on with the committed sample of a gateway's store in layout 2.

`PYTHONPATH=tests python tests/gateway/test_layout2_sample.py FOLDER` writes such a store. The committed
`layout2/` stands for users' stores. If a release cannot read it, mend the release.
"""

import asyncio
import shutil
import sys
from contextlib import AsyncExitStack
from pathlib import Path

import pytest
from gateways import World, drawn
from scripted_server import weights_of

from rl_checkpoint import Checkpointer
from rl_checkpoint.gateway.entries import pair_of


async def make(world, store):
    """The finished call of seed 1 is lent to seed 3 and trained on. That of seed 2 is cut after 3 tokens."""
    server = await world.server()
    gateway = await world.gateway(server, store=str(store))
    await gateway.update(1)
    await gateway.sample(seed=1)
    await gateway.tell("saved", step=1, checkpoint="b", trained=[])
    await gateway.tell("restored", step=1, checkpoint="b")
    lent = await gateway.sample(seed=3)
    server.hold_at(5)
    gateway.begin(seed=2)
    await gateway.until_generated(11)
    await gateway.tell("saved", step=2, checkpoint="c", trained=[lent.note["call_id"]])
    await gateway.stop()


@pytest.fixture(params=["committed", "made now"])
async def sample(request, world, tmp_path):
    if request.param == "committed":
        shutil.copytree(Path(__file__).with_name("layout2"), tmp_path / "sample")
    else:
        await make(world, tmp_path / "sample")
    return str(tmp_path / "sample")


async def test_the_state_has_the_weights_the_report_and_the_lent_seed(sample):
    last = Checkpointer(sample, read_only=True).restore()
    state = last.state["gateway"]
    assert repr(last.state) == repr({"gateway": state, "gateway_copy": state})
    assert (last.step, last.policy_version, state["start"]) == (2, 2, 0) and state["layout"] >= 2
    (call,) = last.prefixes.values()
    lent = [pair_of(*pair) for pair in state["lent_seeds"]] if state["layout"] < 4 else state["lent_seeds"]
    assert list(lent) == [pair_of(call.metadata["key"], 1)]
    versions = state["weights"]["versions"]
    assert (versions["was_updated"], versions["base_version"], versions["saved"]) == (True, 1, [2, "c", 2])
    assert dict(versions["depths"]) == {0: 0, 1: 1, 2: 1}
    (server,) = state["weights"]["servers"].values()
    assert (server["version"], server["path"], server["problem"]) == (2, "/models/first", None)
    fingerprint = state["weights"]["fingerprints"][""]
    assert len(fingerprint["probe"]) == 8 and len(fingerprint["logprobs"]) > 200


async def test_the_cut_call_is_replayed_and_the_lent_seed_draws_anew(world, sample):
    gateway = await world.gateway(await world.server(), store=sample)
    assert await gateway.states() == ["unconfirmed"]
    await gateway.update(1)
    assert (await gateway.tell("restored", step=2, checkpoint="c"))["calls"] == 1
    cut = await gateway.sample(seed=2)
    assert (cut.ids, cut.note["reused_tokens"]) == (drawn(2, 8, weights=1), 3)
    new = await gateway.sample(seed=1)
    assert new.ids != drawn(1, 8, weights=1) and weights_of(new.logprobs) == [1] * 8


async def main(store):
    async with AsyncExitStack() as stack:
        await make(World(store.parent, stack), store)


if __name__ == "__main__":
    asyncio.run(main(Path(sys.argv[1])))
