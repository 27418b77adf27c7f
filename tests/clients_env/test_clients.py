"""Public clients with their default settings, on real vLLM with the V2 runner. The tests kill servers."""

import json
import shutil
import time
from contextlib import ExitStack
from pathlib import Path

import pytest
import real_engines
import reciter
import reciting_vllm
from real_engines import Servers, count, free_port, status
from waiting import until

HARNESS = [Path(__file__).parents[2] / ".venv-clients/bin/python", Path(__file__).with_name("harnesses.py")]
ON_CHAT = ["agents_on_chat", "inspect", "langchain"]
NAMES = [*ON_CHAT, "agents_on_responses", "anthropic"]
NO_TRACING = {"OPENAI_AGENTS_DISABLE_TRACING": "1"}
ANSWER = "It is cold in Oslo, and it will stay so all week long."


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    model = reciter.make_model(tmp_path_factory.mktemp("reciter"))
    with Servers(lambda: reciting_vllm.serve(model, reciting_vllm.REASONING, runner=2)) as servers:
        servers.start({}, {})
        yield servers


def let_past(place, *folders):
    for folder in folders:
        (folder / f"past {place}").touch()


def running(name, folder, root):
    """The harness alone, with its clients pointed at `root`."""
    variables = {"OPENAI_BASE_URL": f"{root}/v1", "ANTHROPIC_BASE_URL": root} | NO_TRACING
    variables |= dict.fromkeys(("OPENAI_API_KEY", "ANTHROPIC_API_KEY"), "unused")
    let_past("start", folder)
    run = "import os, sys; os.execv(sys.argv[1], sys.argv[1:])"
    return real_engines.python("-c", run, *HARNESS, name, folder, **variables)


def result_of(process, folder):
    assert process.wait() == 0
    return json.loads((folder / "result").read_text())


class Runs(ExitStack):
    """Every harness, each under `serve -- COMMAND` with a store of its own."""

    def __init__(self, folder, upstreams, new_store=None):
        super().__init__()
        self.folders = {name: folder / name for name in NAMES}
        self.roots, self.processes = {}, {}
        for name, own in self.folders.items():
            for file in [*own.glob("* start"), *own.glob("at tool")]:
                file.unlink()
            if new_store:
                shutil.copytree(new_store, own / "store")
            # Chats take turns among idle upstreams, and whole calls go to the first. So all last turns meet.
            order = upstreams[::-1] if name in ON_CHAT else upstreams
            self.roots[name] = f"http://127.0.0.1:{(port := free_port())}"
            flags = [f"--store={own}/store", f"--port={port}", *(f"--upstream={root}" for root in order)]
            command = [
                "-m",
                "rl_checkpoint.cli",
                "serve",
                *flags,
                "--require-recorded",
                "--",
                *HARNESS,
                name,
                own,
            ]
            self.processes[name] = self.enter_context(real_engines.python(*command, **NO_TRACING))

    def _wait(self, condition):
        while not condition():
            assert {name for name, process in self.processes.items() if process.poll() is not None} == set()
            time.sleep(0.1)

    def _until_at(self, place, names=NAMES):
        self._wait(lambda: all((self.folders[name] / f"at {place}").exists() for name in names))

    def _generated(self, name):
        return count(self.roots[name], "tokens", "generated")

    def start(self):
        """The emulated server stands still for seconds in a prefill, so LangChain's stream meets no other."""
        self._until_at("start")
        let_past("start", self.folders["langchain"])
        self._until_at("tool", ["langchain"])
        let_past("start", *self.folders.values())

    def get_into_the_last_turn(self):
        """Returns the tokens of each one's first turn, once all are in the middle of the second."""
        self.start()
        self._until_at("tool")
        first = {name: self._generated(name) for name in NAMES}
        others = [name for name in NAMES if name != "langchain"]
        let_past("tool", *(self.folders[name] for name in others))
        self._wait(lambda: len(self.busy()) == len(others))
        self._wait(lambda: all(self._generated(name) > first[name] + 3 for name in others if name in ON_CHAT))
        let_past("tool", self.folders["langchain"])
        self._wait(lambda: self._generated("langchain") > first["langchain"] + 25)
        return first

    def busy(self):
        loads = [status(root)["upstreams"] for root in self.roots.values()]
        return [upstream["url"] for load in loads for upstream in load if upstream["requests"]]

    def results(self):
        return {name: result_of(self.processes[name], own) for name, own in self.folders.items()}


@pytest.fixture(scope="module")
def direct(servers, tmp_path_factory):
    folders = {name: tmp_path_factory.mktemp(name) for name in NAMES}
    let_past("tool", *folders.values())
    got = {}
    for names in (["langchain"], [name for name in NAMES if name != "langchain"]):
        with ExitStack() as stack:
            # A server takes seconds over its first grammar, so each gets one here.
            roots = {name: servers.roots[name == "agents_on_chat"] for name in names}
            processes = {
                name: stack.enter_context(running(name, folders[name], roots[name])) for name in names
            }
            got |= {name: result_of(process, folders[name])["got"] for name, process in processes.items()}
    assert all(results[0] == ANSWER and "Oslo" in str(results[1]) for results in got.values()), got
    return got


@pytest.fixture(scope="module")
def new_store(servers, tmp_path_factory):
    """It has no calls, but the probe of the fingerprint, which this runner is slow to write on a CPU."""
    store = tmp_path_factory.mktemp("new") / "store"
    serve = [
        "-m",
        "rl_checkpoint.cli",
        "serve",
        f"--store={store}",
        "--port=0",
        f"--upstream={servers.roots[0]}",
    ]
    with real_engines.python(*serve, "--", "true") as process:
        assert process.wait() == 0
    return store


def test_the_openai_clients_own_retry_goes_on_with_its_call_across_a_kill_of_the_gateway(
    servers, new_store, tmp_path
):
    store, port = shutil.copytree(new_store, tmp_path / "store"), free_port()
    with ExitStack() as stack:
        with real_engines.gateway(store, servers.roots, port=port) as root:
            process = stack.enter_context(running("openai", tmp_path, root))
            until(lambda: count(root, "tokens", "generated") > 20, lambda: time.sleep(0.05))
        with real_engines.gateway(store, servers.roots, port=port):
            text, reused = result_of(process, tmp_path)["got"]
            assert count(root, "calls", "retry") == 1
    assert text == ANSWER and reused > 15


def test_each_gets_what_it_gets_directly_though_its_server_is_killed_in_mid_answer(
    servers, direct, new_store, tmp_path
):
    with Runs(tmp_path, servers.roots, new_store) as runs:
        runs.get_into_the_last_turn()
        assert runs.busy() == [servers.roots[0]] * len(NAMES)
        servers.kill(servers.roots[0])
        results = runs.results()
    assert {name: result["got"] for name, result in results.items()} == direct
    for name, result in results.items():
        assert result["counts"]["requests"] == {"continued" if name in ON_CHAT else "whole": 2}
        assert result["counts"].get("continuations", {}) == ({"": 1} if name in ON_CHAT else {})


def test_after_a_kill_of_everything_each_gets_back_its_turns(servers, direct, new_store, tmp_path):
    with Runs(tmp_path, servers.roots, new_store) as runs:
        first_turns = runs.get_into_the_last_turn()
        assert len(runs.busy()) == len(NAMES)
    servers.kill(*servers.roots)
    (root,) = servers.start({})
    grammar = {"prompt": [1], "max_tokens": 1, "structured_outputs": {"regex": "a"}}
    real_engines.post(f"{root}/v1/completions", grammar)
    with Runs(tmp_path, [root]) as runs:
        runs.start()
        results = runs.results()
    assert {name: result["got"] for name, result in results.items()} == direct
    for name, result in results.items():
        assert result["counts"]["calls"] == {"replay": 2}
        of_the_cut_turn = result["counts"]["tokens"]["reused"] - first_turns[name]
        assert of_the_cut_turn > 5 if name in ON_CHAT else of_the_cut_turn == 0
