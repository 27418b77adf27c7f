"""A trainer with no adapter reports through the small client, and lists no calls."""

import asyncio

import pytest
from gateways import GENERATE, PROMPT, body_for, drawn

from rl_checkpoint import CheckpointError
from rl_checkpoint.gateway import GatewayClient, GatewayError

pytestmark = pytest.mark.anyio


async def report(gateway, what, *arguments, **options):
    return await asyncio.to_thread(getattr(GatewayClient(gateway.root), what), *arguments, **options)


async def train(gateway, first, last, save_at=None):
    """Each step has one prompt, and sends no seeds."""
    batches = []
    for step in range(first + 1, last + 1):
        batches.append(await asyncio.gather(*(gateway.sample(prompt=[step]) for _ in range(3))))
        if step == save_at:
            await report(gateway, "saved", step)
        await gateway.update(step)
        await report(gateway, "serving", step)
    return [sorted(sample.ids for sample in batch) for batch in batches]


async def test_a_synchronous_trainer_catches_up(world):
    server = await world.server()
    gateway = await world.gateway(server)
    await report(gateway, "restored", 0, identity={"rate": 1})
    before = await train(gateway, 0, 5, save_at=2)
    gateway = await world.after_a_kill(gateway)
    await gateway.update(2)
    assert (await report(gateway, "restored", 2, identity={"rate": 1}))["catch_up_steps_left"] == 3
    assert await train(gateway, 2, 5) == before[2:] and server.generated == 5 * 3 * 8


async def test_a_save_that_lists_no_calls_keeps_none_that_began_before_it(world):
    """The trainer may have trained the one that has ended, so the other alone would be a long sample."""
    server = await world.server()
    gateway = await world.gateway(server)
    await report(gateway, "restored", 0)
    server.hold_at(len(PROMPT) + 3)
    running = gateway.begin(seed=1)
    await gateway.sample(seed=2, limit=2)
    await gateway.until_generated(5)
    await report(gateway, "saved", 0, checkpoint="a")
    later = gateway.begin(prompt=[1, 2], seed=3)
    await gateway.until_generated(8)
    gateway = await world.after_a_kill(gateway)
    await asyncio.wait([running, later])
    assert (await report(gateway, "restored", 0, checkpoint="a"))["calls"] == 1
    server.hold_at(None)
    assert (await gateway.sample(prompt=[1, 2], seed=3)).note["reused_tokens"] == 3


async def test_a_step_that_is_saved_before_it_is_served_takes_no_later_call(world):
    gateway = await world.gateway(await world.server())
    await report(gateway, "restored", 0)
    await report(gateway, "saved", 1)
    await gateway.sample()
    await gateway.update(1)
    await report(gateway, "serving", 1)
    assert (await report(gateway, "restored", 1))["calls"] == 1


async def test_an_evaluation_that_a_restart_skips_does_not_answer_the_next(world):
    gateway = await world.gateway(await world.server())
    await report(gateway, "restored", 0)
    await report(gateway, "saved", 0, [], checkpoint="a")
    await gateway.sample()
    assert (await report(gateway, "restored", 0, checkpoint="a", max_staleness=0))["calls"] == 1
    await train(gateway, 0, 1)
    assert not (await gateway.sample()).note["reused_tokens"]


async def test_a_replayed_answer_has_the_label_that_its_weights_have_now(world):
    server = await world.server(GENERATE)
    gateway = await world.gateway(server)

    async def life(first_step, first_label):
        """As slime does, it saves before it pushes, and counts its labels from 1 at each start."""
        labels = []
        for step in range(first_step, 4):
            body = {"weights": step, "weight_version": str(first_label + step - first_step)}
            await world.session.post(f"{server.root}/update_weights_from_disk", json=body)
            await report(gateway, "restored" if step == first_step else "serving", step)
            (reply,) = await gateway.post(GENERATE, body_for(GENERATE, prompt=[step + 1]))
            labels.append((reply["meta_info"]["weight_version"], reply["rl_checkpoint"][0]["reused_tokens"]))
            if step == 1:
                await report(gateway, "saved", 2)
        return labels

    assert await life(0, 1) == [("1", 0), ("2", 0), ("3", 0), ("4", 0)]
    gateway = await world.after_a_kill(gateway)
    assert await life(2, 1) == [("1", 8), ("2", 8)]


async def test_trls_adapter_is_known_under_each_of_its_names(world):
    gateway = await world.gateway(await world.server())
    await report(gateway, "restored", 0)
    await gateway.post("/v1/load_lora_adapter", {"lora_name": "trl-policy-v4", "weights": 4})
    await report(gateway, "saved", 4)
    await gateway.sample(model="trl-policy-v4", seed=1)
    gateway = await world.after_a_kill(gateway)
    await gateway.post("/v1/load_lora_adapter", {"lora_name": "trl-policy-v1", "weights": 4})
    await report(gateway, "restored", 4)
    sample = await gateway.sample(model="trl-policy-v1")
    assert (sample.ids, sample.note["reused_tokens"]) == (drawn(1, 8, weights=4), 8)


async def test_a_mistake_is_named(world):
    server = await world.server()
    gateway = await world.gateway(server)
    with pytest.raises(GatewayError, match="is no gateway"):
        await report(server, "status")
    with pytest.raises(CheckpointError, match="list of call ids"):
        await report(gateway, "saved", 1, "abc")
    with pytest.raises(CheckpointError, match="must be like"):
        GatewayClient("localhost:8100")
