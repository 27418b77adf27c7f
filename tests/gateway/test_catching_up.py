"""A trainer that restores its checkpoint gets the calls of the steps that it had served and not saved."""

import asyncio
from dataclasses import replace

import pytest
from gateways import PROMPT, RefusedError, drawn, eventually
from scripted_server import weights_of
from waiting import STUCK_TIMEOUT

from rl_checkpoint import config
from rl_checkpoint.cli.main import main
from rl_checkpoint.gateway.reply_order import ReplyOrder
from rl_checkpoint.trainers.reporter import Reporter

pytestmark = pytest.mark.anyio


def ids_of(samples):
    return [sample.note["call_id"] for sample in samples]


def reused(samples):
    return [sample.note["reused_tokens"] for sample in samples]


def versions_of(sample):
    return [(span["version"], span["end"]) for span in sample.note["versions"]]


class Job:
    """A synchronous trainer. Step n has the weights n, and asks for the prompt n + 1."""

    def __init__(self, world, server, gateway):
        self.world, self.server, self.gateway = world, server, gateway

    async def restore(self, step, **options):
        await self.gateway.update(step)
        self.answer = await self.gateway.tell("restored", step=step, **options)
        return self

    async def serve(self, step, trained=(), weights=None):
        await self.gateway.update(step if weights is None else weights)
        return await self.gateway.tell("serving", step=step, trained=ids_of(trained))

    async def ask(self, step, batch=1):
        """It ends once the step has its fingerprint, which is taken beside the requests."""
        samples = await asyncio.gather(
            *(self.gateway.sample(prompt=[step + 1], seed=n) for n in range(batch))
        )

        async def is_compared():
            return (await self.gateway.status())["upstreams"][0]["fingerprint"] != "not taken yet"

        await eventually(is_compared)
        return samples

    async def train(self, start, end, batch=1):
        """Trains until it serves step `end`, and returns its samples."""
        samples = []
        for step in range(start, end):
            samples += (trained := await self.ask(step, batch))
            await self.serve(step + 1, trained)
        return samples

    async def kill_everything(self):
        self.gateway = await self.world.after_a_kill(self.gateway)
        await self.server.kill()
        await self.server.start()

    async def left(self):
        return (await self.gateway.status())["catch_up_steps_left"]


@pytest.fixture
def start(world, monkeypatch):
    monkeypatch.setattr(config, "LABEL_CHECK_EVERY", 0.002)

    async def start(restored=None, **settings):
        server = await world.server()
        return await Job(world, server, await world.gateway(server, **settings)).restore(0, **restored or {})

    return start


async def test_three_kills_cost_no_token_and_the_catch_up_shows(start, world, caplog, capsys):
    job = await start(keep_versions=1)
    first = await job.train(0, 4)
    await job.gateway.service.control._expire()
    await job.kill_everything()
    await job.restore(0)
    assert job.answer["catch_up_steps_left"] == 4 and "from step 0 to step 4: 24 tokens" in caplog.text
    await job.train(0, 2)
    await job.restore(0)
    await job.train(0, 1)
    await job.kill_everything()
    await job.restore(0)
    again = await job.train(0, 4)
    assert [sample[:4] for sample in again] == [sample[:4] for sample in first] and job.server.generated == 32
    assert versions_of(again[3]) == [(job.answer["version"] + 3, 8)] and again[3].note["age"] == 0

    assert "caught up to step 4: the store had 24 tokens" in caplog.text
    async with world.session.get(f"{job.gateway.root}/rl-checkpoint/metrics") as response:
        assert "rl_checkpoint_gateway_catch_up_tokens_total 24.0" in await response.text()

    def is_in_history():
        assert main(["history", job.gateway.settings.store]) == 0
        return "gave back 24 tokens" in capsys.readouterr().out

    await eventually(is_in_history)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("identity", "this has changed: rate"),
        ("calls", "given other rollouts"),
        ("steps", "at other steps"),
        ("weights", "nats from"),
        ("scoring", "could not be taken"),
    ],
)
async def test_no_token_of_a_step_is_used_whose_guard_fails(start, caplog, change, cause):
    job = await start({"identity": {"rate": 1}})
    await job.train(0, 2)
    await job.restore(0, identity={"rate": 2 if change == "identity" else 1})
    (saved,) = await job.ask(0)
    early = job.gateway.begin(prompt=[2], seed=0) if change != "identity" else None
    job.server.refuses_scoring = change == "scoring"
    weights = 7 if change == "weights" else 1
    await job.serve(1 + (change == "steps"), [saved] * (change != "calls"), weights)
    lost = await (early or job.gateway.sample(prompt=[2], seed=0))
    assert reused([saved, lost]) == [8, 0] and weights_of(lost.logprobs) == [weights] * 8
    status = await job.gateway.status()
    assert cause in caplog.text and (status["catch_up_tokens_dropped"], status["catch_up_steps_left"]) == (
        8,
        0,
    )


@pytest.mark.slow
async def test_a_step_without_a_request_is_judged_by_the_next_fingerprint(start, caplog):
    job = await start()
    first = await job.train(0, 3)
    await job.restore(0)
    await job.serve(1, await job.ask(0), weights=7)
    await job.serve(2, first[1:2], weights=8)
    assert reused(await job.ask(1)) == [0] and "a later step's fingerprint differs" in caplog.text


@pytest.mark.slow
async def test_the_step_that_kills_the_job_three_times_is_generated_anew(start, caplog):
    job = await start()
    lives = []
    for _ in range(4):
        lives.append(reused(await job.train(0, 1) + await job.ask(1)))
        await job.restore(0)
    assert lives == [[0, 0], [8, 8], [8, 8], [8, 0]] and "3 times in a row" in caplog.text


@pytest.mark.parametrize(("max_staleness", "tokens"), [(0, 0), (1, 8)])
@pytest.mark.slow
async def test_batches_may_shift_by_the_staleness(start, max_staleness, tokens):
    job = await start()
    await job.serve(1, (await job.ask(0, batch=2))[:1])
    await job.ask(1)
    await job.restore(0, max_staleness=max_staleness)
    await job.serve(1, (await job.ask(0, batch=2))[1:])
    assert reused(await job.ask(1)) == [tokens]


async def span_two_steps(job):
    """Two calls have 3 tokens of step 0, and more of step 1. The first ends, and the second is cut at 6."""
    job.server.hold_at(len(PROMPT) + 3)
    short, _ = job.gateway.begin(limit=5, seed=1), job.gateway.begin(seed=2)
    await job.gateway.until_generated(6)
    await job.serve(1)
    job.server.hold_at(len(PROMPT) + 6)
    await job.gateway.until_generated(11)
    return await short


async def test_a_request_waits_for_the_step_of_its_tokens(start):
    job = await start()
    await span_two_steps(job)
    await job.restore(0)
    job.server.hold_at(None)
    early = [job.gateway.begin(limit=5, seed=1), job.gateway.begin(seed=2, stream=True)]
    await eventually(lambda: len(job.gateway.service._server._replica._running) == 2)
    assert not await job.gateway.count("tokens", "reused")
    version = (await job.serve(1))["version"]
    short, long = await asyncio.gather(*early)
    assert reused([short, long]) == [5, 6] and weights_of(long.logprobs) == [0] * 3 + [1] * 5
    assert versions_of(long)[1:] == [(version, 8)] and long.note["age"] == 1


async def test_after_the_bound_finished_and_open_calls_are_cut_alike(start, caplog):
    job = await start(catch_up_wait=0.02)
    await job.serve(2, [await span_two_steps(job)])
    await job.restore(0)
    job.server.hold_at(None)
    short, long = await asyncio.gather(job.gateway.sample(limit=5, seed=1), job.gateway.sample(seed=2))
    assert reused([short, long]) == [3, 3] and long.ids == drawn(2, 8)
    await job.serve(1)
    await job.serve(2, [short])
    await job.ask(2)
    assert "step 2 and all later ones" in caplog.text and "given other rollouts" in caplog.text


@pytest.mark.slow
async def test_a_restore_ends_a_waiting_request_and_keeps_its_call(start):
    job = await start()
    await job.train(0, 2)
    await job.restore(0)
    early = job.gateway.begin(prompt=[2], seed=0)
    await eventually(lambda: job.gateway.count("calls", "replay"))
    await job.restore(0)
    with pytest.raises(RefusedError, match="409"):
        await early
    assert reused(await job.train(0, 2)) == [8, 8]


@pytest.mark.slow
async def test_a_client_that_tires_of_waiting_gets_the_same_call_when_it_asks_again(start):
    job = await start()
    await job.train(0, 2)
    await job.restore(0)
    early = job.gateway.begin(prompt=[2])
    await eventually(lambda: job.gateway.count("calls", "replay"))
    early.cancel()
    await eventually(lambda: not job.gateway.service._server._replica._running)
    await job.train(0, 1)
    await job.gateway.tell("saved", step=1, trained=[])
    assert reused([await job.gateway.sample(prompt=[2])]) == [8]


async def test_answers_return_in_the_order_in_which_they_first_ended(start, monkeypatch):
    job = await start()
    for prompt in (5, 3, 9, 4, 2, 1):
        await job.gateway.sample(prompt=[prompt])
    await job.serve(1)
    await job.restore(0)
    order = []

    async def ask(prompt):
        assert reused([await job.gateway.sample(prompt=[prompt])]) == [8]
        order.append(prompt)

    monkeypatch.setattr(config, "REPLY_ORDER_WAIT", 600)
    waiting = asyncio.create_task(ask(3))
    await eventually(lambda: job.gateway.service.control.calls.order._waiting)
    await asyncio.gather(ask(5), waiting)
    rest = asyncio.gather(ask(1), ask(2), ask(4))
    await eventually(lambda: len(job.gateway.service.control.calls.order._waiting) == 3)
    await ask(9)
    await rest
    assert order == [5, 3, 9, 4, 2, 1]


@pytest.mark.slow
async def test_an_answer_that_nobody_asks_for_is_passed_over(start, monkeypatch):
    monkeypatch.setattr(config, "REPLY_ORDER_WAIT", 0.05)
    job = await start()
    await job.gateway.sample(prompt=[9])
    await job.train(0, 1)
    await job.restore(0)
    began = asyncio.get_running_loop().time()
    assert reused(await job.ask(0)) == [8] and asyncio.get_running_loop().time() - began >= 0.05


@pytest.mark.parametrize("when", ["before the push", "after the push", "two steps late"])
@pytest.mark.slow
async def test_a_save_may_be_reported_at_any_time(start, when):
    job = await start()
    await job.train(0, 1)
    trained = await job.ask(1)

    async def save(now):
        if now == when:
            await job.gateway.tell("saved", step=2, trained=ids_of(trained) * (now == "before the push"))

    await save("before the push")
    await job.serve(2, trained)
    await save("after the push")
    await job.train(2, 4)
    await save("two steps late")
    await job.restore(2)
    await job.gateway.tell("serving", step=2, trained=[])
    assert reused(await job.train(2, 4)) == [8, 8] and reused(await job.ask(0) + await job.ask(1)) == [0, 0]


@pytest.mark.parametrize("is_pushed", [False, True])
@pytest.mark.slow
async def test_a_save_in_mid_catch_up_keeps_the_later_steps(start, is_pushed):
    job = await start()
    await job.train(0, 3)
    await job.restore(0)
    trained = await job.ask(0)
    if is_pushed:
        await job.serve(1, trained)
    await job.gateway.tell("saved", step=1, trained=ids_of(trained))
    await job.kill_everything()
    await job.restore(1)
    assert reused(await job.train(1, 3)) == [8, 8] and not await job.left()


@pytest.mark.parametrize(
    ("catch_up", "listed", "tokens"), [(False, 0, [0, 0, 0]), (True, 0, [8, 8, 8]), (True, 1, [8, 0, 0])]
)
@pytest.mark.slow
async def test_an_older_checkpoint_is_a_rollback_unless_the_trainer_catches_up(
    start, catch_up, listed, tokens
):
    """A call that `saved` lists is gone, and so are all that began after it."""
    job = await start()
    first = await job.train(0, 2)
    await job.gateway.tell("saved", step=2, trained=ids_of(first[1:]) * listed)
    await job.ask(2)
    await job.restore(0, catch_up=catch_up)
    assert reused(await job.train(0, 3)) == tokens


@pytest.mark.parametrize(("saves_first", "tokens"), [(False, [8, 8, 8]), (True, [8, 8, 0])])
@pytest.mark.slow
async def test_an_adapter_whose_last_save_is_lost_catches_up_from_the_one_before(start, saves_first, tokens):
    job = await start()
    reporter = Reporter(job.gateway.root)
    await asyncio.to_thread(reporter.restored, 0, None, catch_up=True)
    for step in (1, 2, 3):
        reporter.used(ids_of(await job.ask(step - 1)))
        if step == 3 and saves_first:
            await asyncio.to_thread(reporter.saved, step, None)
        await job.gateway.update(step)
        await asyncio.to_thread(reporter.serving, step)
    if not saves_first:
        await asyncio.to_thread(reporter.saved, 3, None)
    await job.kill_everything()
    await job.restore(0, catch_up=True)
    assert reused(await job.train(0, 3)) == tokens


@pytest.mark.slow
async def test_a_reported_call_goes_at_the_second_save(start):
    job = await start()
    released = []
    for step in (1, 2):
        await job.train(step - 1, step)
        released.append((await job.gateway.tell("saved", step=step, trained=[]))["released"])
    assert released == [0, 1]


@pytest.mark.slow
async def test_steps_beyond_the_cap_are_not_kept(start, caplog):
    job = await start(catch_up_steps=1, keep_versions=1)
    await job.train(0, 4)
    await job.gateway.service.control._expire()
    assert await job.gateway.count("calls_dropped", "versions") == 1 and "save more often" in caplog.text
    await job.restore(0)
    assert reused(await job.train(0, 4)) == [8, 8, 0, 0]


@pytest.mark.slow
async def test_without_reports_only_the_saved_weights_calls_come_back(start, caplog):
    job = await start()
    for _ in range(2):
        samples = await job.ask(0)
        await job.gateway.update(1)
        samples += await job.ask(1)
        await job.restore(0)
    assert reused(samples) == [8, 0] and "POST each step to /rl-checkpoint/serving" in caplog.text


@pytest.mark.slow
async def test_each_step_gets_its_own_call_of_one_prompt_and_seed(start):
    job = await start()
    for _ in range(2):
        await job.restore(0)
        samples = []
        for step in (1, 2):
            samples += await job.ask(0)
            await job.serve(step, samples[-1:])
    assert reused(samples) == [8, 8] and [weights_of(sample.logprobs)[0] for sample in samples] == [0, 1]


@pytest.mark.slow
async def test_a_report_counts_an_update_that_left_no_sign(start):
    job = await start()
    for _ in range(2):
        await job.restore(0)
        (first,) = await job.ask(0)
        job.server.weights = 1
        await job.gateway.tell("serving", step=1, trained=ids_of([first]))
        (second,) = await job.ask(1)
        assert versions_of(first) < versions_of(second)
    assert reused([first, second]) == [8, 8]
    with pytest.raises(RefusedError, match=r"409.*restored"):
        await job.gateway.tell("serving", step=0, trained=[])


@pytest.mark.slow
async def test_a_call_goes_on_under_the_adapter_of_its_step(start):
    job = await start()
    gateway = job.gateway

    async def load(number, weights):
        await gateway.post("/v1/load_lora_adapter", {"lora_name": f"a-v{number}", "weights": weights})

    await load(1, 10)
    await gateway.tell("restored", step=0, adapter_suffix=r"-v\d+")
    await load(2, 11)
    await gateway.tell("serving", step=1, trained=[])
    job.server.hold_at(len(PROMPT) + 3)
    gateway.begin(model="a-v2")
    await gateway.until_generated(3)
    await load(3, 10)
    await gateway.tell("restored", step=0)
    job.server.hold_at(None)
    early = gateway.begin(model="a-v3")
    await eventually(lambda: gateway.count("calls", "replay"))
    await load(4, 11)
    await gateway.tell("serving", step=1, trained=[])
    sample = await early
    assert reused([sample]) == [3] and weights_of(sample.logprobs) == [11] * 8


@pytest.mark.slow
async def test_a_job_that_starts_from_other_weights_gets_no_token_of_the_first(start, caplog):
    job = await start()
    await job.train(0, 1)
    await job.kill_everything()
    await job.gateway.update(7)
    assert (await job.gateway.tell("restored", step=0))["calls"] == 1
    (sample,) = await job.ask(0)
    assert weights_of(sample.logprobs) == [7] * 8 and "other weights than those of the stored" in caplog.text


@pytest.mark.parametrize("restart_at", [0, 1])
@pytest.mark.slow
async def test_a_restart_of_the_gateway_alone_costs_a_later_catch_up_nothing(start, world, restart_at):
    job = await start()
    await job.train(0, restart_at)
    job.gateway = await world.after_a_kill(job.gateway)
    await job.train(restart_at, 3)
    await job.restore(0)
    assert reused(await job.train(0, 3)) == [8, 8, 8]


@pytest.mark.slow
async def test_a_report_counts_an_update_without_a_sign_after_a_restart_of_the_gateway(start, world):
    job = await start()
    job.gateway = await world.after_a_kill(job.gateway)
    (first,) = await job.ask(0)
    job.server.weights = 1
    await job.gateway.tell("serving", step=1, trained=ids_of([first]))
    (second,) = await job.ask(1)
    assert weights_of(second.logprobs) == [1] * 8 and versions_of(first) < versions_of(second)


@pytest.mark.slow
async def test_later_requests_do_not_wait_again_for_a_step_that_is_overdue(start):
    job = await start(catch_up_wait=0.02)
    await job.train(0, 2, batch=2)
    await job.restore(0)
    first = await job.gateway.sample(prompt=[2], seed=0)
    replica = job.gateway.service._server._replica
    replica._settings = replace(replica._settings, catch_up_wait=600)
    second = await asyncio.wait_for(job.gateway.sample(prompt=[2], seed=1), STUCK_TIMEOUT)
    assert reused([first, second]) == [0, 0] and await job.gateway.count("calls", "replay") == 2


async def test_a_wait_that_has_run_out_does_not_cut_the_next_steps_calls(start):
    job = await start(catch_up_wait=0.02)
    await job.train(0, 3)
    await job.restore(0)
    assert reused([await job.gateway.sample(prompt=[3], seed=0)]) == [0]
    replica = job.gateway.service._server._replica
    replica._settings = replace(replica._settings, catch_up_wait=600)
    assert reused(await job.train(0, 2)) == [8, 8]


async def test_the_waits_for_many_answers_that_nobody_asks_for_do_not_add_up(monkeypatch):
    monkeypatch.setattr(config, "REPLY_ORDER_WAIT", 0.05)
    calls, order, returned = list(range(1, 4_001)), ReplyOrder(), []
    order.begin()

    async def ask(place):
        await order.turn(place)
        returned.append(place)

    await asyncio.wait_for(asyncio.gather(*map(ask, calls[::-2])), STUCK_TIMEOUT)
    assert returned == calls[1::2]


@pytest.mark.slow
async def test_a_trainer_that_aborts_its_surplus_catches_up_and_lists_that_in_its_save(start):
    job = await start()
    for life in (1, 2):
        await job.restore(0)
        trained, aborted = [], []
        for step in (0, 1):
            job.server.hold_at(1 + 2 * life)
            generated = await job.gateway.count("tokens", "generated")
            surplus = job.gateway.begin(prompt=[step + 50])
            await job.gateway.until_generated(generated + 2)
            trained.append(await job.gateway.sample(prompt=[step + 1], limit=2))
            job.server.abort_all()
            aborted.append(await surplus)
            await job.serve(step + 1, trained[-1:])
    assert reused(trained + aborted) == [2] * 4 and {sample.reason for sample in aborted} == {"abort"}
    await job.gateway.tell("saved", step=2, trained=ids_of(aborted))
    assert (await job.restore(2)).answer["calls"] == 0
