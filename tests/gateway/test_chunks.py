"""A client that waits for the whole reply has its tokens fetched in chunks, and can tell that by nothing."""

import asyncio

import pytest
from fleet_server import DEADLY, FleetServer
from gateways import CHAT, COMPLETIONS, GENERATE, PROMPT, TOKENS, RefusedError, drawn, eventually
from lengths import LIMIT, assert_mean_is_unbiased
from scripted_server import ScriptedServer, weights_of

from rl_checkpoint import config
from rl_checkpoint.gateway import chunks, sample
from rl_checkpoint.gateway.chunks import ChunkPacer
from rl_checkpoint.wire.probes import Chunking
from rl_checkpoint.wire.vllm import ABORT_PATHS

VLLM_ROUTES = [COMPLETIONS, CHAT, TOKENS]
SIZE = 8
ANSWERS = 600


@pytest.fixture
def fixed_size(monkeypatch):
    """Every chunk has `SIZE` tokens and none is late, however fast this machine is."""
    monkeypatch.setattr(chunks, "MAX_CHUNK_TOKENS", SIZE)
    monkeypatch.setattr(sample, "ChunkPacer", lambda *arguments: ChunkPacer(*arguments[:-1], 1e9))


@pytest.fixture
def start(world, fixed_size):
    async def start(count=1, kind=ScriptedServer, *, updates=True, **traits):
        """A gateway and its servers. They label their weights, so they send chunks after the first update."""
        servers = [await world.server(kind=kind) for _ in range(count)]
        for server in servers:
            vars(server).update({"sends_chunks": True, "abort_path": ABORT_PATHS[0]} | traits)
        gateway = await world.gateway(*servers)
        if updates:
            await gateway.update(0)
        return gateway, *servers

    return start


def sizes(server):
    return [body.get("sampling_params", body).get("stream_interval") for body in server.requests]


async def held(gateway, server, route=COMPLETIONS, **options):
    """A call of 30 tokens. The gateway has its first 9, and 4 more wait on the server."""
    before = await gateway.count("tokens", "generated")
    server.hold_at(len(PROMPT) + 13)
    running = gateway.begin(route, seed=1, limit=30, **options)
    await gateway.until_generated(before + 9)
    await eventually(lambda: server.tokens_waiting == 4)
    return running


@pytest.mark.parametrize("route", VLLM_ROUTES)
@pytest.mark.parametrize("abort_path", ABORT_PATHS)
async def test_a_whole_reply_comes_in_chunks_and_a_stream_does_not(start, route, abort_path):
    gateway, server = await start(abort_path=abort_path)
    whole = await gateway.sample(route, seed=1, limit=30)
    streamed = await gateway.sample(route, seed=1, limit=30, stream=True)
    assert sizes(server) == [SIZE, None]
    assert whole[:4] == streamed[:4] and whole.ids == drawn(1, 30)


async def test_a_clients_own_size_holds_only_for_its_stream(start):
    gateway, server = await start()
    for given, stream in [(3, True), (100, False), (0, False)]:
        await gateway.sample(stream_interval=given, stream=stream)
    assert sizes(server) == [3, SIZE, 0]


@pytest.mark.parametrize("route", [COMPLETIONS, GENERATE])
async def test_a_clients_own_size_makes_no_chunks_that_could_not_be_flushed(world, route):
    gateway = await world.gateway(server := await world.server(route))
    for given in ({}, {"stream_interval": 100}):
        await gateway.sample(route, **given)
    assert sizes(server) == [None, 1]


class StrictServer(ScriptedServer):
    async def _generate(self, request, body):
        if "stream_interval" in body:
            raise ValueError("stream_interval is unknown")
        return await super()._generate(request, body)


@pytest.mark.parametrize(
    "traits",
    [
        {"sends_chunks": False},
        {"kind": StrictServer},
        {"abort_path": None},
        {"keys_noise": False},
        {"hides_start_time": True},
        {"updates": False},
    ],
    ids=lambda traits: next(iter(traits)),
)
async def test_a_server_gets_no_size_unless_it_takes_one_and_no_chunk_could_be_drawn_anew(start, traits):
    gateway, server = await start(**traits)
    assert len((await gateway.sample(limit=30)).ids) == 30
    probes = server.probes
    await gateway.sample()
    assert sizes(server) == [None, None] and server.probes == probes


async def test_a_server_that_cannot_be_updated_sends_chunks_from_the_start(start):
    gateway, server = await start(updates=False, label=None)
    await gateway.sample()
    assert sizes(server) == [SIZE]


async def test_one_update_around_the_gateway_ends_the_chunks_for_good(world, start):
    gateway, server = await start()
    await gateway.sample()
    version, server.label = (await gateway.status())["version"], "around"

    async def is_counted():
        return (await gateway.status())["version"] > version

    await eventually(is_counted)
    await gateway.update(1)
    await (await world.after_a_kill(gateway)).sample()
    assert sizes(server) == [SIZE, None]


async def test_a_restarted_gateway_knows_that_the_updates_pass_through_it(world, start):
    gateway, server = await start()
    await (await world.after_a_kill(gateway)).sample()
    assert sizes(server) == [SIZE]


async def test_a_request_with_an_id_of_its_clients_is_never_flushed_since_others_may_share_that(start):
    gateway, server = await start()
    await gateway.sample(request_id="mine")
    await gateway.sample(headers={"X-Request-Id": "mine"})
    assert sizes(server) == [None, None]


@pytest.mark.parametrize("route", VLLM_ROUTES)
@pytest.mark.parametrize("pauses", [False, True])
async def test_an_update_keeps_the_tokens_that_wait_under_their_version(start, route, pauses):
    gateway, server = await start()
    running = await held(gateway, server, route)
    if pauses:
        await gateway.post("/pause?mode=keep", {})
    await gateway.update(1)
    await gateway.post("/resume", {})
    server.hold_at(None)
    got = await running
    assert server.aborts == [1] and sizes(server) == [SIZE, SIZE] and server.generated == 30
    assert got.ids == drawn(1, 13) + drawn(1, 17, len(PROMPT) + 13, weights=1) and got.reason == "length"
    assert [(span["end"], span["version"]) for span in got.note["versions"]] == [(13, 1), (30, 2)]
    assert route == CHAT or weights_of(got.logprobs) == [0] * 13 + [1] * 17


async def test_an_update_flushes_all_requests_of_a_server_with_one_abort(start):
    gateway, server = await start()
    running = await held(gateway, server)
    others = asyncio.create_task(gateway.samples(seed=2, limit=30, n=5))
    await gateway.until_generated(6 * 9)
    await gateway.update(1)
    server.hold_at(None)
    await asyncio.gather(running, others)
    assert server.aborts[0] == 6


async def test_a_stop_string_that_begins_in_a_flushed_chunk_is_found(start):
    gateway, server = await start(script=list(b"Hi" + b"a" * 11 + b"END" + b"b" * 30))
    running = await held(gateway, server, stop=["END"])
    await gateway.update(1)
    server.hold_at(None)
    got = await running
    assert server.aborts == [1] and (got.text, len(got.ids), got.reason) == ("a" * 11, 14, "stop")


async def test_an_abort_of_the_trainers_reaches_its_client_with_all_tokens(start):
    gateway, server = await start()
    running = await held(gateway, server)
    await gateway.post("/pause?mode=abort", {})
    got = await running
    assert (got.ids, got.text, got.reason) == (drawn(1, 13), bytes(drawn(1, 13)).decode(), "abort")


@pytest.mark.parametrize("event", ["hang_up", "stop"])
async def test_a_retry_finds_the_tokens_that_waited_when_its_request_was_ended(world, start, event):
    gateway, server = await start()
    running = await held(gateway, server)
    if event == "stop":
        await gateway.stop()
        gateway = await world.gateway(**vars(gateway.settings))
    running.cancel()
    await eventually(lambda: server.aborts and not server.running)
    server.hold_at(None)
    got = await gateway.sample(seed=1, limit=30)
    assert (got.ids, got.note["reused_tokens"], server.generated) == (drawn(1, 30), 13, 30)


async def test_a_server_that_is_removed_hands_over_the_tokens_that_wait(start):
    gateway, first, second = await start(2)
    running = await held(gateway, first)
    await gateway.remove(first)
    assert (await running).ids == drawn(1, 30)
    assert (first.aborts, first.generated, second.generated) == ([1], 13, 17)


async def test_a_chunk_that_dies_with_its_server_is_drawn_again_and_a_suspect_shows_each_token(start):
    gateway, first, second = await start(2)
    running = await held(gateway, first)
    await first.kill()
    assert (await running).ids == drawn(1, 30)
    assert second.generated == 21 and sizes(second) == [None]


async def test_an_update_goes_on_without_a_chunk_that_the_server_will_not_flush(start, monkeypatch):
    gateway, server = await start()
    running = await held(gateway, server)
    server.abort_path = None
    with monkeypatch.context() as patch:
        patch.setattr(config, "SERVER_CONNECT_TIMEOUT", 0.5)
        await gateway.update(1)
    server.hold_at(None)
    assert (await running).ids == drawn(1, 9) + drawn(1, 21, len(PROMPT) + 9, weights=1)
    assert await gateway.count("faults", "lost_chunk") == 1


@pytest.mark.parametrize(("tokens", "deaths"), [(0, 2), (7, 3)])
async def test_a_deadly_request_kills_one_more_server_if_its_tokens_died_with_the_first(
    start, tokens, deaths
):
    gateway, *servers = await start(4, FleetServer, pace=0.001)
    with pytest.raises(RefusedError) as refused:
        await gateway.sample(prompt=[DEADLY, 2 + tokens], limit=30)
    assert refused.value.status == 422 and sum(server.deaths for server in servers) == deaths
    assert sum(sizes(server).count(SIZE) for server in servers) == 1


async def test_a_request_whose_chunks_are_late_is_flushed_and_sent_again(start, monkeypatch):
    gateway, server = await start()
    running = await held(gateway, server)
    with monkeypatch.context() as patch:
        patch.setattr(ChunkPacer, "is_too_slow", True)
        server.hold_at(len(PROMPT) + 19)
        await eventually(lambda: len(server.requests) > 1)
    server.hold_at(None)
    got = await running
    assert (got.ids, got.reason, server.generated) == (drawn(1, 30), "length", 30) and server.aborts


def pacer_after(paces, pace, count):
    """A request that has had that many chunks, each of which should take a second."""
    pacer = ChunkPacer(paces, Chunking("", 1 / 50), "server", 1.0)
    for number in range(1 + count):
        pacer.observe(pacer.chunk_tokens, number * pacer.chunk_tokens * pace)
    return pacer


def test_the_size_follows_the_pace_of_a_server_under_load():
    paces = {}
    assert pacer_after(paces, 1 / 50, 0).chunk_tokens == 50
    assert not pacer_after(paces, 1 / 30, 200).is_too_slow
    assert 28 <= pacer_after(paces, 1 / 150, 50).chunk_tokens <= 30
    assert pacer_after(paces, 1 / 150, 1_000).chunk_tokens < 40
    assert 140 <= pacer_after(paces, 1 / 150, 0).chunk_tokens <= 150


def test_one_late_chunk_may_be_a_pause_and_two_set_the_size_at_once():
    paces = {}
    assert not pacer_after(paces, 1 / 10, 1).is_too_slow
    assert pacer_after(paces, 1 / 10, 2).is_too_slow
    assert 9 <= pacer_after(paces, 1 / 10, 0).chunk_tokens <= 10


@pytest.mark.slow
@pytest.mark.parametrize("event", ["update", "update in a pause", "server dies", "kill", "unflushed update"])
async def test_a_cut_while_chunks_wait_leaves_the_mean_length_alone(world, start, monkeypatch, event):
    """Each unfinished answer has 7 tokens waiting. If those were drawn anew, the mean would be 7, and not 10.

    New weights draw all anew here. The last event is the control: it shows that this test sees such a bias.
    """
    gateway, server = await start(updates=False, end_chance=0.1, label=None)
    await gateway.tell("restored", step=0)
    await gateway.sample(prompt=[2], limit=1)

    def ask(first_seed):
        return [gateway.begin(prompt=[1, n], limit=LIMIT, seed=first_seed + n) for n in range(ANSWERS)]

    server.hold_at(2 + SIZE)
    running = ask(0)
    await eventually(lambda: server.running == sum(not task.done() for task in running))
    await eventually(lambda: server.tokens_waiting == 7 * server.running)
    await gateway.until_generated(server.generated - server.tokens_waiting)
    assert server.running > ANSWERS / 3
    if event == "kill":
        gateway = await world.after_a_kill(gateway)
        await gateway.tell("restored", step=0)
        running = ask(10**5)
    elif event == "server dies":
        await server.kill()
        await server.start()
    else:
        if event == "unflushed update":
            monkeypatch.setattr(config, "SERVER_CONNECT_TIMEOUT", 0)
        await gateway.post("/pause?mode=keep" if "pause" in event else "/resume", {})
        await gateway.update(1)
        await gateway.post("/resume", {})
    server.hold_at(None)
    samples = await asyncio.gather(*running)
    lengths = [len(answer.ids) for answer in samples]
    if event == "kill":
        assert {answer.note["reused_tokens"] for answer in samples if len(answer.ids) > SIZE} == {1}
    if event == "unflushed update":
        with pytest.raises(AssertionError, match="the mean is"):
            assert_mean_is_unbiased(lengths, 0.1)
    else:
        assert_mean_is_unbiased(lengths, 0.1)
