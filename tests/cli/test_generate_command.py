import asyncio
import json
import os
import random
import re
import secrets
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
from completions_server import Server, chunk
from tiny_llama import B, sentencepiece_tokenizer
from waiting import until

from rl_checkpoint import Checkpointer
from rl_checkpoint.cli.main import main
from rl_checkpoint.engines.transformers import TransformersEngine
from rl_checkpoint.errors import StorageError

PROMPTS = [
    {"id": "story", "prompt": "Once upon a time"},
    {"messages": [{"role": "user", "content": "Hi"}], "max_new_tokens": 3},
    {"id": 7, "prompt_ids": [20, 21]},
]


def write_prompts(records):
    Path("p.jsonl").write_text("".join(f"{json.dumps(record)}\n" for record in records))


def rows(name="out.jsonl"):
    return [json.loads(line) for line in Path(name).read_text().splitlines()]


def without_logprobs(name="out.jsonl"):
    return [{**row, "logprobs": len(row["logprobs"])} for row in rows(name)]


@pytest.fixture
def command(tmp_path, monkeypatch, tiny_model):
    monkeypatch.chdir(tmp_path)
    write_prompts(PROMPTS)
    files = ["p.jsonl", "--model", str(tiny_model), "--store", "store", "--out", "out.jsonl"]
    return ["generate", *files, "--samples", "2", "--max-new-tokens", "6", "--ignore-eos", "--device", "cpu"]


@pytest.fixture
def generate(command, capsys):
    """Runs the command in this process, and returns the last event of each kind."""

    def run(*flags):
        capsys.readouterr()
        assert main([*command, "--json", *flags]) == 0
        return {event["event"]: event for event in map(json.loads, capsys.readouterr().out.splitlines())}

    return run


def test_the_text_keeps_the_space_that_sentencepiece_drops_at_the_start(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    sentencepiece_tokenizer().save_pretrained("tokenizer")
    write_prompts([{"prompt": "a"}])
    with Server() as server:
        server.faults = [lambda body: [chunk([B, B], "length")]]
        served = ["--server", server.url, "--model", "m", "--tokenizer", "tokenizer", "--max-new-tokens", "2"]
        assert main(["generate", "p.jsonl", "--store", "store", "--out", "out.jsonl", *served]) == 0
    assert rows()[0]["text"] == " b b"
    capsys.readouterr()
    assert main(["show", "store", "--tokenizer", "tokenizer", "--json"]) == 0
    assert '" b b"' in capsys.readouterr().out


@pytest.fixture
def refusal(command, capsys):
    """Runs the command in this process, and returns its one line of error."""

    def run(*flags):
        capsys.readouterr()
        assert main([*command, "--json", *flags]) == 1
        (line,) = capsys.readouterr().err.splitlines()
        return line

    return run


def before_step(monkeypatch, number, action):
    """Calls `action` once, before the engine's step of that number."""
    step, steps = TransformersEngine.step, []

    def counted(engine):
        steps.append(engine.pending)
        if len(steps) == number:
            action()
        return step(engine)

    monkeypatch.setattr(TransformersEngine, "step", counted)
    return steps


def test_the_output_is_in_input_order_and_few_calls_decode_at_once(command, capsys, monkeypatch):
    steps = before_step(monkeypatch, 0, None)
    assert main([*command, "--batch-size", "3"]) == 0
    assert re.search(r"100%\|#+\| 00:00 left, 6/6 samples, 30 new tokens", capsys.readouterr().err)
    assert max(steps) == 3
    assert [(row["id"], row["sample"], len(row["token_ids"]), len(row["logprobs"])) for row in rows()] == [
        (name, sample, length, length) for name, length in [("story", 6), (1, 3), (7, 6)] for sample in (0, 1)
    ]
    assert list(rows()[0]) == ["id", "sample", "token_ids", "logprobs", "text", "finish_reason"]
    assert all(row["text"] and row["finish_reason"] == "length" for row in rows())
    assert sorted(os.listdir()) == ["out.jsonl", "p.jsonl", "store"]


def test_a_finished_run_writes_its_output_again_from_a_moved_model_and_a_resaved_file(generate, tiny_model):
    generate()
    shutil.copytree(tiny_model, "moved")
    Path("p.jsonl").write_text(json.dumps(PROMPTS, indent=2), encoding="utf-16")
    events = generate(
        "--encoding=utf-16", "--model", "moved", "--out", "new/again.jsonl", "--batch-size", "1"
    )
    assert (events["recovered"]["finished"], events["done"]["generated"]) == (6, 0)
    assert Path("new/again.jsonl").read_bytes() == Path("out.jsonl").read_bytes()


@pytest.mark.slow
def test_after_sigkill_every_sample_appears_once_and_no_saved_token_is_drawn_again(command, generate):
    flags = ["--seed=0", "--max-new-tokens", "150", "--batch-size", "2", "--save-every", "0.01"]
    total = generate(*flags, "--store", "whole", "--out", "whole.jsonl")["done"]["generated"]
    child = [sys.executable, "-m", "rl_checkpoint.cli", *command, *flags, "--json"]
    with subprocess.Popen(
        child, stdout=subprocess.PIPE, env={**os.environ, "OMP_NUM_THREADS": "1"}
    ) as process:
        saved = next(e for e in map(json.loads, process.stdout) if e["event"] == "saved" and e["tokens"])
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert not Path("out.jsonl").exists()

    events = generate(*flags, "--batch-size", "5")
    assert saved["tokens"] <= events["recovered"]["tokens"] < total
    assert events["recovered"]["partial"] > 0
    assert events["recovered"]["tokens"] + events["done"]["generated"] == total
    assert without_logprobs() == without_logprobs("whole.jsonl")


def test_a_kill_between_two_checkpoints_keeps_what_was_streamed(command, generate, monkeypatch):
    def streamed():
        last = Checkpointer("store", read_only=True).restore()
        return last.tokens_rolled_forward == 4 * 4 + 2 * 3

    def copy_the_store():  # It is then what a kill would leave.
        until(streamed)
        shutil.copytree("store", "killed")

    before_step(monkeypatch, 5, copy_the_store)
    generate("--save-every", "1000", "--stream-every", "0.01")
    events = generate("--store", "killed", "--out", "again.jsonl")
    assert [events["recovered"][key] for key in ("tokens", "finished", "partial")] == [22, 2, 4]
    assert events["done"]["generated"] == 8 and without_logprobs("again.jsonl") == without_logprobs()


def test_runs_without_a_seed_differ_and_the_reported_seed_repeats_one(generate, monkeypatch):
    monkeypatch.setattr(secrets, "randbits", random.Random(0).getrandbits)
    seed = generate()["started"]["seed"]
    assert generate("--store=other", "--out=other.jsonl")["started"]["seed"] != seed
    assert without_logprobs("other.jsonl") != without_logprobs()
    generate("--store=same", "--out=same.jsonl", f"--seed={seed}")
    assert rows("same.jsonl") == rows()


def test_ctrl_c_loses_no_token(command, generate, monkeypatch):
    awaited, tasks = TransformersEngine.generate, []

    def noted(engine, call_id):
        tasks.append(asyncio.current_task())
        return awaited(engine, call_id)

    def interrupt():  # The tiny model's step would otherwise end before the job looks for a signal.
        signal.raise_signal(signal.SIGINT)
        until(lambda: any(task.cancelling() for task in tasks))

    monkeypatch.setattr(TransformersEngine, "generate", noted)
    before_step(monkeypatch, 5, interrupt)
    assert main(command) == 130
    recovered = generate()["recovered"]
    assert (recovered["tokens"], recovered["finished"], recovered["partial"]) == (4 * 5 + 2 * 3, 2, 4)


# A fast machine would otherwise end the job before its first report of progress.
AT_A_LARGE_MODELS_PACE = """
import runpy, time
from rl_checkpoint.engines.transformers import TransformersEngine
step = TransformersEngine.step
TransformersEngine.step = lambda engine: time.sleep(0.1) or step(engine)
runpy.run_module("rl_checkpoint.cli", run_name="__main__")
"""


@pytest.mark.slow
def test_sigterm_loses_no_token_and_asks_for_a_requeue(command, generate):
    flags = ["--seed=0", "--max-new-tokens", "150", "--save-every", "1000"]
    total = generate(*flags, "--store", "whole", "--out", "whole.jsonl")["done"]["generated"]
    child = [sys.executable, "-c", AT_A_LARGE_MODELS_PACE, *command, *flags, "--json"]
    with subprocess.Popen(
        child, stdout=subprocess.PIPE, env={**os.environ, "OMP_NUM_THREADS": "1"}
    ) as process:
        stream = map(json.loads, process.stdout)
        first = next(event for event in stream if event["event"] == "progress" and event["generated"])
        process.terminate()
        last = {event["event"]: event for event in [first, *stream]}
    assert (process.returncode, last["stopped"]["reason"]) == (75, "SIGTERM")
    assert not Path("out.jsonl").exists()

    events = generate(*flags)
    assert 0 < last["progress"]["generated"] == events["recovered"]["tokens"] < total
    assert events["recovered"]["tokens"] + events["done"]["generated"] == total
    assert without_logprobs() == without_logprobs("whole.jsonl")


@pytest.mark.parametrize(
    ("own", "expected"), [({}, ["3", "3"]), ({"MKL": "5"}, ["3", "5"]), ({"OMP": "5"}, ["5", None])]
)
def test_the_profile_pins_threads_unless_the_user_has(refusal, monkeypatch, own, expected):
    monkeypatch.setattr(os, "environ", {f"{name}_NUM_THREADS": value for name, value in own.items()})
    Path("site.toml").write_text("threads = 3")
    assert "no such folder" in refusal("--profile", "site.toml", "--model", "./absent")
    assert [os.environ.get(f"{name}_NUM_THREADS") for name in ("OMP", "MKL")] == expected


def test_a_failed_checkpoint_warns_and_the_run_goes_on(generate, monkeypatch):
    failed = threading.Event()

    def full(*_, **__):
        failed.set()
        raise StorageError("quota exceeded")

    def fill_the_disk():
        monkeypatch.setattr(Checkpointer, "save", full)
        assert failed.wait(60)

    before_step(monkeypatch, 2, fill_the_disk)
    assert "quota exceeded" in generate("--save-every", "0.01")["warning"]["message"]
    assert len(rows()) == 6


def test_running_out_of_memory_names_the_flag_and_costs_no_token(generate, refusal, monkeypatch):
    def run_out():
        raise torch.OutOfMemoryError

    before_step(monkeypatch, 3, run_out)
    assert "a smaller --batch-size" in refusal()
    assert generate("--batch-size=1")["recovered"]["tokens"] == 6 * 2


def test_a_run_stops_when_another_takes_its_store(refusal, monkeypatch):
    before_step(monkeypatch, 2, lambda: Checkpointer("store").close())
    assert "store" in refusal()
    assert not Path("out.jsonl").exists()


def test_a_changed_run_is_refused_by_name_and_the_store_is_untouched(generate, refusal, tiny_model):
    generate("--seed=0")
    files = {path: path.read_bytes() for path in Path("store").rglob("*") if path.is_file()}
    assert "--seed was 0 and is now 1; --top-p was 1.0 and is now 0.5" in refusal("--seed=1", "--top-p=.5")
    assert "--samples was 2 and is now 1" in refusal("--samples", "1")
    assert "--stop was [] and is now ['x']" in refusal("--stop", "x")
    assert "--dtype was 'float32'" in refusal("--dtype", "bfloat16")

    weights = Path(shutil.copytree(tiny_model, "tuned")) / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + bytes(4))
    assert f"--model was {tiny_model} and is now tuned" in refusal("--model", "tuned")

    write_prompts([*PROMPTS[:2], {"id": 7, "prompt_ids": [20, 22]}])
    assert "the prompt at p.jsonl, line 3 differs" in refusal()
    write_prompts(PROMPTS[:2])
    assert "the prompt with id 7 has samples, and is now gone" in refusal()
    assert files == {path: path.read_bytes() for path in Path("store").rglob("*") if path.is_file()}


def test_a_trainers_store_is_refused(refusal):
    with Checkpointer("store") as run:
        run.save(1, [run.capture("worker")], state={"cursor": 3})
    assert "`generate` did not write" in refusal()


@pytest.mark.parametrize(
    ("record", "flags", "cause"),
    [
        ({"text": "a"}, ["--model", "./absent"], "p.jsonl, line 4: needs exactly one"),
        ({"prompt_ids": [5] * 1024}, [], "p.jsonl, line 4: 1,024 tokens leave no room"),
        ({"prompt_ids": [99_999]}, [], "p.jsonl, line 4: token id 99999 is outside"),
        ({"prompt": "a"}, ["--stop-token-ids", "99999"], "token id 99999 is outside"),
        ({"prompt": "a"}, ["--model", "./absent"], "no such folder"),
        ({"prompt": "a"}, ["--model", "."], "cannot load the model"),
        ({"prompt": "a"}, ["--device", "abacus"], "cannot use --device abacus"),
        ({"prompt": "a"}, ["--top-p", "2"], "top_p must be"),
        ({"prompt": "a"}, ["--out", "p.jsonl"], "would overwrite the prompts"),
        (
            {"custom_id": "c", "body": {"prompt": "a", "response_format": {"type": "json_object"}}},
            [],
            "line 4: a response_format",
        ),
        ({"prompt": "a"}, ["--out", "/dev/stdout"], "not a regular file"),
        ({"prompt": "a"}, ["--out", "."], "not a regular file"),
        ({"prompt": "a"}, ["--out", "p.jsonl/out"], "cannot write"),
        ({"prompt": "a"}, ["--store", "p.jsonl"], "p.jsonl"),
    ],
)
def test_bad_input_is_one_line_and_leaves_no_store(refusal, record, flags, cause):
    write_prompts([*PROMPTS, record])
    assert cause in refusal(*flags)
    assert os.listdir() == ["p.jsonl"]


@pytest.mark.parametrize("flag", ["--samples=0", "--save-every=nan", "--max-new-tokens=1.5", "--nonsense"])
def test_a_bad_flag_is_one_line(command, capsys, flag):
    capsys.readouterr()
    with pytest.raises(SystemExit, match="2"):
        main([*command, flag])
    (line,) = capsys.readouterr().err.splitlines()
    assert flag.split("=")[0] in line


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "rl_checkpoint.cli", "generate", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "--save-every" in result.stdout
    assert "argparse" in imported
    assert not imported & {"torch", "transformers", "ray"}
