"""The manual's shell examples run as they are typed, page by page, and so does its trainer over HTTP.

Only addresses change: each inference server becomes a scripted one on loopback, the gateway takes a free
port, and the model becomes a tiny one.
"""

import asyncio
import json
import os
import re
import sys
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from typing import NamedTuple

import pytest
from fleet_server import FleetServer
from gateways import PROMPT, Client, drawn
from manual import PAGES, ROOT, blocks_in, file_name, function_in_the_manual, run_example
from scripted_server import weights_of
from tiny_llama import make_model

pytestmark = pytest.mark.anyio


class Excuse(NamedTuple):
    reason: str
    covered_by: str


RUN = ("rl-checkpoint ", "curl ", "echo ", "eval ", "export ", "OPENAI_BASE_URL=")
"""How the commands begin that this file runs, unless `NOT_RUN` has them."""
NOT_RUN = {
    "pip install ": Excuse("It needs a package index.", "tests/install_env/test_install.py"),
    "make demo": Excuse("It builds an environment from a package index.", "tests/cli/test_demo_command.py"),
    "make test": Excuse("It would run this test again.", ".ci/run"),
    "make bench": Excuse("It takes hours, so only its arguments are checked.", "tests/test_docs.py"),
    "vllm serve ": Excuse("It needs vLLM's own environment.", "tests/clients_env/test_clients.py"),
    "python -m verl.": Excuse("It needs a GPU cluster.", "tests/verl_env/test_verl_trainer.py"),
    "python train.py ": Excuse("slime needs a GPU cluster.", "tests/slime_env/test_slime_on_sglang.py"),
    "python -m skyrl.": Excuse("It needs a GPU cluster.", "tests/skyrl_env/test_skyrl_trainers.py"),
    "python docs/examples/grpo.py ": Excuse("It trains for minutes.", "tests/cluster/test_grpo_example.py"),
    "torchrun ": Excuse("It trains a hundred steps on two ranks.", "tests/site/test_torchrun.py"),
    "rl-checkpoint tune ": Excuse(
        "It fails if the machine is too busy to measure.", "tests/cli/test_tune_command.py"
    ),
    "sbatch ": Excuse("It needs a scheduler.", "tests/site/test_torchrun.py"),
}

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ADDRESS = re.compile(r"(\d+\.\d+\.\d+\.\d+|GATEWAY|localhost)([:-])(\d+)")
"""A host and a port, as in a URL or in a server's id."""
GATEWAYS = {("127.0.0.1", "8100"), ("127.0.0.1", "8200"), ("GATEWAY", "8200")}


def commands_in(block):
    lines = block.replace("\\\n", " ").splitlines()
    return [line for line in lines if line and not line.startswith("#")]


def is_run(command):
    return command.startswith(RUN) and not command.startswith(tuple(NOT_RUN))


def blocks_to_run(page):
    """For each shell block of the page that has any, its commands that can run here."""
    blocks = [[line for line in commands_in(block) if is_run(line)] for block in blocks_in("sh", page)]
    return [block for block in blocks if block]


class Reader:
    """Types the shell blocks of one page in order, in an empty folder."""

    def __init__(self, page, world, folder, stack):
        self.page = page
        self.folder = folder
        self.blocks = blocks_to_run(page)
        self.servers = {}
        """The scripted server for each address on the page, such as "10.0.0.1:8000"."""
        self.gateway = None
        """A client of the gateway that was last started in the background."""
        self.replacements = {"0.0.0.0": "127.0.0.1", "MODEL": "m"}
        self._world = world
        self._stack = stack

    async def start_servers(self):
        for host, _, port in ADDRESS.findall(PAGES[self.page]):
            if (host, port) not in GATEWAYS and f"{host}:{port}" not in self.servers:
                self.servers[f"{host}:{port}"] = await self._world.server(kind=FleetServer)

    def on_loopback(self, text):
        def replace(found):
            host, separator, port = found.groups()
            root = self.gateway.root if (host, port) in GATEWAYS else self.servers[f"{host}:{port}"].root
            return f"127.0.0.1{separator}{root.rpartition(':')[2]}"

        for old, new in self.replacements.items():
            text = text.replace(old, new)
        assert all(ADDRESS.match(rest) for rest in text.split("://")[1:]), "an address has no stand-in"
        return ADDRESS.sub(replace, text)

    async def type_next(self):
        """Returns what the block has printed."""
        return await self.type(self.blocks.pop(0))

    async def type(self, block):
        return "".join([await self._run(line) for line in block])

    async def _run(self, line):
        line = re.sub(r" --port \d+", "", self.on_loopback(line))
        line = line.replace("rl-checkpoint serve ", "rl-checkpoint serve --port 0 ")
        is_in_background = line.endswith("&")
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        process = await asyncio.create_subprocess_exec(
            "bash",
            "-c",
            f"exec {line.removesuffix('&')}" if is_in_background else line,
            cwd=self.folder,
            env=os.environ | {"PATH": path, "no_proxy": "*", "HF_HUB_OFFLINE": "1"},
            stdout=asyncio.subprocess.PIPE,
        )
        self._stack.push_async_callback(kill, process)
        if is_in_background:
            printed = (await process.stdout.readline()).decode()
            assert printed.startswith("serving on "), line
            self.gateway = Client(self._world.session, printed.split()[-1])
            return ""
        printed = (await process.communicate())[0].decode()
        assert process.returncode == 0, (line, printed)
        return printed

    async def assert_own_addresses_answer(self, section):
        """Asks the gateway at each server's own address that this text gives to a trainer."""
        paths = set(re.findall(r"/workers/[\d.]+-\d+", section))
        assert len(paths) == 2
        for path in paths:
            assert (await self.gateway.ask("GET", f"{self.on_loopback(path)}/v1/models"))[0] == 200

    def write_the_harness(self):
        (code,) = filter(file_name, blocks_in("python", "docs/guides/agent-harness.md"))
        (self.folder / file_name(code)).write_text(code)

    def use_a_tiny_model(self):
        self.replacements[MODEL] = str(make_model(self.folder / "model", layers=1, context=128))

    def rows_of(self, name):
        return [json.loads(line) for line in (self.folder / name).read_text().splitlines()]


async def kill(process):
    with suppress(ProcessLookupError):
        process.kill()
    await process.wait()


async def type_every_block(reader):
    while reader.blocks:
        await reader.type_next()


async def run_a_harness_and_replay_it(reader):
    """Every way to run the harness that the page shows gives the first run's answers from the store."""
    reader.write_the_harness()
    (server,) = reader.servers.values()
    first_block = reader.blocks[0]
    answers = await reader.type_next()
    assert len(answers.split()) == 2 and server.generated == 2 * 64
    if reader.blocks:
        await reader.type_next()
        assert (await reader.type_next()).endswith(answers)
    else:
        assert await reader.type(first_block) == answers
    assert server.generated == 2 * 64


async def sample_prompts(reader):
    reader.use_a_tiny_model()
    await type_every_block(reader)
    assert [(row["id"], row["sample"]) for row in reader.rows_of("samples.jsonl")] == [
        ("q1", sample) for sample in range(4)
    ]
    assert [len(row["token_ids"]) for row in reader.rows_of("served.jsonl")] == [256]


async def sample_a_parquet_file(reader):
    import pyarrow.parquet

    reader.use_a_tiny_model()
    table = pyarrow.table({"question": ["2+2?"], "answer": ["4"]})
    pyarrow.parquet.write_table(table, reader.folder / "gsm8k.parquet")
    await type_every_block(reader)
    assert [row["answer"] for row in reader.rows_of("gsm8k.jsonl")] == ["4"]


async def wire_in_skyrl(reader):
    await reader.type_next()
    await reader.assert_own_addresses_answer(PAGES[reader.page])


async def wire_in_other_trainers(reader):
    await reader.type_next()
    await reader.type_next()
    status = await reader.gateway.status()
    assert (status["step"], status["saved_step"]) == (1, 1)
    for section in PAGES[reader.page].split("\n## ")[1:]:
        await reader.type_next()
        await reader.assert_own_addresses_answer(section)


async def inspect_a_store(reader):
    (code,) = blocks_in("python", reader.page)
    run_example(code, reader.folder)
    assert "p7/0" in await reader.type_next()
    assert (reader.folder / "calls.parquet").exists()


async def replace_a_hung_server_and_drain_another(reader):
    hung, healthy, new = (reader.servers[f"10.0.0.{number}:8000"] for number in (1, 2, 3))
    # By default, finding the hang would take a minute.
    reader.replacements["rl-checkpoint serve "] = "rl-checkpoint serve --stall-seconds 2 "
    await reader.type_next()
    gateway = reader.gateway

    await gateway.until_states("serving", "serving")
    await gateway.update(1)
    stored = await gateway.sample(seed=1)
    await gateway.until_restorable()
    assert stored.note["call_id"] in await reader.type_next()
    assert [row["token_ids"] for row in reader.rows_of("calls.jsonl")] == [stored.ids]

    await gateway.tell("drain", upstream=healthy.root)
    hung.hold_at(len(PROMPT) + 3)
    moved = gateway.begin(seed=2)
    await gateway.until_generated(8 + 3)
    hung.hang()
    await gateway.add(healthy)
    assert (await moved).ids == drawn(2, 8, weights=1)
    await gateway.until_states("stalled", "serving")
    listed = json.loads(await reader.type_next())["workers"]
    assert [worker["url"] for worker in listed if worker["state"] == "stalled"] == [hung.root]

    await reader.type_next()
    await hung.kill()
    await reader.type_next()
    await gateway.until_states("serving", "unconfirmed")
    new.weights = 1
    await reader.type_next()
    await gateway.until_states("serving", "serving")

    assert '"draining"' in await reader.type_next()
    assert weights_of((await gateway.sample(seed=3)).logprobs) == [1] * 8 and new.generated == 8


SCENARIOS = {
    "README.md": run_a_harness_and_replay_it,
    "docs/guides/agent-harness.md": run_a_harness_and_replay_it,
    "docs/guides/sample-prompts.md": sample_prompts,
    "docs/guides/skyrl.md": wire_in_skyrl,
    "docs/guides/http-trainers.md": wire_in_other_trainers,
    "docs/guides/operate.md": replace_a_hung_server_and_drain_another,
    "docs/reference/inspecting.md": inspect_a_store,
    "docs/reference/prompt-files.md": sample_a_parquet_file,
}
"""What happens between a page's blocks, and what they must bring about. Other pages are only typed."""


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if blocks_to_run(page)])
async def test_a_pages_commands_do_what_it_says(world, tmp_path, page):
    async with AsyncExitStack() as stack:
        reader = Reader(page, world, tmp_path, stack)
        await reader.start_servers()
        await SCENARIOS.get(page, type_every_block)(reader)
        assert not reader.blocks, "the page's scenario does not type these"


def test_each_shell_command_is_run_or_has_a_reason_and_a_test_that_covers_it():
    commands = [line for page in PAGES for block in blocks_in("sh", page) for line in commands_in(block)]
    assert [line for line in commands if not line.startswith((*RUN, *NOT_RUN))] == []
    for start, excuse in NOT_RUN.items():
        assert any(line.startswith(start) for line in commands), f"the manual no longer has {start!r}"
        assert (ROOT / excuse.covered_by).exists()
    assert all(map(blocks_to_run, SCENARIOS))


def test_the_harness_is_the_only_example_that_a_shell_command_has_to_run():
    names = [file_name(code) for page in PAGES for code in blocks_in("python", page)]
    assert list(filter(None, names)) == ["my_agent.py"]


class KilledError(Exception):
    pass


class Trainer:
    """What the guide leaves to its reader. The weights are the number of steps that were trained."""

    run_name = "run-7"
    model_name = "m"

    def __init__(self, gateway, saved_step=0, dies_after=None):
        self.settings = {"lr": 1e-6}
        self.saved_step = saved_step
        self.batches = []
        self._gateway = gateway
        self._dies_after = dies_after
        self._loop = asyncio.get_running_loop()

    def load_checkpoint(self):
        self._weights = self.saved_step
        return self.saved_step

    def save_checkpoint(self, step):
        self.saved_step = step

    def send_weights(self, url):
        asyncio.run_coroutine_threadsafe(self._gateway.update(self._weights), self._loop).result()

    def learn(self, choices):
        self.batches.append([choice["token_ids"] for choice in choices])
        if self._weights == self._dies_after:
            raise KilledError
        self._weights += 1


@pytest.mark.slow
async def test_the_trainer_over_http_catches_up_and_generates_no_token_twice(world):
    train = function_in_the_manual("train_over_http")
    prompts = [f"Question {number}" for number in range(15)]
    server = await world.server()
    gateway = await world.gateway(server)
    killed = Trainer(gateway, dies_after=13)
    with pytest.raises(KilledError):
        await asyncio.to_thread(train, killed, prompts, gateway.root)
    assert killed.saved_step == 10

    gateway = await world.after_a_kill(gateway)
    await server.kill()
    await server.start()
    restarted = Trainer(gateway, killed.saved_step)
    await asyncio.to_thread(train, restarted, prompts, gateway.root)
    assert len(restarted.batches) == 5 and restarted.batches[:4] == killed.batches[10:]
    assert server.generated == len(prompts) * 4 * 64
