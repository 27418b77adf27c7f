"""Stores to look into, and the commands as a user runs them."""

import json
import shutil
from pathlib import Path

from rl_checkpoint import Checkpointer, SaveConfig
from rl_checkpoint.checkpoint.hooks import start_over
from rl_checkpoint.cli.main import main

SAMPLE = Path(__file__).parents[1] / "format/format1/store"
HOSTILE = "a\x1b[2J\x9b\u202e\r\n\x7f"


def sample(tmp_path):
    return Path(shutil.copytree(SAMPLE, tmp_path / "sample"))


def opened(store, **options):
    run = Checkpointer(store, config=SaveConfig(batch_size=1, stream_every=None), **options)
    return run, run.capture("worker")


def saved(store, steps=2, calls=("a", "b"), **options):
    """Each step adds a token to each call, in a batch of its own."""
    run, capture = opened(store, **options)
    with run:
        start_over(run, 0, None)
        for call_id in calls:
            capture.begin(call_id, [1, 2])
        for step in range(1, steps + 1):
            capture.append_step(list(calls), [step] * len(calls), [-0.5] * len(calls), policy_version=step)
            run.save(step, [capture])
    return store


def files(folder):
    return {path: path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


def nth(folder, at):
    return sorted(folder.iterdir())[at]


def spoil(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    return path


def strict(text):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)


class Commands:
    def __init__(self, capsys):
        self._capsys = capsys

    def __call__(self, *arguments, status=0):
        self._capsys.readouterr()
        got = main(list(map(str, arguments)))
        output = self._capsys.readouterr()
        assert got == status, output
        assert len(output.err.splitlines()) <= 1
        assert (output.out + output.err).replace("\n", "").isprintable()
        return output

    def json(self, *arguments, status=0):
        return strict(self(*arguments, "--json", status=status).out)
