"""SIGTERM ends `generate` whatever it is waiting for. Each hang outlasts the test's own time limit."""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path
from unittest.mock import AsyncMock

import pytest
from completions_server import END, Server

from rl_checkpoint import Checkpointer
from rl_checkpoint.cli.main import main
from rl_checkpoint.generate.models import ServedModel

COMMAND = ["generate", "p.jsonl", "--store=store", "--out=out.jsonl", "--model=m", "--json"]
HANG = """
import os, signal, sys, time
from rl_checkpoint import Checkpointer
from rl_checkpoint.cli import main, terminal
from rl_checkpoint.generate import run

def hang(*_, **__):
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(3600)

def at_three_tokens(action, tell=terminal.EventPrinter.__call__):
    def told(self, event, **fields):
        tell(self, event, **fields)
        if fields.get("generated") == 3:
            action()
    terminal.EventPrinter.__call__ = told

def jam_the_store():
    Checkpointer.save = hang
    os.kill(os.getpid(), signal.SIGTERM)

{fault}
sys.exit(main.main())
"""


@pytest.fixture(autouse=True)
def prompts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("p.jsonl").write_text(json.dumps({"prompt_ids": [END - 6]}))


def saved_tokens():
    if not Path("store").exists():
        return None
    with Checkpointer("store", read_only=True) as run:
        return sum(len(prefix.token_ids) for prefix in run.restore().prefixes.values())


@pytest.mark.parametrize(
    ("fault", "grace", "tokens"),
    [
        ("run.ServedModel = hang", 3600, None),
        ("at_three_tokens(hang)", 8, 3),
        ("at_three_tokens(jam_the_store)", 2, 0),
    ],
    ids=["loading", "a step", "the store"],
)
def test_a_hang_in_the_process(fault, grace, tokens):
    Path("site.toml").write_text(f"grace_seconds = {grace}")
    with Server() as server:
        server.faults = [server.stall(4)]
        command = [sys.executable, "-c", HANG.format(fault=fault), *COMMAND, "--profile=site.toml"]
        command += ["--server", server.url, "--save-every=1000"]
        result = subprocess.run(command, stdout=subprocess.PIPE, timeout=120)
    assert json.loads(result.stdout.splitlines()[-1]) == {
        "event": "stopped",
        "reason": "SIGTERM",
        "status": 75,
    }
    assert (result.returncode, saved_tokens()) == (75, tokens)


def test_a_reader_that_closes_the_pipe_ends_the_run_and_costs_no_token():
    with Server() as server:
        server.faults = [server.stall(4)]
        command = [sys.executable, "-m", "rl_checkpoint.cli", *COMMAND, "--server", server.url, "--seed=1"]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            try:
                next(event for event in map(json.loads, process.stdout) if event.get("generated") == 3)
                process.stdout.close()
                assert process.wait(60) == 141
            finally:
                process.kill()
    assert saved_tokens() == 4


def test_a_server_that_never_answers_leaves_no_store():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        command = [sys.executable, "-m", "rl_checkpoint.cli", *COMMAND, "--server", url]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process, listener.accept()[0]:
            process.terminate()
            assert json.loads(process.stdout.read())["event"] == "stopped"
    assert (process.returncode, saved_tokens()) == (75, None)


def test_a_server_that_stops_answering_after_the_checks(capsys, caplog, monkeypatch):
    monkeypatch.setattr(ServedModel, "fingerprint", AsyncMock(return_value=None))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        connections = []

        def accept_and_signal():
            connections.append(listener.accept()[0])
            os.kill(os.getpid(), signal.SIGTERM)

        threading.Thread(target=accept_and_signal, daemon=True).start()
        assert main([*COMMAND, "--server", f"http://127.0.0.1:{listener.getsockname()[1]}/v1"]) == 75
        connections[0].close()
    assert [json.loads(line)["event"] for line in capsys.readouterr().out.splitlines()[-2:]] == [
        "saved",
        "stopped",
    ]
    assert not caplog.records
