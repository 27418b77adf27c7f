"""`rl-checkpoint serve` as a process: its flags, its signals, and its replicas on Ray."""

import asyncio
import os
import signal
import socket
import sys
from contextlib import asynccontextmanager, suppress

import aiohttp
import psutil
import pytest
from gateways import PROMPT, Client, RefusedError, drawn, eventually
from test_catching_up import Job

from rl_checkpoint.cli.main import main

pytestmark = pytest.mark.anyio


def serve_command(store, server, *flags):
    flags = f"--store={store}", f"--upstream={server.root}", "--port=0", *flags
    return sys.executable, "-m", "rl_checkpoint.cli", "serve", *flags


@asynccontextmanager
async def serving(store, server, *flags):
    """Yields the process and a client that opens a connection for each request, so it meets every replica."""
    process = await asyncio.create_subprocess_exec(
        *serve_command(store, server, *flags), stdout=asyncio.subprocess.PIPE
    )
    try:
        while not (line := (await process.stdout.readline()).decode()).startswith("serving on "):
            assert line
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(force_close=True)) as session:
            yield process, Client(session, line.split()[-1])
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        await process.wait()


async def cut_calls(client, server, seeds):
    """Begins a call for each seed, and holds them at three tokens."""
    before = await client.count("tokens", "generated")
    server.hold_at(len(PROMPT) + 3)
    running = [client.begin(seed=seed) for seed in seeds]
    await client.until_generated(before + 3 * len(seeds))
    return running


async def assert_they_go_on(client, server, seeds):
    server.hold_at(None)
    samples = await asyncio.gather(*(client.sample(seed=seed) for seed in seeds))
    assert [(sample.ids, sample.note["reused_tokens"]) for sample in samples] == [
        (drawn(seed, 8), 3) for seed in seeds
    ]


async def until_it_stops(client):
    async def is_stopping():
        return "is stopping" in (await client.ask("GET", "/health"))[1]

    await eventually(is_stopping)


async def test_open_requests_get_a_moment_to_end_after_sigterm(world, tmp_path):
    server = await world.server()
    async with serving(tmp_path / "store", server) as (process, client):
        (running,) = await cut_calls(client, server, [1])
        process.terminate()
        await until_it_stops(client)
        with pytest.raises(RefusedError, match=r"503.*is stopping"):
            await client.sample()
        server.hold_at(None)
        assert (await running).ids == drawn(1, 8) and await process.wait() == 0


@pytest.mark.parametrize(("number", "every"), [(signal.SIGTERM, 600), (signal.SIGKILL, 0.01)])
async def test_a_retry_finds_its_tokens_after_a_signal(world, tmp_path, number, every):
    server = await world.server()
    async with serving(tmp_path / "store", server, f"--stream-every={every}") as (process, client):
        (running,) = await cut_calls(client, server, [1])
        if number == signal.SIGKILL:
            await client.until_restorable()
        process.send_signal(number)
        if number == signal.SIGTERM:
            await until_it_stops(client)
            process.send_signal(number)  # The second one ends the wait for open requests.
        assert await process.wait() == (0 if number == signal.SIGTERM else -number)
        with pytest.raises(aiohttp.ClientError):
            await running
    async with serving(tmp_path / "store", server) as (_, client):
        await assert_they_go_on(client, server, [1])


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--upstream=http://127.0.0.1:1/v1"], "leave /v1 off"),
        (["--upstream=127.0.0.1:1"], "http://"),
        (["--upstream=http://127.0.0.1:2/"], "named twice"),
        (["--host=0.0.0.0"], "needs a key"),
        (["--port=70000"], "--port"),
        (["--replicas=0"], "--replicas"),
        (["--stream-every=-1"], "every"),
        (["--stall-seconds=0"], "--stall-seconds"),
        (["--update-route=my_update"], "a route is a path"),
        (["--catch-up-wait=-1"], "--catch-up-wait"),
        (["--adapter-suffix=("], "regular expression"),
    ],
)
def test_a_bad_flag_is_named_before_the_store_is_touched(tmp_path, capsys, flags, words):
    assert main(["serve", f"--store={tmp_path / 'store'}", "--upstream=http://127.0.0.1:2", *flags]) == 1
    assert words in capsys.readouterr().err and not (tmp_path / "store").exists()


def test_a_port_in_use_is_named_before_the_store_is_touched(tmp_path, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        flags = [f"--store={tmp_path / 'store'}", f"--port={taken.getsockname()[1]}"]
        assert main(["serve", "--upstream=http://127.0.0.1:2", *flags]) == 1
    assert "cannot listen" in capsys.readouterr().err and not (tmp_path / "store").exists()


def replicas_of_this_test():
    children = psutil.Process().children(recursive=True)
    return [
        child for child in children if child.is_running() and "_ReplicaActor" in " ".join(_command(child))
    ]


def _command(process):
    with suppress(psutil.Error):
        return process.cmdline()
    return []


async def test_a_request_finds_its_call_whichever_replica_it_meets(cluster, world, tmp_path):
    server, store, flags = await world.server(), tmp_path / "store", ["--stream-every=0.01"]

    async def hang_up(running):
        for task in running:
            task.cancel()
        await eventually(lambda: not server.running)

    async with serving(store, server, *flags, "--replicas=3") as (process, client):
        await hang_up(await cut_calls(client, server, range(12)))
        await assert_they_go_on(client, server, range(12))
        assert [replica.nice() for replica in replicas_of_this_test()] == [psutil.Process().nice()] * 3

        running = await cut_calls(client, server, range(12, 36))
        await client.until_restorable()
        os.kill(replicas_of_this_test()[0].pid, signal.SIGKILL)
        broken, _ = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
        assert isinstance(broken.pop().exception(), aiohttp.ClientError)
        await hang_up(running)
        await assert_they_go_on(client, server, range(12, 36))

        async def is_whole():
            return (await client.status())["replicas"] == 3

        await eventually(is_whole)
        await cut_calls(client, server, range(36, 60))
        await client.until_restorable()
    await eventually(lambda: not replicas_of_this_test())
    async with serving(store, server, *flags, "--replicas=2") as (process, client):
        await assert_they_go_on(client, server, range(36, 48))
        process.terminate()
        assert await process.wait() == 0
    async with serving(store, server) as (_, client):
        await assert_they_go_on(client, server, range(48, 60))


async def test_replicas_catch_up_after_a_kill(cluster, world, tmp_path):
    server, flags = await world.server(), ["--stream-every=0.01", "--replicas=2"]
    async with serving(tmp_path / "store", server, *flags) as (_, client):
        job = await Job(world, server, client).restore(0)
        first = await job.train(0, 3, batch=4)
        await client.until_restorable()
    await eventually(lambda: not replicas_of_this_test())
    async with serving(tmp_path / "store", server, *flags) as (_, client):
        job = await Job(world, server, client).restore(0)
        early = [client.begin(prompt=[3], seed=seed) for seed in range(4)]
        again = await job.train(0, 2, batch=4)
        again += await asyncio.gather(*early)
    assert [sample.ids for sample in again] == [sample.ids for sample in first] and server.generated == 12 * 8


HARNESS = """
import json, os, signal, sys, urllib.request
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
assert "RAY_ADDRESS" not in os.environ
def ask():
    body = json.dumps({"prompt": [1, 2], "max_tokens": 8}).encode()
    with urllib.request.urlopen(os.environ["OPENAI_BASE_URL"] + "/completions", body) as response:
        print(json.load(response)["rl_checkpoint"][0]["reused_tokens"], flush=True)
ask()
if sys.argv[1:] == ["--wait"]:
    signal.sigwait([signal.SIGTERM])
    ask()
    sys.exit(7)
sys.exit(3)
"""


async def with_a_harness(store, server, *arguments, flags=()):
    return await asyncio.create_subprocess_exec(
        *serve_command(store, server, *flags),
        "--",
        sys.executable,
        "-c",
        HARNESS,
        *arguments,
        stdout=asyncio.subprocess.PIPE,
        start_new_session=True,
        env={name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"},
    )


async def test_a_command_runs_with_replay_open_and_gives_the_status(world, tmp_path):
    server = await world.server()
    for reused in (b"0\n", b"8\n"):
        process = await with_a_harness(tmp_path / "store", server)
        assert (await process.communicate())[0] == reused and process.returncode == 3


async def test_a_command_gets_the_signal_and_is_served_until_it_ends(world, tmp_path):
    process = await with_a_harness(tmp_path / "store", await world.server(), "--wait")
    await process.stdout.readline()
    process.terminate()
    assert (await process.communicate())[0] == b"0\n" and process.returncode == 7


async def test_a_command_gets_no_replay_from_a_store_that_has_seen_an_update(world, tmp_path):
    server = await world.server()
    gateway = await world.gateway(server, store=str(tmp_path / "store"))
    await gateway.update(1)
    await gateway.post("/v1/completions", {"prompt": [1, 2], "max_tokens": 8})
    await gateway.stop()
    process = await with_a_harness(tmp_path / "store", server)
    assert (await process.communicate())[0] == b"0\n" and process.returncode == 3


def test_a_command_that_does_not_exist_is_refused_before_the_store_is_opened(tmp_path, capsys):
    assert (
        main(["serve", f"--store={tmp_path}/s", "--upstream=http://127.0.0.1:1", "--", "no-such-harness"])
        == 1
    )
    assert "no-such-harness" in capsys.readouterr().err and not (tmp_path / "s").exists()


@pytest.mark.slow
async def test_a_command_is_served_by_replicas_after_a_signal_to_the_whole_group(
    world, tmp_path, monkeypatch
):
    process = await with_a_harness(tmp_path / "store", await world.server(), "--wait", flags=["--replicas=2"])
    await process.stdout.readline()
    os.killpg(process.pid, signal.SIGTERM)
    assert b"0\n" in (await process.communicate())[0] and process.returncode == 7
