import json
import subprocess
import sys
from pathlib import Path

import pytest
from completions_server import END, Server, after, chunk

from rl_checkpoint import config
from rl_checkpoint.cli.main import main

FILES = ["generate", "p.jsonl", "--store", "store", "--out", "out.jsonl"]


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(config, "ENGINE_BACKOFF", config.ENGINE_BACKOFF._replace(first=0.001))
    monkeypatch.setenv("OPENAI_API_KEY", "sk-secret")
    Path("p.jsonl").write_text(json.dumps({"prompt_ids": [END - 6]}))
    with Server() as server:
        server.command = [*FILES, "--server", server.url, "--model", "m"]
        yield server


def rows():
    return [json.loads(line) for line in Path("out.jsonl").read_text().splitlines()]


def test_a_kill_between_the_end_token_and_the_finish_is_continued_without_a_tokenizer(server):
    server.faults = [server.stall(6)]
    without = (
        "import sys; sys.modules.update(transformers=None, torch=None); import rl_checkpoint.cli.__main__"
    )
    command = [sys.executable, "-c", without, *server.command, "--json", "--save-every", "0.02"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            next(e for e in map(json.loads, process.stdout) if e["event"] == "saved" and e["tokens"] >= 5)
        finally:
            process.kill()
    assert main(server.command) == 0
    assert server.prompts == [[END - 6], [*range(END - 6, END)]]
    (row,) = rows()
    assert (row["token_ids"], row["text"], row["finish_reason"]) == ([*range(END - 5, END + 1)], None, "stop")
    assert not any(b"sk-secret" in path.read_bytes() for path in Path().rglob("*") if path.is_file())


def test_aborts_and_outages_are_ridden_out(server):
    server.faults = [after(2, chunk([], "abort"), chunk([], "abort")), (503, ""), after(2)]
    assert main([*server.command, "--samples", "3", "--batch-size", "2"]) == 0 and not server.faults
    assert [row["token_ids"] for row in rows()] == [[*range(END - 5, END + 1)]] * 3


def test_a_server_that_stays_down_costs_no_token(server, capsys):
    server.faults = [after(4), (503, "down"), after(0, chunk([], "abort")), (503, "down")]
    assert main([*server.command, "--retries", "2"]) == 1 and not Path("out.jsonl").exists()
    assert "503: down (tried 3 times)" in capsys.readouterr().err.splitlines()[-1]
    assert main([*server.command, "--model", "other"]) == 1
    assert "--model was m and is now other" in capsys.readouterr().err
    assert main(server.command) == 0 and len(server.prompts[-1]) == 4


def test_text_goes_through_the_tokenizer(server, tiny_model):
    Path("p.jsonl").write_text(json.dumps({"prompt": "Once"}))
    assert main([*server.command, "--tokenizer", str(tiny_model), "--max-new-tokens", "3"]) == 0
    assert rows()[0]["text"] and len(rows()[0]["token_ids"]) == 3


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--dtype", "float16"], "cannot go with --server"),
        (["--server", "127.0.0.1/v1"], "URL must be like"),
        (["--stop", "x", "--tokenizer", "./absent"], "need a tokenizer"),
    ],
)
def test_bad_flags_are_refused_before_any_request(server, capsys, flags, cause):
    assert main([*server.command, *flags]) == 1
    assert cause in capsys.readouterr().err and not server.requests and not Path("store").exists()


def test_log_probs_of_another_stage_are_refused_and_the_mode_cannot_change(server, capsys):
    assert main([*server.command, "--temperature", "0.7", "--logprobs-mode", "tempered"]) == 1
    assert "gives raw log-probs" in capsys.readouterr().err and not server.requests
    assert main(server.command) == 0
    assert main([*server.command, "--logprobs-mode", "tempered"]) == 1
    assert "--logprobs-mode was None and is now 'tempered'" in capsys.readouterr().err
