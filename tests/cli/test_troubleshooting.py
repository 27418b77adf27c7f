"""The troubleshooting guide shows what the commands print for the job that it describes."""

import re
import shlex

import numpy as np
from manual import PAGES
from stores import files, spoil

from rl_checkpoint import Checkpointer
from rl_checkpoint.cli.main import main

CALLS = [f"p{prompt}/{sample}" for prompt in range(2) for sample in range(4)]


def decode(capture, tokens, version):
    for call_id in CALLS:
        capture.append(call_id, np.arange(tokens), np.zeros(tokens), policy_version=version)


def run_the_job(store):
    """It saves two steps, decodes on under those weights and under newer ones, ends, and starts again."""
    with Checkpointer(store) as run:
        capture = run.capture("worker-0")
        run.restore([capture])
        for call_id in CALLS:
            capture.begin(call_id, [101, 102])
        for step in (39, 40):
            decode(capture, 500, step)
            before = files(store / "batches")
            run.save(step, [capture], state={"cursor": 2}, policy_version=step)
        (batch_of_step_40,) = files(store / "batches").keys() - before.keys()
        for tokens, version in ((300, 40), (50, 41)):
            decode(capture, tokens, version)
            capture.cut()
    with Checkpointer(store) as run:
        run.restore([run.capture("worker-0")])
    return batch_of_step_40


def without_what_varies(text):
    """Times, and the random parts of file names."""
    return re.sub(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d|after [\d.]+ s|\b\w*[0-9a-f]{8}[\w.-]*", "*", text)


def test_the_page_shows_what_the_commands_print(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    batch = run_the_job(tmp_path / "runs/grpo")
    sessions = re.findall(
        r"^\$ rl-checkpoint (.*)\n((?:[^$`].*\n)+)", PAGES["docs/guides/troubleshooting.md"], re.M
    )
    assert [command.split()[0] for command, _ in sessions] == ["ls", "history", "verify"]
    for command, shown in sessions:
        if command.startswith("verify"):
            spoil(batch)
        main(shlex.split(command))
        printed = capsys.readouterr().out.replace(f"{tmp_path}/", "")
        pattern = re.escape(without_what_varies(shown)).replace(re.escape("  ...\n"), "(?:  .*\n)+")
        assert re.fullmatch(pattern, without_what_varies(printed)), printed
