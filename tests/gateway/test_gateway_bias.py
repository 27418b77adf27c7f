"""Kills, updates and over-sampling must not shift the lengths of the answers that a gateway gives.

The server does not key its noise, so a token that is dropped and drawn again is another token.
"""

import asyncio
import itertools

import pytest
from gateways import COMPLETIONS, body_for, eventually
from lengths import LIMIT, assert_half_have_length, assert_mean_is_unbiased

ANSWERS = 500
PROMPTS = [[1, number] for number in range(ANSWERS // 2)]

pytestmark = pytest.mark.slow


class Experiment:
    """A trainer that asks for two samples of each prompt. They all grow together, as far as they may."""

    async def start(self, world, end_chance, *, has_seeds=True):
        self.world, self.server = world, await world.server()
        self._seeds = itertools.count() if has_seeds else itertools.repeat(None)
        self.server.keys_noise, self.server.end_chance = False, end_chance
        self.server.hold_at(len(PROMPTS[0]))
        self.gateway = await world.gateway(self.server)
        await self.gateway.tell("restored", step=0)
        self.ask()
        return self

    def ask(self):
        """Each time with new seeds, as a trainer that has started over has."""
        self.pairs = [
            [self.gateway.begin(prompt=prompt, limit=LIMIT, seed=next(self._seeds)) for _ in range(2)]
            for prompt in PROMPTS
        ]
        self.requests = [request for pair in self.pairs for request in pair]

    async def until_all_are_held(self):
        await eventually(lambda: self.server.running == sum(not task.done() for task in self.requests))

    async def grow_to(self, tokens):
        await self.until_all_are_held()
        self.server.hold_at(len(PROMPTS[0]) + tokens)
        await asyncio.sleep(0)
        before = None
        while before != self.server.generated:
            before = self.server.generated
            await asyncio.sleep(0.01)
        await self.until_all_are_held()

    async def update(self):
        await self.gateway.update(self.server.weights + 1)

    async def restart_server(self):
        await self.server.kill()
        await self.server.start()

    async def kill(self, step=0, weights=0):
        """Everything but the server dies, and the trainer asks again for all that it has not trained on."""
        self.gateway = await self.world.after_a_kill(self.gateway)
        await self.gateway.update(weights)
        await self.gateway.tell("restored", step=step)
        self.ask()

    async def lengths(self):
        self.server.hold_at(None)
        self.samples = await asyncio.gather(*self.requests)
        return [len(sample.ids) for sample in self.samples]


@pytest.mark.parametrize("event", ["update", "kill", "restart_server"])
async def test_a_token_just_before_a_cut_is_kept_whether_or_not_it_ends_its_answer(world, event):
    run = await Experiment().start(world, end_chance=0.5, has_seeds=False)
    run.server.ends_from = len(PROMPTS[0]) + 1
    await run.grow_to(2)
    await getattr(run, event)()
    assert_half_have_length(await run.lengths(), 2)


async def test_updates_kills_and_lost_weights_leave_the_mean_length_alone(world):
    run = await Experiment().start(world, end_chance=0.2)
    await run.grow_to(2)
    await run.update()
    await run.gateway.tell("saved", step=1, trained=[])
    await run.grow_to(5)
    await run.update()
    await run.grow_to(7)
    await run.kill(step=1, weights=1)
    assert_mean_is_unbiased(await run.lengths(), 0.2)
    assert all(sample.note["reused_tokens"] for sample in run.samples)


async def test_the_longer_samples_that_a_trainer_has_hung_up_on_do_not_come_back(world):
    """It trains on the first of two samples to end. Its next epoch, after a restore, has the same prompts."""
    run = await Experiment().start(world, end_chance=0.2)
    for tokens in range(1, LIMIT):
        await run.grow_to(tokens)
        for pair in run.pairs:
            if any(request.done() for request in pair):
                for request in pair:
                    request.cancel()
        await asyncio.sleep(0)
        await run.until_all_are_held()
        if all(request.done() for request in run.requests):
            break
    ended = [request.result() for request in run.requests if not request.cancelled()]
    assert len(ended) < 0.6 * ANSWERS
    await run.gateway.tell("saved", step=1, trained=[sample.note["call_id"] for sample in ended])
    await run.kill(step=1)
    lengths = await run.lengths()
    assert_mean_is_unbiased(lengths[::2], 0.2)  # A stored call would go to the first request of its prompt.
    assert_mean_is_unbiased(lengths, 0.2)


@pytest.mark.parametrize("keys_noise", [False, True])
async def test_a_replay_of_calls_that_are_recorded_whole_leaves_the_mean_length_alone(world, keys_noise):
    """Half of the answers have ended at the kill, and they are the short ones. No two have the same key."""
    server = await world.server()
    server.keys_noise, server.end_chance = keys_noise, 0.2
    gateway = await world.gateway(server)

    async def length(number):
        body = body_for(COMPLETIONS, LIMIT, [1, number], presence_penalty=1)
        (reply,) = await gateway.post(COMPLETIONS, body)
        return reply["usage"]["completion_tokens"], reply["rl_checkpoint"][0]["reused_tokens"]

    early = await asyncio.gather(*map(length, range(100)))
    server.hold_at(2 + 3)
    late = [asyncio.create_task(length(number)) for number in range(100, ANSWERS)]
    await eventually(lambda: len(server.requests) == ANSWERS)
    await eventually(lambda: sum(task.done() for task in late) + len(server._generations) == len(late))
    assert 0.3 < sum(task.done() for task in late) / len(late) < 0.7
    gateway = await world.after_a_kill(gateway, replay=True)
    await asyncio.gather(*late, return_exceptions=True)
    server.hold_at(None)
    again = await asyncio.gather(*map(length, range(ANSWERS)))
    assert again[:100] == [(tokens, tokens) for tokens, _ in early]
    assert_mean_is_unbiased([tokens for tokens, _ in again], 0.2)
