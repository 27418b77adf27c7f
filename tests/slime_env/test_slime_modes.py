"""slime's loops, rollout manager and flags in this process, before a scripted server and with no Ray."""

import asyncio
import json
import random
import sys
import time
from argparse import Namespace
from contextlib import AsyncExitStack, suppress
from copy import copy
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest
import ray
import real_engines
import slime_job
import torch
import train
import train_async
from gateways import GENERATE, World
from scripted_server import weights_of
from slime.ray import placement_group, rollout
from slime.rollout import fully_async_rollout, sglang_rollout
from slime.rollout.data_source import RolloutDataSource
from slime.utils import http_utils
from tiny_llama import save_byte_tokenizer

from rl_checkpoint import config
from rl_checkpoint.gateway import GatewayError
from rl_checkpoint.trainers.slime import checkpointed

pytestmark = pytest.mark.anyio
HERE = __name__


class KilledError(Exception):
    pass


class AtOnce:
    """An actor's handle whose calls run as they are sent, which is the order in which Ray would run them."""

    def __init__(self, actor):
        self._actor = actor

    def __getattr__(self, name):
        return SimpleNamespace(remote=getattr(self._actor, name))


class Trainer:
    """Its weights are a number: a hundred times the step, and a hash of all that it has trained on."""

    def __init__(self, job, args):
        self.job, self.args, self.pushes, self.unfinished = job, args, 0, None

    def create(self, rollout_manager):
        rollout_manager.set_train_parallel_config.remote(slime_job.PARALLEL)
        latest = Path(self.args.load, slime_job.LATEST)
        self.weights = int(latest.read_text()) if latest.exists() else 0
        return [self.weights // 100]

    def async_train(self, rollout_id, batch):
        data = batch[0].inner
        pairs = zip(data["tokens"], data["rollout_log_probs"], strict=True)
        self.job.batches[rollout_id] = sorted(
            (bytes(ids.clamp(max=255).tolist()), set(weights_of(logprobs.tolist())))
            for ids, logprobs in pairs
        )
        if rollout_id == self.job.dies_at:
            raise KilledError
        self.weights = (rollout_id + 1) * 100 + (self.weights + slime_job.seed_of(batch)) % 100
        self.job.weights[rollout_id + 1] = self.weights

    def save_model(self, rollout_id, force_sync):
        is_late = self.args.async_save and not force_sync
        finished, self.unfinished = self.unfinished if is_late else self.weights, self.weights
        if finished:
            Path(self.args.save).mkdir(exist_ok=True)
            Path(self.args.save, slime_job.LATEST).write_text(str(finished))

    def update_weights(self):
        self.pushes += 1
        if self.pushes > 1 or self.args.update_weight_mode != "delta":
            body = {"weights": self.weights, "weight_version": str(self.pushes)}
            real_engines.post(f"{self.job.server.root}/update_weights_from_disk", body)

    def clear_memory(self):
        pass


class Job:
    """`batches` has, for each rollout of the last start, each sample's tokens and the weights behind them."""

    def __init__(self, folder, world, server, gateway, patch):
        self.folder, self.world, self.server, self.gateway, self.patch = folder, world, server, gateway, patch
        self.loop, self.weights = train, {0: 0}
        self.write_prompts(5)  # Each comes again within three rollouts.
        self.settings = {
            "data-source-path": "rl_checkpoint.trainers.slime.DataSource",
            "custom-rm-path": "slime_job.reward",
            "hf-checkpoint": folder / "model",
            "ref-load": folder / "model",
            "load": folder / "checkpoints",
            "save": folder / "checkpoints",
            "save-interval": 4,
            "prompt-data": folder / "prompts.jsonl",
            "num-rollout": 12,
            "rollout-num-gpus": 1,
            "rollout-batch-size": 2,
            "n-samples-per-prompt": 2,
            "num-steps-per-rollout": 1,
            "rollout-max-response-len": 30,
        }

    def write_prompts(self, count):
        lines = (json.dumps({"input": f"Task {at}:"}) for at in range(count))
        (self.folder / "prompts.jsonl").write_text("\n".join(lines))

    async def start(self, dies_at=None):
        self.batches, self.dies_at = {}, dies_at
        address = {"sglang-router-ip": "127.0.0.1", "sglang-router-port": urlsplit(self.gateway.root).port}
        self.patch.setattr(sys, "argv", ["train.py", *real_engines.flags(address | self.settings)])
        self.patch.setattr(http_utils, "_http_client", None)
        self.patch.setattr(http_utils, "_post_actors", [])
        self.patch.setattr(http_utils, "_distributed_post_enabled", False)
        self.patch.setattr(placement_group, "RayTrainGroup", lambda args, **_: Trainer(self, args))
        sglang_rollout.GenerateState.clear_instances()
        EVALUATIONS.clear()
        await asyncio.to_thread(self.loop.train, train.parse_args())
        return self.batches

    async def killed_at(self, rollout_id):
        """Everything dies while that rollout is trained, and the server and the gateway start again."""
        with pytest.raises(KilledError):
            await self.start(rollout_id)
        self.gateway = await self.world.after_a_kill(self.gateway)
        await self.server.kill()
        await self.server.start()
        return self.batches

    def assert_weights(self, batches, step_of=lambda rollout_id: rollout_id):
        for rollout_id, batch in batches.items():
            assert all(drawn == {self.weights[step_of(rollout_id)]} for _, drawn in batch), rollout_id

    async def reused(self):
        return await self.gateway.count("tokens", "reused")


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
async def job(anyio_backend, tmp_path, monkeypatch):
    def manager(args, _):
        own = rollout.RolloutManager.__ray_actor_class__
        return AtOnce(own(type(args)(**vars(args)), None)), None

    def posters(args):
        post = lambda *given, **options: http_utils._post(http_utils._http_client, *given, **options)  # noqa: E731
        # The client's own hooks must not do the work.
        http_utils._http_client.event_hooks.update(request=Unhooked(), response=Unhooked())
        http_utils._post_actors = [AtOnce(SimpleNamespace(do_post=post))]

    for name in ("get", "put"):
        monkeypatch.setattr(ray, name, lambda value: value)
    for loop in (train, train_async):
        monkeypatch.setattr(loop, "create_placement_groups", lambda _: dict.fromkeys(("actor", "rollout")))
        monkeypatch.setattr(loop, "create_rollout_manager", manager)
    monkeypatch.setattr(rollout, "start_rollout_servers", lambda *_: ({}, []))
    monkeypatch.setattr(rollout, "Lock", SimpleNamespace(options=lambda **_: SimpleNamespace(remote=object)))
    monkeypatch.setattr(http_utils, "_init_ray_distributed_post", posters)
    monkeypatch.setattr(config, "UPSTREAM_POLL_DOWN", 0.01)
    save_byte_tokenizer(tmp_path / "model")
    async with AsyncExitStack() as stack:
        world = World(tmp_path, stack)
        server = await world.server(GENERATE)
        server.end_chance, server.ends_from = 0.1, 15
        yield Job(tmp_path, world, server, await world.gateway(server), monkeypatch)


class Unhooked(list):
    def append(self, _):
        pass


def assert_caught_up(before, after, rollout_ids):
    assert min(after) == rollout_ids[0]
    assert [after[at] for at in rollout_ids] == [before[at] for at in rollout_ids]


def shared(before, after, rollout_id):
    return {ids for ids, _ in before[rollout_id]} & {ids for ids, _ in after[rollout_id]}


@checkpointed
class OwnSource(RolloutDataSource):
    pass


def own_rollout(args, rollout_id, data_source, evaluation):
    """It returns a plain list, as slime still allows."""
    assert isinstance(data_source, OwnSource) and args.rollout_function_path == f"{HERE}.own_rollout"
    return sglang_rollout.generate_rollout(args, rollout_id, data_source).samples


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"data-source-path": f"{HERE}.OwnSource", "rollout-function-path": f"{HERE}.own_rollout"},
        {"custom-generate-function-path": "slime.rollout.sglang_streaming_rollout.generate_streaming"},
        {"use-distributed-post": True},
    ],
    ids=["plain", "own", "streaming", "distributed"],
)
async def test_a_job_catches_up_twice_and_trains_no_sample_twice(job, settings):
    job.settings |= settings
    first = await job.killed_at(7)
    second = await job.killed_at(5)
    third = await job.start()
    assert_caught_up(first, second, [4, 5])
    assert_caught_up(first, third, [4, 5, 6, 7])
    job.assert_weights(third)
    answers = [ids for batch in (first | third).values() for ids, _ in batch]
    assert len(set(answers)) == len(answers) == 12 * 4
    status = await job.gateway.status()
    assert (status["saved_step"], status["catch_up_tokens_dropped"]) == (12, 0)
    # The calls of the first two saves are released, unless they were streamed.
    assert status["kept"]["calls"] == 4 * 4 or "custom-generate-function-path" in settings


async def test_a_job_catches_up_before_its_first_save(job):
    assert_caught_up(await job.killed_at(2), await job.start(), [0, 1, 2])


async def test_a_stored_answer_has_the_weight_version_of_the_restarted_job(job):
    job.settings["save-debug-rollout-data"] = job.folder / "{rollout_id}.pt"
    assert_caught_up(await job.killed_at(7), await job.start(), [4, 5, 6, 7])
    for pushes, rollout_id in enumerate(range(4, 12), 1):
        samples = torch.load(job.folder / f"{rollout_id}.pt", weights_only=False)["samples"]
        assert [sample["weight_versions"] for sample in samples] == [[str(pushes)]] * 4


async def test_step_0_of_another_model_gets_nothing(job):
    await job.killed_at(2)
    (job.folder / "model/weights").write_text("others, with the same fingerprint")
    await job.start()
    assert await job.reused() == 0


async def test_another_checkpoint_of_the_same_step_gets_nothing(job):
    await job.killed_at(5)
    state = job.folder / "checkpoints/rollout/rl_checkpoint_3.pkl"
    older = state.read_bytes()
    (job.folder / "checkpoints" / slime_job.LATEST).unlink()
    await job.killed_at(5)
    state.write_bytes(older)
    await job.start()
    assert await job.reused() == 0


async def other_reward(args, sample):
    return 1.0


@pytest.mark.parametrize(
    ("change", "catches_up"),
    [
        ({"lr": 0.5}, False),
        ({"custom-rm-path": f"{HERE}.other_reward"}, False),
        ({"wandb-group": "again", "sglang-server-concurrency": 99, "save-interval": 2}, True),
    ],
)
async def test_only_the_same_job_catches_up(job, change, catches_up):
    before = await job.killed_at(7)
    job.settings |= change
    after = await job.start()
    assert [bool(shared(before, after, at)) for at in range(4, 8)] == [True] + [catches_up] * 3
    job.assert_weights(after)


EVALUATIONS = []


def note_evaluation(rollout_id, args, data, metrics):
    samples = data["aime"]["samples"]
    drawn = {weights for sample in samples for weights in weights_of(sample.rollout_log_probs)}
    EVALUATIONS.append((drawn, sorted(sample.tokens for sample in samples)))
    return True


@pytest.mark.parametrize("loop", [train, train_async])
async def test_an_evaluation_gets_only_the_answers_of_its_own_step(job, loop):
    """slime does not repeat the evaluation of the saved step, whose stored answers must go to no other."""
    job.loop = loop
    job.settings |= {"eval-interval": 2, "eval-prompt-data": job.folder / "prompts.jsonl"}
    job.settings |= {"custom-eval-rollout-log-function-path": f"{HERE}.note_evaluation"}
    before = await job.killed_at(7)
    of_step_6 = EVALUATIONS[-1]
    assert_caught_up(before, await job.start(), [4, 5, 6, 7])
    assert [drawn for drawn, _ in EVALUATIONS] == [{job.weights[step]} for step in (6, 8, 10, 12)]
    assert EVALUATIONS[0] == of_step_6


@pytest.mark.parametrize("interval", [1, 2, 3])
async def test_the_asynchronous_loop_catches_up_with_the_prompts_that_it_had_taken_ahead(job, interval):
    job.loop = train_async
    job.settings |= {"update-weights-interval": interval, "save-interval": 5}
    before = await job.killed_at(9)
    await job.killed_at(6)
    after = await job.start()
    assert_caught_up(before, after, [5, 6, 7, 8, 9])
    job.assert_weights(after, lambda rollout_id: (rollout_id - 1) // interval * interval)
    assert (await job.gateway.status())["catch_up_tokens_dropped"] == 0


@pytest.mark.parametrize("loop", [train, train_async])
@pytest.mark.parametrize(("dies_at", "restored"), [(5, 0), (10, 4)])
async def test_a_job_catches_up_past_a_save_that_never_finished(job, loop, dies_at, restored):
    job.loop, job.settings["async-save"] = loop, True
    assert_caught_up(await job.killed_at(dies_at), await job.start(), range(restored, dies_at + 1))


def has_both_rewards(args, samples):
    return len({sample.reward for sample in samples}) > 1


async def slow_reward(args, sample):
    """The groups are scored in another order at each start."""
    await asyncio.sleep(random.random() / 20)
    return await slime_job.reward(args, sample)


@pytest.mark.parametrize(("loop", "lag"), [(train, 0), (train_async, 1)])
async def test_a_job_that_filters_its_groups_and_trains_the_first_scored_catches_up(job, loop, lag):
    job.loop = loop
    job.settings |= {
        "dynamic-sampling-filter-path": f"{HERE}.has_both_rewards",
        "over-sampling-batch-size": 3,
    }
    job.settings |= {"custom-rm-path": f"{HERE}.slow_reward"}
    job.write_prompts(50)
    before = await job.killed_at(7)
    assert len(job.server.requests) > (8 + lag) * 6, "no rollout had to ask for more groups"
    await job.killed_at(5)
    after = await job.start()
    assert_caught_up(before, after, [4, 5, 6, 7])
    job.assert_weights(after, lambda rollout_id: rollout_id - lag)


def see_all_groups(args, groups, data_source):
    pass


async def test_groups_that_race_again_get_no_token_of_lost_weights(job):
    job.settings |= {"over-sampling-batch-size": 8, "custom-rm-path": f"{HERE}.slow_reward"}
    job.settings["rollout-all-samples-process-path"] = f"{HERE}.see_all_groups"
    job.write_prompts(50)
    await job.killed_at(7)
    job.assert_weights(await job.start())
    assert (await job.gateway.status())["catch_up_tokens_dropped"]


@pytest.fixture
def aborted(job, monkeypatch):
    """slime asks for three groups and needs two. The answers to each third prompt halt for a while."""
    server, may_go_on, ended = job.server, job.server._may_go_on, []

    async def halting(generation, position):
        if position == 12 and not generation.is_probe and generation.ids[5] % 3 == 0:
            with suppress(TimeoutError):
                await asyncio.wait_for(server._until(lambda: generation.is_aborted), 2)
            ended.extend([generation] * generation.is_aborted)
        return await may_go_on(generation, position)

    monkeypatch.setattr(server, "_may_go_on", halting)
    job.write_prompts(6)
    job.settings |= {"over-sampling-batch-size": 3, "num-rollout": 9}
    return ended


async def test_a_job_that_aborts_what_it_does_not_need_catches_up_and_generates_none_of_that(job, aborted):
    before = await job.killed_at(7)
    assert len(aborted) >= 8
    generated = job.server.generated
    assert_caught_up(before, await job.killed_at(7), [4, 5, 6, 7])
    assert job.server.generated == generated


@pytest.fixture
def top_p(job, monkeypatch):
    """Only slime's own build of SGLang sends each token's nucleus, so the batches are made without it."""
    manager = rollout.RolloutManager.__ray_actor_class__
    convert = manager._convert_samples_to_train_data

    def without_nucleus(self, samples):
        self = copy(self)
        self.args = Namespace(**vars(self.args) | {"rollout_top_p": 1.0})
        return convert(self, samples)

    monkeypatch.setattr(manager, "_convert_samples_to_train_data", without_nucleus)
    job.settings["rollout-top-p"] = 0.9


async def test_with_top_p_calls_are_recorded_whole_and_catch_up(job, top_p):
    assert_caught_up(await job.killed_at(7), await job.start(), [4, 5, 6, 7])
    assert (await job.gateway.status())["counts"]["requests"].keys() == {"whole"}


async def test_with_top_p_and_aborts_no_token_is_of_lost_weights(job, top_p, aborted):
    await job.killed_at(7)
    assert aborted
    job.assert_weights(await job.start())


async def test_partial_rollouts_get_no_token_of_lost_weights_and_do_not_wait_for_them(job, aborted):
    """slime does not save its buffer of partial answers, so the restart has other batches."""
    job.settings["partial-rollout"] = True
    before = await job.killed_at(7)
    assert any(len(drawn) > 1 for batch in before.values() for _, drawn in batch)
    async with asyncio.timeout(config.CATCH_UP_WAIT / 2):
        after = await job.start()
    assert after[4] != before[4] and (await job.gateway.status())["catch_up_tokens_dropped"]
    for rollout_id, batch in after.items():
        assert all(drawn <= {job.weights[step] for step in range(4, rollout_id + 1)} for _, drawn in batch)


async def test_the_fully_asynchronous_rollout_says_that_it_cannot_catch_up(job, monkeypatch, caplog):
    def train_slowly(*arguments):
        """Its worker asks for more groups once a second."""
        time.sleep(1.2)
        return async_train(*arguments)

    async_train, job.loop = Trainer.async_train, train_async
    monkeypatch.setattr(Trainer, "async_train", train_slowly)
    job.settings["rollout-function-path"] = "slime.rollout.fully_async_rollout.generate_rollout_fully_async"
    job.settings |= {"sglang-server-concurrency": 8, "save-interval": 2, "num-rollout": 4}
    for dies_at in (3, None):
        with suppress(KilledError):
            await job.start(dies_at)
        await asyncio.to_thread(fully_async_rollout._stop_global_worker)
    assert min(job.batches) == 2 and "between its rollouts" in caplog.text
    assert await job.reused() == 0


async def own_client(args, sample, sampling_params):
    url = f"http://{args.sglang_router_ip}:{args.sglang_router_port}/generate"
    sample.tokens = list(sample.prompt.encode())
    body = {"input_ids": sample.tokens, "sampling_params": sampling_params, "return_logprob": True}
    meta = json.loads(await asyncio.to_thread(real_engines.post, url, body))["meta_info"]
    logprobs, ids, _ = zip(*meta["output_token_logprobs"], strict=True)
    sample.append_response_tokens(args, tokens=ids, log_probs=logprobs, meta_info=meta)
    return sample


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"custom-generate-function-path": f"{HERE}.own_client"}, "slime's own HTTP client"),
        (
            {
                "update-weight-mode": "delta",
                "update-weight-transport": "disk",
                "update-weight-disk-dir": "unused",
                "update-weight-local-checkpoint-dir": "unused",
            },
            "does not send the restored weights",
        ),
    ],
)
async def test_a_job_that_cannot_catch_up_says_so_and_gets_no_stored_call(job, settings, cause, caplog):
    job.settings |= settings
    await job.killed_at(7)
    assert min(await job.start()) == 4
    assert await job.reused() == 0
    assert cause in caplog.text


async def test_a_job_whose_router_is_no_gateway_ends_before_it_trains(job):
    job.settings["sglang-router-port"] = job.server.port
    with pytest.raises(GatewayError, match="is no gateway"):
        await job.start()
