"""Jobs that outgrow a checkpoint, meet refusals, and grow between runs."""

import json
import random
import secrets
import shutil
import sys
from pathlib import Path

import pytest
from completions_server import END, Server, after, events
from waiting import until

from rl_checkpoint import Checkpointer
from rl_checkpoint.checkpoint.checkpointer import wait_for_sweep
from rl_checkpoint.cli.main import main
from rl_checkpoint.errors import StorageError
from rl_checkpoint.generate import job, models, samples
from rl_checkpoint.sinks.directory import DirectoryFolder

STORED = Path(__file__).parents[1] / "format"


def write_prompts(lasts):
    rows = ({"prompt_ids": [last], "answer": f"a{at}"} for at, last in enumerate(lasts))
    Path("p.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))


def rows(name="out.jsonl"):
    return [json.loads(line) for line in Path(name).read_text().splitlines()]


def tokens():
    return [(row["id"], row["token_ids"]) for row in rows()]


def expected(lasts):
    return [(at, [last + 1, last + 2]) for at, last in enumerate(lasts)]


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(samples, "FILE_SAMPLES", 4)
    write_prompts(range(20))
    with Server() as server:
        yield server


@pytest.fixture
def generate(server, capsys):
    """Runs the command, and returns the last event of each kind, with its `error` if it has one."""

    def run(*flags, status=0):
        capsys.readouterr()
        server.requests.clear()
        line = "generate p.jsonl --store store --out out.jsonl --model m --json --max-new-tokens 2"
        assert (
            main([*line.split(), "--batch-size=1", "--carry=answer", "--server", server.url, *flags])
            == status
        )
        out, error = capsys.readouterr()
        return {event["event"]: event for event in map(json.loads, out.splitlines())} | {"error": error}

    return run


def when_asked(server, number, action):
    """Holds back the answer to the request of that number until `action` has run."""
    server.faults = [events] * number + [lambda body: (action(), events(body))[1]]


def listed(store="store"):
    return list(Checkpointer(store, read_only=True).restore().prefixes)


def test_finished_samples_can_be_read_meanwhile_and_leave_the_checkpoint(server, generate):
    seen = []

    def look():
        until(lambda: Path("out.jsonl.partial").read_text().count("\n") == 10)
        until(lambda: listed() == ["8/0", "9/0", "10/0"])
        seen.extend(rows("out.jsonl.partial"))

    when_asked(server, 10, look)
    saved = generate("--save-every=0.02")["saved"]
    assert seen == rows()[:10] and tokens() == expected(range(20)) and rows()[3]["answer"] == "a3"
    assert (saved["calls"], saved["tokens"]) == (20, 40) and not Path("out.jsonl.partial").exists()
    whole = Path("out.jsonl").read_bytes()
    assert generate()["recovered"]["tokens"] == 40 and not server.requests
    assert Path("out.jsonl").read_bytes() == whole


@pytest.mark.parametrize("moment", ["before the checkpoint", "before the release"])
def test_a_kill_around_a_file_of_samples_loses_and_doubles_none(server, generate, monkeypatch, moment):
    save = Checkpointer.save

    def copying_save(*arguments, **options):
        is_due = Path("store/samples").exists() and not Path("killed").exists()
        if is_due and moment == "before the checkpoint":
            until(lambda: len(Checkpointer("store", read_only=True).restore().later) == 20)
            until(lambda: Checkpointer("store", read_only=True).restore().tokens_rolled_forward == 40)
            shutil.copytree("store", "killed")
        saved = save(*arguments, **options)
        if is_due and moment == "before the release":
            wait_for_sweep(arguments[0])
            shutil.copytree("store", "killed")
        return saved

    monkeypatch.setattr(Checkpointer, "save", copying_save)
    generate("--save-every=1000", "--stream-every=0.01")
    assert generate("--store=killed")["recovered"]["tokens"] == 40
    assert tokens() == expected(range(20)) and not server.requests


@pytest.mark.parametrize(
    ("harm", "problem"),
    [(Path.unlink, "is missing"), (lambda path: path.write_bytes(path.read_bytes()[:-1]), "is damaged")],
)
def test_a_damaged_file_is_named_and_its_samples_are_generated_again(server, generate, capsys, harm, problem):
    when_asked(server, 19, lambda: until(lambda: "0/0" not in listed()))
    generate("--save-every=0.02")
    assert main(["verify", "store"]) == 0
    harm(file := min(Path("store/samples").iterdir()))
    assert main(["verify", "store"]) == 1
    verdict = capsys.readouterr().out
    assert f"{file}: the file of samples {problem}" in verdict and "without some finished samples" in verdict
    assert f"{file} {problem}" in generate()["warning"]["message"]
    assert server.prompts == [[0], [1], [2], [3]] and tokens() == expected(range(20))


def test_a_lost_folder_of_samples_is_named_once(server, generate, capsys):
    shutil.copytree(STORED / "samples1", "store")
    shutil.rmtree("store/samples")
    assert main(["verify", "store", "--json"]) == 1
    assert [file["problem"] for file in json.loads(capsys.readouterr().out)["files"]] == [
        "the folder of samples is missing"
    ]


@pytest.mark.parametrize("command", ["show store", "export store --out calls.jsonl"])
@pytest.mark.parametrize(("stored", "warns"), [("samples1", True), ("generate1", False)])
def test_show_and_export_say_when_they_leave_out_samples(server, capsys, monkeypatch, command, stored, warns):
    shutil.copytree(STORED / stored, "store")
    monkeypatch.setitem(sys.modules, "torch", None)
    assert main(command.split()) == 0
    assert ("leaves out the finished samples" in capsys.readouterr().err) == warns


def test_the_output_is_whole_though_no_file_of_samples_can_be_written(generate, monkeypatch):
    put = DirectoryFolder.put

    def full(folder, name, parts):
        if folder.location.endswith("samples"):
            raise StorageError("quota exceeded")
        put(folder, name, parts)

    monkeypatch.setattr(DirectoryFolder, "put", full)
    assert "quota exceeded" in generate()["warning"]["message"] and tokens() == expected(range(20))


def test_a_refused_row_is_named_and_once_mended_is_all_that_runs(server, generate):
    server.faults = [events] * 9 + [(400, '{"error": "bad token"}')]
    error = generate(status=1)["error"]
    assert "1 of 20 samples" in error and "p.jsonl, line 10: " in error and "400: bad token" in error
    assert tokens() == [one for one in expected(range(20)) if one[0] != 9]
    write_prompts(mended := [*range(9), 50, *range(10, 20)])
    generate()
    assert server.prompts == [[50]] and tokens() == expected(mended)


@pytest.mark.parametrize(("last", "asked"), [(0, [0, 1]), (50, [50])])
def test_a_row_that_is_refused_halfway_keeps_its_tokens_unless_it_is_changed(server, generate, last, asked):
    write_prompts([0])
    server.faults = [after(2), (400, "no")]
    generate("--max-new-tokens=3", status=1)
    write_prompts([last])
    generate("--max-new-tokens=3")
    assert server.prompts == [asked] and tokens() == [(0, [last + 1, last + 2, last + 3])]


def test_a_store_without_tokens_takes_a_corrected_command(server, generate):
    server.faults = [(404, "no such model")]
    assert "404" in generate("--model=typo", status=1)["error"]
    generate()
    assert tokens() == expected(range(20))


def test_another_chat_template_is_refused(generate, tiny_model):
    generate("--tokenizer", str(tiny_model))
    (Path(shutil.copytree(tiny_model, "other")) / "chat_template.jinja").write_text("{{ messages }}")
    assert "--tokenizer has changed" in generate("--tokenizer=./other", status=1)["error"]


def test_a_prompt_longer_than_the_servers_context_is_left_out(server, generate, monkeypatch):
    monkeypatch.setattr(job, "_MOST_REFUSALS", 1)
    server.context_length = 8
    Path("p.jsonl").write_text(f'{{"prompt_ids": {[1] * 8}}}\n{{"prompt_ids": [1], "answer": 1}}')
    assert "line 1: 8 tokens leave no room in the server's context of 8" in generate(status=1)["error"]
    assert tokens() == [(1, [2, 3])]


def test_a_refusal_that_is_not_about_a_row_ends_the_run(server, generate, monkeypatch):
    server.faults = [(401, "who?")]
    assert "OPENAI_API_KEY" in generate(status=1)["error"] and len(server.requests) == 1
    monkeypatch.setattr(job, "_MOST_REFUSALS", 3)
    server.faults = [(400, "no")] * 20
    assert "refused all 3 samples" in generate(status=1)["error"] and not Path("out.jsonl").exists()


def test_a_rerun_does_only_what_is_new(server, generate):
    generate()
    write_prompts(range(21))
    generate()
    assert server.prompts == [[20]] and tokens() == expected(range(21))
    generate("--samples=2")
    assert len(server.prompts) == 21 and [row["sample"] for row in rows()] == [0, 1] * 21
    write_prompts([5, *range(1, 21)])
    assert "line 1 differs" in generate("--samples=2", status=1)["error"]


def test_a_drawn_seed_holds_for_the_samples_of_a_later_run(generate, monkeypatch):
    monkeypatch.setattr(secrets, "randbits", random.Random(0).getrandbits)
    write_prompts([0])
    seed = generate()["started"]["seed"]
    assert generate("--samples=2")["recovered"]["seed"] == seed
    calls = Checkpointer("store", read_only=True).restore().prefixes.values()
    assert [call.sampling["seed"] for call in calls] == [seed, seed]
    assert f"--seed was {seed} and is now 0" in generate("--samples=2", "--seed=0", status=1)["error"]


def test_a_run_takes_the_seed_of_one_that_began_while_it_was_loading(generate, monkeypatch):
    identity = models.ServedModel.identity

    def begin_another(model):
        shutil.copytree(STORED / "samples1", "store")
        return identity(model)

    monkeypatch.setattr(models.ServedModel, "identity", begin_another)
    write_prompts(range(8))
    assert generate()["recovered"]["seed"] == 0 and tokens() == expected(range(8))


def test_a_batch_requests_settings_reach_the_server(server, generate):
    body = {"prompt": [END - 9], "max_tokens": 3, "temperature": 0.25}
    Path("p.jsonl").write_text(
        json.dumps({"custom_id": "r", "url": "/v1/completions", "body": body, "answer": 1})
    )
    generate()
    assert server.requests[0]["temperature"] == 0.25 and tokens() == [("r", [91, 92, 93])]


@pytest.mark.parametrize("sample", ["generate1", "samples1"])
def test_a_stored_run_continues(server, generate, sample):
    """Both were stopped in the seventh of these prompts. Release 0.1.0 wrote the first."""
    shutil.copytree(STORED / sample, "store")
    write_prompts([1, *range(1, 8)])
    assert "line 1 differs" in generate(status=1)["error"]
    write_prompts(range(8))
    recovered = generate()["recovered"]
    assert (recovered["tokens"], recovered["seed"]) == (13, 0)
    assert server.prompts == [[6, 7], [7]] and tokens() == expected(range(8))
    write_prompts([*range(5), 1, 6, 7])
    assert "line 6 differs" in generate(status=1)["error"]
