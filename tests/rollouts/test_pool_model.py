"""A trainer uses a pool while seeded faults strike, and each group is held to what the servers really did.

The seed fixes the faults and their order. Where each one meets the running requests is left to timing.
"""

import asyncio
import itertools
import random
import time
from collections import Counter
from contextlib import suppress
from functools import partial
from typing import ClassVar, NamedTuple

import pytest
from served import Job, ServerThread, UpdateFailedError, post, update_route
from waiting import STUCK_TIMEOUT, returns
from witness import Witness, WitnessedServer, shuffled_faults

from rl_checkpoint import config
from rl_checkpoint.engines import WeightsError
from rl_checkpoint.engines.openai import OpenAIEngine
from rl_checkpoint.engines.sglang import SGLangEngine
from rl_checkpoint.rollouts import EpisodeError

TURN, SAMPLES, AHEAD = 6, 2, 3
FULL_LENGTH = 2 * (1 + TURN)


class Setup(NamedTuple):
    kind: str
    engine_class: type
    servers: int
    workers: int
    keys_noise: bool = True
    scores_alike: bool = False
    hides_start_time: bool = False


class Sandbox:
    """A list of numbers. Those that are open are in `running`, where a fault can find one."""

    running: ClassVar = []
    seen: ClassVar = Counter()

    def __init__(self):
        self.numbers, self.is_lost = [], False
        self.running.append(self)

    async def add(self, number):
        if self.is_lost:
            raise ConnectionError("the sandbox is gone")
        self.numbers.append(number)
        return sorted(self.numbers)

    async def close(self):
        self.running.remove(self)


class SandboxWithSnapshots(Sandbox):
    async def snapshot(self):
        return self.numbers

    @classmethod
    def restore(cls, snapshot):
        cls.seen["a restored snapshot"] += 1
        sandbox = cls()
        sandbox.numbers = snapshot
        return sandbox


async def two_turns(episode, task):
    """Two branches put sums of the first turn into a sandbox, which must still have them after the second."""
    first = (await episode.generate([task], max_tokens=TURN)).token_ids
    kind = SandboxWithSnapshots if episode.sample else Sandbox
    async with episode.environment(kind) as box:

        async def branch(tokens):
            total = await episode.step(partial(sum, tokens), pure=True)
            await box.add(total)
            return total

        sums = await asyncio.gather(branch(first[:2]), branch(first[2:]))
        second = (await episode.generate([ord("?")], max_tokens=TURN)).token_ids
        return [sums, await box.add(sum(second))]


def soon(condition):
    """Whether it comes true in a short while. It need not: a restarted server waits for the next `take`."""
    deadline = time.monotonic() + 0.3
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.002)
    return condition()


class Trainer:
    """The model: what a trainer knows of its weights, its checkpoint and the groups that it has trained on.

    Group n has the prompt `[n + 1]`.
    """

    def __init__(self, store, thread, setup, seed):
        self.thread, self.random = thread, random.Random(seed)
        self.witness = Witness()
        self.servers = [thread.start(WitnessedServer(self.witness, setup.kind)) for _ in range(setup.servers)]
        for server in self.servers:
            server.keys_noise, server.scores_alike = setup.keys_noise, setup.scores_alike
            server.hides_start_time = setup.hides_start_time
        self.job = Job(
            store,
            list(itertools.islice(itertools.cycle(self.servers), setup.workers)),
            setup.engine_class,
            two_turns,
            range(1, 10_000),
            samples=SAMPLES,
            ahead=AHEAD,
            sampling={"seed": 1},
        )
        self.numbers = itertools.count(10)
        """New weights and labels."""
        self.lineage = [0]
        """The weights of each step up to the present one."""
        self.trained = []
        """For each group that was taken, its draws."""
        self.saved_lineage, self.saved_groups = [0], 0
        self.recipe = 0
        """It changes when the job restarts with other training."""
        self.outcomes = {}
        """The weights that come of training given weights on given groups, by a given recipe."""
        self.path, self.lost_path = [], []
        """The takes and updates since the save, and those of them that a kill has undone."""
        self.draws_at_kill = 0
        self.has_restarted = False
        """Whether a server has restarted since the last update, so that `take` may yet load the weights."""
        self.under_way = None
        """A fault that goes on while the trainer waits in `take`."""
        self.seen, self.story = Counter(), []

    def play(self, faults, times, wanted=()):
        for fault in shuffled_faults(faults, times, wanted, self.seen, self.random):
            self.play_round(fault, is_idle=self.chance(0.2))

    def play_round(self, fault, *, is_idle=False):
        """Takes a group, which leaves the next ones in mid-answer or finished, and strikes."""
        next_prompt = len(self.trained) + 1
        limits = {next_prompt + ahead: self.random.randrange(3, FULL_LENGTH) for ahead in range(1, AHEAD)}
        self.hold({} if is_idle else limits)
        self.take()
        newest = next_prompt + AHEAD - 1
        length = FULL_LENGTH if is_idle else limits[newest] - 1
        soon(lambda: self.witness.longest.get(newest, 0) >= length)
        self.let_time_pass()
        was_busy = any(server.running for server in self.servers)
        self.story.append(f"{fault.__name__}, {'busy' if was_busy else 'idle'}")
        has_fired = fault() is not False
        self.seen[fault.__name__] += was_busy and has_fired

    def chance(self, probability):
        return self.random.random() < probability

    def let_time_pass(self):
        time.sleep(self.random.choice([0, 0, 0.002, 0.02]))

    def hold(self, limits):
        self.witness.limits = limits
        for server in self.servers:
            self.thread.call(server.limits_changed)

    def let_tokens_flow(self):
        """Half of the faults meet requests that are held, and half meet tokens on their way."""
        if self.chance(0.5):
            self.hold({prompt: limit + 4 for prompt, limit in self.witness.limits.items()})

    def take(self):
        group = self.take_despite_failures()
        if self.under_way:
            self.under_way.result(STUCK_TIMEOUT)
        assert group.number == len(self.trained)
        group_draws = set()
        for prefix, result in zip(group.prefixes, group.results, strict=True):
            assert len(prefix.prompt_ids) + len(prefix.token_ids) == FULL_LENGTH
            tokens, logprobs = prefix.token_ids.tolist(), prefix.logprobs.tolist()
            sums = [sum(tokens[:2]), sum(tokens[2:TURN])]
            assert result == [sums, sorted([*sums, sum(tokens[-TURN:])])]
            draws = self.witness.draws_of([group.task], tokens, logprobs, prefix.loss_mask)
            weights = [draw.weights for draw in draws]
            versions = prefix.policy_versions[prefix.loss_mask].tolist()
            self.story.append(f"  {prefix.call_id} has versions {versions} and weights {weights}")
            assert versions == sorted(versions) and versions[-1] < len(self.lineage)
            assert weights == [self.lineage[version] for version in versions]
            assert not group_draws & set(draws), "two episodes have one sample"
            assert len({draw.noise for draw in draws}) == len(draws), (
                "an episode has drawn with one noise twice"
            )
            group_draws |= set(draws)
            self.seen["several weights in one answer"] += len(set(weights)) > 1
            self.seen["tokens from before a kill"] += -logprobs[0] < self.draws_at_kill
        self.trained.append(group_draws)
        self.path.append(group_draws)
        if self.has_restarted and self.lineage[-1] != 0:
            self.seen["weights loaded again"] += all(
                each.weights == self.lineage[-1] for each in self.servers
            )

    def take_despite_failures(self):
        while True:
            try:
                (group,) = returns(self.job.pool.take, 1)
            except EpisodeError as error:
                assert "the sandbox is gone" in str(error) and error.samples
                self.seen["a failed sample"] += 1
                if self.seen["a failed sample"] % 2:  # Any others are replayed.
                    self.story.append(f"  sample {error.samples[0]} of group {error.group} is drawn again")
                    self.job.pool.redraw(error.group, error.samples[:1])
                    self.seen["a sample drawn again"] += 1
            else:
                self.seen["a restored snapshot"] += Sandbox.seen.pop("a restored snapshot", 0)
                return group

    def train(self):
        """Training is repeatable: the same weights, groups and recipe give the same new weights."""
        cause = self.lineage[-1], tuple(map(frozenset, self.trained)), self.recipe
        self.lineage.append(self.outcomes.setdefault(cause, next(self.numbers)))
        self.path.append("update")

    def publish(self):
        step, weights = len(self.lineage) - 1, self.lineage[-1]
        self.story.append(f"  step {step} has weights {weights}")
        label = {"weight_version": f"step-{step}-{weights}"} if self.chance(0.5) else {}
        self.witness.wanted.add(weights)
        returns(self.job.pool.update_weights, step, {"weights": weights} | label)
        self.witness.wanted = {weights}
        self.has_restarted = False

    def expect_refusal(self):
        """Groups that had ended may still come. Then `take` refuses until the weights are loaded."""
        self.hold({})
        with pytest.raises(WeightsError):
            for _ in range(3 * AHEAD):
                self.take()
        with pytest.raises(WeightsError):
            returns(self.job.pool.take, 1)
        self.seen["refusal"] += 1

    def busiest_server(self):
        return max(self.servers, key=lambda server: server.running)

    def restart(self, server):
        """Returns a future of the restart."""

        async def restart(downtime):
            await server.kill()
            await asyncio.sleep(downtime)
            await server.start()

        self.story.append(f"  server {self.servers.index(server)} restarts")
        return self.thread.begin(restart(self.random.choice([0, 0, 0.03])))

    # Faults. One that returns False has found nothing to strike.

    def update(self):
        self.let_tokens_flow()
        self.train()
        self.publish()

    def failed_update(self):
        self.random.choice(self.servers).fails_next_update = True
        self.train()
        with pytest.raises(UpdateFailedError):
            self.publish()
        self.let_tokens_flow()
        self.let_time_pass()
        self.publish()

    def update_around(self):
        """Someone else updates a server. The trainer learns of it, or happens to update or die first."""
        server, number = self.busiest_server(), next(self.numbers)
        self.let_tokens_flow()
        body = {"weights": number, "weight_version": str(number)}
        if server.kind == "sglang":
            self.thread.run(post(server, "/pause_generation", {"mode": "in_place"}))
        self.thread.run(post(server, update_route(server), body))
        if server.kind == "sglang":
            self.thread.run(post(server, "/continue_generation", {}))
        self.let_tokens_flow()
        self.let_time_pass()
        sequel = self.random.choice(["take", "take", "update", "kill"])
        self.story.append(f"  then {sequel}")
        if sequel == "take" and self.has_restarted:
            self.hold({})
            with suppress(WeightsError):
                for _ in range(AHEAD):
                    self.take()
        elif sequel == "take":
            self.expect_refusal()
        return self.kill() if sequel == "kill" else self.update()

    def server_restart(self):
        self.let_tokens_flow()
        self.has_restarted = True
        self.under_way = self.restart(self.busiest_server())
        if self.chance(0.6):
            self.under_way.result(STUCK_TIMEOUT)
            self.let_tokens_flow()
            self.let_time_pass()
            if len(self.lineage) > 1 and self.chance(0.3):
                self.update()

    def another_checkpoint(self):
        """At step 0, a server comes back with other weights under the same name. The job may restart too."""
        server, job_dies = self.busiest_server(), self.chance(0.5)
        if job_dies:
            self.job.stream_now()
            self.die()
        server.first_weights = next(self.numbers)
        self.restart(server).result(STUCK_TIMEOUT)
        if job_dies:
            self.job.start()
        self.expect_refusal()
        self.update()

    def broken_stream(self):
        return self.thread.call(self.busiest_server().break_stream)

    def lost_sandbox(self):
        """The sandboxes of all episodes in flight are gone, which their next calls find out."""
        for sandbox in (lost := list(Sandbox.running)):
            sandbox.is_lost = True
        self.hold({})
        for _ in range(AHEAD - 1):
            self.take()
        return bool(lost)

    def busy_server(self):
        """A server turns two requests away, which are then retried."""
        server = self.busiest_server()
        server.errors += [(status, {"error": {"message": "try again"}}) for status in (429, 503)]
        return self.thread.call(server.break_stream) and soon(lambda: not server.errors)

    def save(self):
        """The trainer makes a step, and saves it before or after it serves the new weights."""
        self.let_tokens_flow()
        self.train()
        is_served_first = self.chance(0.5)
        if is_served_first:
            self.publish()
        returns(self.job.pool.save, len(self.lineage) - 1, {"groups": len(self.trained)})
        self.saved_lineage, self.saved_groups = list(self.lineage), len(self.trained)
        self.path = []
        if not is_served_first:
            self.publish()

    def die(self):
        self.job.kill()
        self.draws_at_kill = len(self.witness.draws)
        self.seen["lost weights"] += self.lineage != self.saved_lineage
        self.lineage, self.trained = list(self.saved_lineage), self.trained[: self.saved_groups]
        self.path, self.lost_path = [], self.path

    def kill(self):
        """The job dies, which hangs up on its requests, and starts over from its checkpoint."""
        if self.chance(0.5):
            self.job.stream_now()
        self.let_tokens_flow()
        self.die()
        for server in self.servers if self.chance(0.5) else ():
            self.restart(server).result(STUCK_TIMEOUT)
        self.job.start()
        assert self.job.pool.step == len(self.lineage) - 1
        assert self.job.pool.state.get("groups", 0) == len(self.trained)
        self.publish()

    def unsaved_steps(self):
        """Two steps after a save, and a take under the newest weights, which gives them a fingerprint."""
        self.save()
        for _ in range(2):
            self.play_round(self.update)
        self.play_round(self.broken_stream)
        self.job.stream_now()

    def catch_up(self):
        """The job dies, and trains its lost steps again. It may die once more on the way."""
        self.unsaved_steps()
        self.kill()
        lost = self.lost_path
        if self.chance(0.5):
            self.retrace(lost[: self.random.randrange(len(lost))])
            self.kill()
            self.seen["a kill in a catch-up"] += 1
        self.retrace(lost)
        assert self.path == lost, "a lost step was generated again"
        assert not self.job.pool.catching_up

    def changed_training(self):
        """The job dies, and comes back with other training. Its identity says so if no fingerprint can."""
        self.unsaved_steps()
        self.recipe += 1
        if self.servers[0].scores_alike or self.chance(0.3):
            self.job.options["identity"] = self.recipe
        self.kill()
        self.retrace(self.lost_path)
        return self.path != self.lost_path  # Those groups may all be of the saved weights.

    def retrace(self, path):
        self.hold({})
        for event in path:
            self.update() if event == "update" else self.take()


SETUPS = {
    "one vLLM": [
        Setup("vllm", OpenAIEngine, servers=1, workers=1),
        Setup("vllm", OpenAIEngine, servers=1, workers=2, keys_noise=False),
        Setup("vllm", OpenAIEngine, servers=1, workers=1, scores_alike=True, hides_start_time=True),
    ],
    "several vLLM": [
        Setup("vllm", OpenAIEngine, servers=2, workers=2, keys_noise=False, scores_alike=True),
        Setup("vllm", OpenAIEngine, servers=2, workers=3),
    ],
    "SGLang": [
        Setup("sglang", SGLangEngine, servers=2, workers=2),
        Setup("sglang", OpenAIEngine, servers=1, workers=1, scores_alike=True),
        Setup("sglang", SGLangEngine, servers=1, workers=2),
    ],
}
"""The quick test runs the first of each list."""


@pytest.mark.soak
@pytest.mark.parametrize(
    "fleet", [pytest.param(name, marks=() if name == "several vLLM" else pytest.mark.slow) for name in SETUPS]
)
def test_every_token_has_its_true_version_and_each_task_is_trained_once(tmp_path, monkeypatch, rounds, fleet):
    monkeypatch.setattr(config, "ENGINE_BACKOFF", config.ENGINE_BACKOFF._replace(first=0.005, longest=0.05))
    monkeypatch.setattr(config, "UPSTREAM_POLL_DOWN", 0.01)
    monkeypatch.setattr(config, "UPSTREAM_POLL_UP", 0.05)
    monkeypatch.setattr(config, "LABEL_CHECK_EVERY", 0.02)
    for seed, setup in zip(range(rounds(1, 18)), itertools.cycle(SETUPS[fleet])):
        play(tmp_path / str(seed) / "store", setup, f"{fleet} {seed}", times=rounds(1, 3))


def play(store, setup, seed, times):
    with ServerThread() as thread:
        trainer = Trainer(store, thread, setup, seed)
        faults = [
            trainer.update,
            trainer.failed_update,
            trainer.update_around,
            trainer.server_restart,
            trainer.broken_stream,
            trainer.busy_server,
            trainer.lost_sandbox,
            trainer.save,
            trainer.kill,
            trainer.catch_up,
            trainer.changed_training,
        ]
        outcomes = [
            "refusal",
            "lost weights",
            "tokens from before a kill",
            "several weights in one answer",
            "weights loaded again",
            "a kill in a catch-up",
            "a failed sample",
            "a sample drawn again",
            "a restored snapshot",
        ]
        try:
            with trainer.job:
                trainer.job.start()
                trainer.play_round(trainer.server_restart)
                if not setup.scores_alike:
                    trainer.play_round(trainer.another_checkpoint)
                trainer.seen.clear()
                trainer.play(faults, times, outcomes)
                trainer.hold({})
                for _ in range(AHEAD):
                    trainer.take()
            assert not Sandbox.running
        except BaseException as error:
            error.add_note(
                "\n".join([f"With the seed {seed!r}, the last events were:", *trainer.story[-40:]])
            )
            raise
