import json
import subprocess
import sys
from pathlib import Path

import pytest
from completions_server import END, Server, after, chunk

from rl_checkpoint import config
from rl_checkpoint.cli.main import main
from rl_checkpoint.generate import run
from rl_checkpoint.generate.identity import STATE_KEY, RunIdentity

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


def run_as_an_earlier_release(command, monkeypatch):
    to_state = RunIdentity.to_state

    def as_released(identity):
        state = to_state(identity)
        del state[STATE_KEY]["newer reading rules"]
        return state

    with monkeypatch.context() as earlier:
        earlier.setattr(run, "began_under_older_rules", lambda last: True)
        earlier.setattr(RunIdentity, "to_state", as_released)
        assert main(command) == 0


def test_a_store_of_an_earlier_release_may_name_the_mode_that_its_server_gives(server, monkeypatch, capsys):
    command = [*server.command, "--temperature=0.7"]
    run_as_an_earlier_release(command, monkeypatch)
    assert main([*command, "--samples=2", "--logprobs-mode=tempered"]) == 1
    assert "gives raw log-probs" in capsys.readouterr().err
    assert main([*command, "--samples=2", "--logprobs-mode=raw"]) == 0
    assert len(rows()) == 2


@pytest.mark.parametrize(
    ("row", "flags", "said"),
    [
        ({"prompt": [{"role": "user", "content": "<|im_start|>user\nHi"}]}, [], "goes on as it began"),
        (
            {"responses_create_params": {"input": [{"role": "user", "content": "Hi"}], "temperature": 0.5}},
            ["--prompt-key=responses_create_params.input"],
            "responses_create_params.temperature",
        ),
    ],
)
def test_a_store_of_an_earlier_release_keeps_the_meaning_of_its_rows(
    server, tiny_model, monkeypatch, capsys, row, flags, said
):
    Path("p.jsonl").write_text(json.dumps(row))
    command = [*server.command, *flags, f"--tokenizer={tiny_model}", "--max-new-tokens=3"]
    run_as_an_earlier_release(command, monkeypatch)
    for samples in (2, 3):  # The second of these reads a state that this release wrote.
        capsys.readouterr()
        assert main([*command, f"--samples={samples}"]) == 0
        assert said in capsys.readouterr().err
        assert len(rows()) == samples and server.prompts == [server.prompts[0]] * samples


def test_a_new_store_keeps_the_newer_rules(server, tiny_model, capsys):
    Path("p.jsonl").write_text(
        json.dumps({"responses_create_params": {"input": "Hi", "max_output_tokens": 2}})
    )
    for samples in (1, 2):
        assert main([*server.command, f"--tokenizer={tiny_model}", f"--samples={samples}"]) == 0
        assert [len(row["token_ids"]) for row in rows()] == [2] * samples
    with Path("p.jsonl").open("a") as file:
        print(
            "",
            json.dumps({"prompt": [{"role": "user", "content": "[INST] Hi [/INST]"}]}),
            sep="\n",
            file=file,
        )
    assert main([*server.command, f"--tokenizer={tiny_model}", "--samples=2"]) == 1
    assert "line 2: a user's message is already a templated prompt" in capsys.readouterr().err
