"""`generate --server` never joins samples of two checkpoints that were served under one name."""

import asyncio
import json
import threading
from pathlib import Path

import pytest
from scripted_server import ScriptedServer, weights_of

from rl_checkpoint import Checkpointer, config
from rl_checkpoint.cli.main import main
from rl_checkpoint.generate.identity import STATE_KEY
from rl_checkpoint.generate.job import GenerateJob


@pytest.fixture(params=["vllm", "sglang"])
def server(request, tmp_path, monkeypatch):
    """It runs in a thread. `restart(weights)` starts it on other weights, and `restart(None)` stops it."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(config, "ENGINE_BACKOFF", config.ENGINE_BACKOFF._replace(first=0.001))
    Path("p.jsonl").write_text(json.dumps({"prompt_ids": [1, 2]}))
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    server = ScriptedServer(request.param)

    async def restart(weights):
        await server.kill()
        if weights is not None:
            server.first_weights = weights
            await server.start()

    server.restart = lambda weights: asyncio.run_coroutine_threadsafe(restart(weights), loop).result()
    server.restart(0)
    yield server
    server.restart(None)
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()


def generate(server, samples):
    line = f"generate p.jsonl --store store --out out.jsonl --model m --server {server.root}/v1 --seed 1"
    return main([*line.split(), "--max-new-tokens=2", f"--samples={samples}"])


def weights_in_output():
    return [weights_of(json.loads(line)["logprobs"]) for line in Path("out.jsonl").read_text().splitlines()]


def stored_files():
    return {path: path.read_bytes() for path in Path("store").rglob("*") if path.is_file()}


@pytest.mark.parametrize("samples", [1, 2])
def test_another_checkpoint_is_refused_and_the_store_is_untouched(server, capsys, samples):
    assert generate(server, 1) == 0
    before = stored_files()
    server.restart(5)
    assert generate(server, samples) == 1
    assert "other weights under the name m" in capsys.readouterr().err and stored_files() == before
    server.restart(0)
    assert generate(server, 2) == 0 and weights_in_output() == [[0, 0]] * 2


def test_every_save_holds_the_fingerprint(server, monkeypatch):
    save = Checkpointer.save
    states = []

    def noted(*arguments, **options):
        saved = save(*arguments, **options)
        states.append(Checkpointer("store", read_only=True).restore().state[STATE_KEY])
        return saved

    monkeypatch.setattr(Checkpointer, "save", noted)
    assert generate(server, 1) == 0
    assert len(states) >= 2 and all(state["server weights"]["probe"] for state in states)


def test_a_server_that_is_replaced_after_the_check_gives_no_token(server, monkeypatch):
    assert generate(server, 1) == 0
    restore = GenerateJob.restore
    monkeypatch.setattr(GenerateJob, "restore", lambda job: (server.restart(5), restore(job)))
    server.requests.clear()
    assert generate(server, 2) == 1 and not server.requests


def test_a_server_that_cannot_score_is_named_and_the_fingerprint_stays(server, capsys):
    assert generate(server, 1) == 0
    server.refuses_scoring = True
    assert generate(server, 2) == 0 and "its weights are not compared" in capsys.readouterr().err
    server.refuses_scoring = False
    server.restart(5)
    assert generate(server, 3) == 1


def test_only_a_complete_run_needs_no_server(server):
    assert generate(server, 1) == 0
    Path("out.jsonl").unlink()
    server.restart(None)
    assert generate(server, 1) == 0 and weights_in_output() == [[0, 0]]
    before = stored_files()
    assert generate(server, 2) == 1 and stored_files() == before
