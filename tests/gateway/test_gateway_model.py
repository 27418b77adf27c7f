"""A trainer uses a gateway while seeded faults strike, and each answer is held to what the servers did.

The seed fixes the faults and their order. Where each one meets the running requests is left to timing.
"""

import asyncio
import dataclasses
import itertools
import json
import random
import time
from collections import Counter
from contextlib import AsyncExitStack
from typing import NamedTuple

import pytest
from gateways import COMPLETIONS, GENERATE, TOKENS, Client, RefusedError, body_for, eventually, samples_of
from waiting import STUCK_TIMEOUT
from witness import Witness, WitnessedServer, left_by_a_kill, shuffled_faults

from rl_checkpoint import config

LENGTH = 12
SHARED_PROMPTS = (1, 2)
"""A prompt is one id. Many requests have these two, so that a replay can give one another's call."""
SETTINGS = {"hide_aborts": True, "catch_up_wait": 0.5}


class Setup(NamedTuple):
    route: str
    servers: int
    keys_noise: bool = True
    scores_alike: bool = False
    hides_start_time: bool = False


class Question(NamedTuple):
    """What the trainer wants one sample for. A retry asks the same question again."""

    prompt: int
    seed: int | None
    is_streamed: bool
    idempotency_key: str | None


@dataclasses.dataclass(eq=False)
class Request:
    question: Question
    task: asyncio.Task = None
    may_get_503: bool = False
    may_break: bool = False
    may_lack_versions: bool = False


class Answer(NamedTuple):
    question: Question
    call_id: str
    draws: set


class Trainer:
    """The model: what a trainer knows of its weights, its checkpoint and the answers that it holds."""

    def __init__(self, world, setup, seed):
        self.world, self.setup, self.random = world, setup, random.Random(seed)
        self.is_sglang = setup.route == GENERATE
        self.witness = Witness()
        self.servers = [
            WitnessedServer(self.witness, "sglang" if self.is_sglang else "vllm")
            for _ in range(setup.servers)
        ]
        self.numbers = itertools.count(10)
        """New weights, labels, seeds and prompts."""
        self.lineage = [0]
        """The weights that led to the present ones, which are the last."""
        self.saved_step, self.saved_lineage = 0, [0]
        self.has_updated = False
        self.weights_of_version = {}
        self.requests, self.to_ask_again = [], []
        self.trained, self.untrained = [], []
        self.unsaved_replays = []
        """Answers with reused tokens since the gateway last saved. A kill may forget who was given them."""
        self.seen, self.story = Counter(), []

    async def start(self, stack):
        for server in self.servers:
            server.keys_noise, server.scores_alike = self.setup.keys_noise, self.setup.scores_alike
            server.hides_start_time = self.setup.hides_start_time
            await server.start()
            stack.push_async_callback(server.kill)
        stack.callback(lambda: [request.task.cancel() for request in self.requests])
        self.gateway = await self.world.gateway(*self.servers, **SETTINGS)
        await self.gateway.tell("restored", step=0)

    async def play(self, faults, times, wanted=()):
        for fault in shuffled_faults(faults, times, wanted, self.seen, self.random):
            async with asyncio.timeout(2 * STUCK_TIMEOUT):
                await self.play_round(fault)

    async def play_round(self, fault):
        if self.chance(0.2):
            await self.finish_requests()
        else:
            await self.get_into_mid_answer()
        was_busy = any(server.running for server in self.servers)
        self.story.append(f"{fault.__name__}, {'busy' if was_busy else 'idle'}")
        has_fired = await fault() is not False
        self.seen[fault.__name__] += was_busy and has_fired
        if self.chance(0.5):
            await self.finish_requests()

    def chance(self, probability):
        return self.random.random() < probability

    async def let_time_pass(self):
        """From nothing to a few tokens, or about one poll of the servers."""
        for _ in range(self.random.randrange(12)):
            await asyncio.sleep(0)
        if self.chance(0.15):
            await asyncio.sleep(self.random.uniform(0, 0.06))

    # Requests

    def ask(self, prompt=None):
        """Sends a new question, or one that has no answer yet."""
        if prompt is None and self.to_ask_again and self.chance(0.7):
            question = self.to_ask_again.pop(self.random.randrange(len(self.to_ask_again)))
        else:
            number = next(self.numbers)
            seed = number if self.chance(0.8) else None
            key = f"key-{number}" if self.chance(0.3) else None
            question = Question(prompt or self.random.choice(SHARED_PROMPTS), seed, self.chance(0.5), key)
        return self.ask_for(question)

    def ask_for(self, question):
        request = Request(question)
        request.task = asyncio.create_task(self.send(request))
        self.requests.append(request)
        return request

    async def send(self, request):
        prompt, seed, is_streamed, key = request.question
        seeded = {} if seed is None else {"seed": seed}
        body = body_for(self.setup.route, LENGTH, [prompt], stream=is_streamed, **seeded)
        url, headers = self.gateway.root + self.setup.route, {"Idempotency-Key": key} if key else {}
        async with self.world.session.post(url, json=body, headers=headers) as response:
            text = await response.text()
        lines = [line.removeprefix("data: ") for line in text.splitlines()]
        replies = [json.loads(line) for line in lines if line.startswith("{")]
        if response.status != 200 or "error" in replies[-1]:
            is_refusal = response.status == 503 or is_streamed
            assert (request.may_get_503 and is_refusal) or (request.may_break and is_streamed), text[-500:]
            self.to_ask_again.append(request.question)
        else:
            (sample,) = samples_of(self.setup.route, replies)
            self.check(request, sample)

    def check(self, request, sample):
        question, note = request.question, sample.note
        self.story.append(f"  {question} got {note}")
        assert (len(sample.ids), sample.reason) == (LENGTH, "length")
        draws = self.witness.draws_of([question.prompt], sample.ids, sample.logprobs)
        weights = [draw.weights for draw in draws]
        assert set(weights) <= set(self.lineage), f"tokens of lost weights: {weights}"
        assert weights == sorted(weights, key=self.lineage.index), (
            f"it went on under older weights: {weights}"
        )

        versions = [span["version"] for span in note["versions"] for _ in range(span["start"], span["end"])]
        for version, true_weights in zip(versions, weights, strict=True):
            if version is None:
                assert question.is_streamed and request.may_lack_versions, "a token has no version"
            else:
                named = self.weights_of_version.setdefault(version, true_weights)
                assert named == true_weights, f"version {version} names weights {named}, but here: {weights}"
        known = [version for version in versions if version is not None]
        assert known == sorted(known)

        answer = Answer(question, note["call_id"], set(draws))
        for other in self.trained + self.untrained:
            assert not answer.draws & other.draws, f"{other.question} got this sample too, as {other.call_id}"
        self.untrained.append(answer)
        if note["reused_tokens"]:
            self.unsaved_replays.append(answer)
        self.seen["streamed" if question.is_streamed else "whole"] += 1
        self.seen["reused tokens"] += note["reused_tokens"] > 0
        self.seen["another seed's call"] += question.seed is not None and draws[0].noise[0] != question.seed
        self.seen["several weights in one answer"] += len(set(weights)) > 1

    def hold(self, limits):
        self.witness.limits = limits
        for server in self.servers:
            server.limits_changed()

    async def get_into_mid_answer(self):
        """Sends requests, and waits until one that is certain to be new has some of its tokens."""
        prompt = next(self.numbers)
        prompts = [prompt, *SHARED_PROMPTS, *(question.prompt for question in self.to_ask_again)]
        limits = self.witness.limits | {prompt: self.random.randrange(2, LENGTH) for prompt in prompts}
        self.hold(limits)
        for _ in range(self.random.randrange(1, 5)):
            self.ask()
        request = self.ask(prompt)
        await eventually(lambda: self.witness.longest.get(prompt) == limits[prompt] or request.task.done())
        await self.let_time_pass()

    async def let_tokens_flow(self):
        """Half of the faults meet requests that are held, and half meet tokens on their way."""
        if self.chance(0.5):
            self.hold({prompt: limit + 4 for prompt, limit in self.witness.limits.items()})
            for _ in range(self.random.randrange(6)):
                await asyncio.sleep(0)

    async def finish_requests(self):
        self.hold({})
        if self.requests:
            _, hanging = await asyncio.wait(
                [request.task for request in self.requests], timeout=STUCK_TIMEOUT
            )
            assert not hanging, f"requests hang: {await self.gateway.status()}"
        self.hang_up_on_all()

    def hang_up_on(self, request):
        """Raises what the request's checks have found, if it is over."""
        self.requests.remove(request)
        if request.task.cancel():
            self.to_ask_again.append(request.question)
        else:
            request.task.result()

    def hang_up_on_all(self):
        for request in list(self.requests):
            self.hang_up_on(request)

    def allow(self, **what):
        """Widens what the requests that are open now may get."""
        for request in self.requests:
            vars(request).update(what)

    # Weights

    def update_requests(self, weights, label=None):
        """The path and body of a pause, of an update and of a resume."""
        body = {"weights": weights} | ({} if label is None else {"weight_version": label})
        if not self.is_sglang:
            update = "/collective_rpc", body | {"method": "reload_weights"}
            pause, resume = (f"/pause?mode={self.random.choice(['keep', 'abort'])}", {}), ("/resume", {})
        else:
            update = "/update_weights_from_disk", body
            pause = "/pause_generation", {"mode": self.random.choice(["in_place", "abort"])}
            resume = "/continue_generation", {}
        return pause, update, resume

    async def load(self, client, weights, label=None):
        """Sends an update to a server or to the gateway, with a pause or without."""
        pause, update, resume = self.update_requests(weights, label)
        if self.chance(0.5):
            if self.is_sglang:  # It waits for its running requests.
                self.hold({})
            await client.post(*update)
            return
        await client.post(*pause)
        try:
            await client.post(*update)
        finally:
            await client.post(*resume)

    def directly(self, server):
        return Client(self.world.session, server.root)

    def train(self):
        self.lineage.append(next(self.numbers))
        return self.lineage[-1]

    async def publish(self, *, goes_around=False):
        """Gives all servers the present weights."""
        weights, label = self.lineage[-1], str(next(self.numbers))
        self.has_updated = True
        self.witness.wanted.add(weights)
        self.story.append(f"  weights {weights} go {'around' if goes_around else 'through'}")
        if goes_around:
            self.allow(may_lack_versions=True)
            for server in self.random.sample(self.servers, len(self.servers)):
                await self.load(self.directly(server), weights, label)
                if self.chance(0.5):  # Answers then end before the gateway's next poll.
                    self.hold({})
                await self.let_time_pass()
        else:
            await self.load(self.gateway, weights, label if self.chance(0.5) else None)
        self.witness.wanted = {weights}

    async def until_states(self, expected):
        """It sends requests meanwhile, since fingerprints are compared only when one needs a server."""
        deadline = time.monotonic() + STUCK_TIMEOUT
        while (states := await self.gateway.states()) != expected:
            assert time.monotonic() < deadline, f"the servers are {states}, and not {expected}"
            if "serving" in states and "unconfirmed" in expected:
                request = self.ask(next(self.numbers))
                request.may_get_503 = "serving" not in expected
                await request.task
            await asyncio.sleep(0.01)

    async def until_all_serve(self):
        """Also waits for one answer, after which the gateway cannot be unaware of an update around it."""
        await self.until_states(["serving"] * len(self.servers))
        request = self.ask(next(self.numbers))
        request.may_lack_versions = True
        await request.task

    async def expect_unconfirmed(self, server):
        """That server serves nothing. If it is the only one, the gateway says so at once."""
        if len(self.servers) == 1:
            self.allow(may_get_503=True)
        self.ask().may_get_503 = len(self.servers) == 1
        await self.until_states(["unconfirmed" if other is server else "serving" for other in self.servers])
        if len(self.servers) == 1:
            async with self.world.session.get(f"{self.gateway.root}/health") as response:
                assert response.status == 503
            with pytest.raises(RefusedError, match="503"):
                await self.gateway.sample(self.setup.route, prompt=[next(self.numbers)])

    async def mend(self):
        """Brings every server back into service, in one of the three ways."""
        way = self.random.choice(["through", "around", "confirm"])
        if way == "confirm":
            self.story.append("  confirm")
            for server in self.servers:
                if server.weights != self.lineage[-1]:
                    await self.load(self.directly(server), self.lineage[-1])
            await self.gateway.tell("confirm")
        else:
            await self.publish(goes_around=way == "around")
        await self.until_all_serve()

    async def restart(self, server):
        self.story.append(f"  server {self.servers.index(server)} restarts")
        await server.kill()
        await self.let_time_pass()
        await server.start()

    def busiest_server(self):
        return max(self.servers, key=lambda server: server.running)

    # Faults. One that returns False has found nothing to strike.

    async def update_through(self):
        await self.let_tokens_flow()
        self.train()
        await self.publish()

    async def update_around(self):
        await self.let_tokens_flow()
        self.train()
        await self.publish(goes_around=True)
        self.ask().may_lack_versions = True
        await self.until_all_serve()

    async def failed_update(self):
        server = self.random.choice(self.servers)
        server.fails_next_update = self.has_updated = True
        self.allow(may_get_503=len(self.servers) == 1)
        self.witness.wanted.add(self.train())
        with pytest.raises(RefusedError, match="400"):
            await self.load(self.gateway, self.lineage[-1])
        await self.expect_unconfirmed(server)
        await self.mend()

    async def server_restart(self):
        server = self.busiest_server()
        await self.let_tokens_flow()
        if self.has_updated:
            self.allow(may_get_503=len(self.servers) == 1)
            await self.restart(server)
            await self.expect_unconfirmed(server)
            await self.mend()
        else:
            await self.restart(server)
            self.ask()
            await self.until_all_serve()

    async def another_checkpoint(self):
        """A server that was never updated comes back with other weights under the same name."""
        server = self.busiest_server()
        server.first_weights = next(self.numbers)
        if len(self.servers) > 1:
            await self.restart(server)
            await self.expect_unconfirmed(server)
            server.first_weights = self.lineage[-1]
            await self.restart(server)
            await self.gateway.tell("confirm")
        else:
            self.allow(may_break=True)
            await server.kill()
            self.lineage.append(server.first_weights)
            self.witness.wanted = {server.first_weights}
            earlier_answers = len(self.untrained)
            await server.start()
            self.ask().may_break = True
            await self.finish_requests()
            for answer in self.untrained[earlier_answers:]:
                assert len({draw.weights for draw in answer.draws}) == 1, "an answer spans two checkpoints"
            self.lineage, self.saved_lineage = [server.first_weights], [server.first_weights]
        await self.until_all_serve()

    async def broken_stream(self):
        has_broken = self.busiest_server().break_stream()
        await self.let_time_pass()
        assert "unconfirmed" not in await self.gateway.states()
        return has_broken

    async def hang_up_and_retry(self):
        await self.let_tokens_flow()
        open_requests = [request for request in self.requests if not request.task.done()]
        for request in open_requests[-2:]:
            self.hang_up_on(request)
        await self.let_time_pass()
        for _ in range(2):
            self.ask()
        return bool(open_requests)

    async def lost_reply(self):
        """The gateway has sent an answer that never reaches the trainer, which asks again."""
        await self.finish_requests()
        seed = next(self.numbers)
        question = Question(self.random.choice(SHARED_PROMPTS), seed, self.chance(0.5), None)
        await self.gateway.sample(self.setup.route, prompt=[question.prompt], limit=LENGTH, seed=seed)
        await self.ask_for(question).task

    async def save(self):
        """The trainer has trained on most of what it holds."""
        await self.let_tokens_flow()
        batch = [answer for answer in self.untrained if self.chance(0.7)]
        self.untrained = [answer for answer in self.untrained if answer not in batch]
        self.trained += batch
        self.saved_step, self.saved_lineage = self.saved_step + 1, list(self.lineage)
        await self.gateway.tell("saved", step=self.saved_step, trained=[answer.call_id for answer in batch])

    async def gateway_kill(self):
        """Only the gateway dies, and the trainer retries. The servers may change before or meanwhile."""
        change = self.random.choice(
            [None, None, "restart", "update before", "update meanwhile", "update begun"]
        )
        if not self.has_updated and change != "restart":
            change = None
        has_saved = self.chance(0.5)
        self.story.append(f"  saved first: {has_saved}; change: {change}")
        if has_saved:
            self.unsaved_replays = []
            await self.gateway.service.save()
        await self.let_tokens_flow()
        if change == "update before":
            self.train()
            await self.publish(goes_around=True)
        elif change == "update begun":
            self.witness.wanted.add(self.train())
            pause, update, resume = self.update_requests(self.lineage[-1])
            await self.gateway.post(*pause)
            await self.gateway.post(*update)
        store = await self.kill_gateway()
        if change == "restart":
            await self.restart(self.random.choice(self.servers))
        elif change == "update meanwhile":
            self.train()
            await self.publish(goes_around=True)
        self.gateway = await self.world.gateway(*self.servers, store=store, **SETTINGS)
        if change == "update begun":
            await self.gateway.post(*resume)
            self.witness.wanted = {self.lineage[-1]}
        if self.has_updated and (change or not has_saved or self.setup.hides_start_time):
            for _ in range(3):
                self.ask().may_get_503 = True
            await self.let_time_pass()
            await self.mend()
        else:
            await self.until_all_serve()

    async def kill_gateway(self):
        """Returns the store that it leaves."""
        store = left_by_a_kill(self.gateway.settings.store)
        self.hang_up_on_all()
        for answer in self.unsaved_replays:
            answer.draws.clear()
        await self.gateway.stop()
        return store

    async def restore(self, identity=None):
        """The trainer dies, alone or with everything else, and starts over from its checkpoint."""
        await self.let_tokens_flow()
        if self.chance(0.5):
            self.hang_up_on_all()
        else:
            self.story.append("  the gateway dies too")
            self.unsaved_replays = []
            store = await self.kill_gateway()
            for server in self.servers if self.chance(0.5) else ():
                await self.restart(server)
            self.gateway = await self.world.gateway(*self.servers, store=store, **SETTINGS)
        self.to_ask_again += [answer.question for answer in self.untrained]
        self.untrained, self.lineage = [], list(self.saved_lineage)
        if self.has_updated:
            await self.publish()
        await self.gateway.tell("restored", step=self.saved_step, identity=identity)
        self.unsaved_replays = []
        await self.until_all_serve()

    async def catch_up(self):
        """The trainer serves steps that it has not saved, dies up to three times, and trains them again.

        Its last life may train other weights, which one of the guards can see.
        """
        await self.save()
        steps = [(self.new_question(), next(self.numbers)) for _ in range(self.random.randrange(2, 4))]
        await self.train_steps(steps)
        for _ in range(self.random.randrange(3)):
            await self.restore()
            await self.train_steps(steps[: self.random.randrange(len(steps))])
        changes = [None, None, None, "identity", "calls", *["weights"] * (not self.setup.scores_alike)]
        change = self.random.choice(changes)
        self.story.append(f"  the last life has this change: {change}")
        if change:
            at = 0 if change == "identity" else self.random.randrange(len(steps))
            steps[at:] = [
                (self.new_question() if change == "calls" else question, next(self.numbers))
                for question, _ in steps[at:]
            ]
        await self.restore(identity="other" if change == "identity" else None)
        answers = await self.train_steps(steps)
        rebuilt = {weights for _, weights in steps}
        self.seen["a rebuilt step's tokens"] += any(
            answer in self.unsaved_replays and {draw.weights for draw in answer.draws} <= rebuilt
            for answer in answers
        )
        self.saved_step += len(steps)
        await self.save()

    def new_question(self):
        return Question(next(self.numbers), next(self.numbers), self.chance(0.5), None)

    async def train_steps(self, steps):
        """Each step is a question to train on, and the weights that come of it. Returns their answers."""
        answers = []
        self.to_ask_again = [question for question in self.to_ask_again if question.prompt in SHARED_PROMPTS]
        for step, (question, weights) in enumerate(steps, self.saved_step + 1):
            request = self.ask_for(question)
            request.may_lack_versions = True
            await request.task
            answers += [answer for answer in self.untrained if answer.question == question]
            await self.get_into_mid_answer()
            self.lineage.append(weights)
            await self.publish(goes_around=self.chance(0.3))
            await self.gateway.tell("serving", step=step, trained=[answers[-1].call_id])
            await self.until_all_compared()
        return answers

    async def until_all_compared(self):
        """A step that has no fingerprint cannot be told from other weights."""
        while any(
            upstream["fingerprint"] != "compared" for upstream in (await self.gateway.status())["upstreams"]
        ):
            await self.until_all_serve()

    async def replay_in_another_order(self):
        """After a restore, a new seed comes first for a prompt. It gets the call of one that comes later."""
        prompt = next(self.numbers)
        first, second = (Question(prompt, next(self.numbers), self.chance(0.5), None) for _ in range(2))
        await self.save()
        await self.ask_for(first).task
        await self.restore()
        if first in self.to_ask_again:
            self.to_ask_again.remove(first)
            await self.ask_for(second).task
            if self.chance(0.5):
                await self.save()
                await self.gateway_kill()
            await self.ask_for(first).task


SETUPS = {
    "one vLLM": [
        Setup(COMPLETIONS, 1),
        Setup(TOKENS, 1, keys_noise=False, scores_alike=True),
        Setup(COMPLETIONS, 1, hides_start_time=True),
    ],
    "several vLLM": [
        Setup(TOKENS, 2, keys_noise=False, scores_alike=True),
        Setup(COMPLETIONS, 3),
        Setup(COMPLETIONS, 2, scores_alike=True, hides_start_time=True),
    ],
    "SGLang": [Setup(GENERATE, 2), Setup(GENERATE, 1), Setup(GENERATE, 3, scores_alike=True)],
}
"""The quick test runs the first of each list."""


@pytest.mark.soak
@pytest.mark.parametrize(
    "fleet", [pytest.param(name, marks=() if name == "one vLLM" else pytest.mark.slow) for name in SETUPS]
)
async def test_every_token_has_its_true_version_and_no_sample_is_given_twice(
    world, monkeypatch, rounds, fleet, in_memory_or_packed
):
    monkeypatch.setattr(config, "LABEL_CHECK_EVERY", 0.02)
    monkeypatch.setattr(config, "TRIAL_LEAD", 0.002)  # The servers hold requests back on purpose.
    monkeypatch.setattr(config, "REPLY_ORDER_WAIT", 0.02)
    for seed, setup in zip(range(rounds(1, 18)), itertools.cycle(SETUPS[fleet])):
        await play(world, setup, f"{fleet} {seed}", rounds(1, 3), rounds(fleet == "one vLLM", True))


async def play(world, setup, seed, times, catches_up):
    trainer = Trainer(world, setup, seed)
    always = [
        trainer.server_restart,
        trainer.broken_stream,
        trainer.hang_up_and_retry,
        trainer.lost_reply,
        trainer.save,
        trainer.gateway_kill,
        trainer.restore,
    ]
    before_updates = [] if setup.scores_alike else [trainer.another_checkpoint]
    updates = [trainer.update_through, *[trainer.update_around] * 3, trainer.failed_update]
    outcomes = ["streamed", "whole", "reused tokens", "another seed's call", "several weights in one answer"]
    if catches_up:
        updates.append(trainer.catch_up)
        outcomes.append("a rebuilt step's tokens")
    try:
        async with AsyncExitStack() as stack:
            await trainer.start(stack)
            await trainer.play([*always, *before_updates, trainer.replay_in_another_order], times)
            trainer.seen.clear()
            await trainer.update_through()
            await trainer.play(always + updates, times, outcomes)
            await trainer.finish_requests()
            await trainer.gateway.stop()
    except BaseException as error:
        error.add_note("\n".join([f"With the seed {seed!r}, the last events were:", *trainer.story[-40:]]))
        raise
