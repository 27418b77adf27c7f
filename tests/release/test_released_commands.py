"""Every command line that a release documented still parses, and the commands' JSON keeps its keys."""

import argparse
import importlib
import json
import re
import signal
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from completions_server import END, Server
from releases import PACKAGE, listed

from rl_checkpoint import Checkpointer

PROJECT = tomllib.loads((PACKAGE.parent / "pyproject.toml").read_text())["project"]


def main(arguments, script="rl-checkpoint"):
    """Calls whatever the console script calls."""
    module, _, function = PROJECT["scripts"][script].partition(":")
    return getattr(importlib.import_module(module), function)(arguments)


OPTIONS = [
    pytest.param(f"{command} {documented['required']}", option, id=f"{command} {option}")
    for command, documented in listed("commands")
    for option in documented["options"]
]


class Parsed(BaseException):
    """Ends `main` before it runs the command."""


@pytest.fixture
def parse(monkeypatch, tmp_path):
    """`parse(line)` gives the values that the command would run with."""
    parse_args = argparse.ArgumentParser.parse_args

    def parse_and_stop(*arguments, **keywords):
        raise Parsed(parse_args(*arguments, **keywords))

    def parse(line):
        with pytest.raises(Parsed) as stopped:
            main(line.split())
        return vars(stopped.value.args[0])

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", parse_and_stop)
    return parse


@pytest.fixture
def flags_of(capsys):
    """`flags_of(line)` gives the flags in the command's help."""

    def flags_of(line):
        with pytest.raises(SystemExit, match=r"^0$"):
            main([line.split()[0], "--help"])
        entries = re.split(r"\n  (?=-)", capsys.readouterr().out)[1:]
        return {flag for entry in entries for flag in re.findall(r"--[\w-]+", re.split(r"  |\n", entry)[0])}

    return flags_of


def test_the_extras_exist():
    assert set(listed("extras")) <= PROJECT["optional-dependencies"].keys()


@pytest.mark.parametrize("script", listed("scripts"))
def test_a_console_script_offers_every_command(script, capsys):
    with pytest.raises(SystemExit, match=r"^0$"):
        main(["--help"], script)
    assert {command for command, _ in listed("commands")} <= set(capsys.readouterr().out.split())


@pytest.mark.parametrize(("line", "option"), OPTIONS)
def test_an_option_is_accepted(parse, flags_of, line, option):
    # The help has the whole name, while parsing would also take the old name as short for a longer one.
    assert set(re.findall(r"--[\w-]+", f"{line} {option}")) <= flags_of(line)
    assert parse(f"{line} {option}") != parse(line)


def test_bad_usage_and_errors_keep_their_statuses(tmp_path):
    with pytest.raises(SystemExit, match=r"^2$"):
        main(["ls"])
    assert main(["ls", str(tmp_path / "absent")]) == 2
    assert main(["profile", "--profile", "absent"]) == 1


def test_inspecting_a_store_gives_the_same_keys(tmp_path, capsys):
    store, out = str(tmp_path / "store"), tmp_path / "calls.jsonl"
    with Checkpointer(store) as run:
        capture = run.capture("worker")
        capture.begin("a", [1], columns={"routes": [[1, 2]]})
        capture.append("a", [2], [-0.5])
        run.save(1, [capture])

    def answer(command, *flags):
        assert main([command, store, "--json", *flags]) == 0
        return json.loads(capsys.readouterr().out)

    answer("export", "--out", str(out))
    row, verified = json.loads(out.read_text()), answer("verify")
    written = {
        "show_call": answer("show")["calls"][0],
        "verify": verified,
        "verify_step": verified["steps"][0],
        "gc": answer("gc"),
        "export": row,
        "export_column": row["columns"]["routes"],
    }
    for name, keys in listed("output"):
        if name != "generate":
            assert set(keys) <= written[name].keys(), name


def test_generate_gives_the_same_events_and_output(tmp_path, monkeypatch, capsys):
    """The first run is stopped by a signal, and the second ends the job. Together they give every event."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    Path("prompts.jsonl").write_text(json.dumps({"id": "q", "prompt_ids": [END - 6], "unknown": 1}))
    events = {}
    with Server() as server:
        server.faults = [server.stall(3)]
        line = f"generate prompts.jsonl --server {server.url} --model m --store store --out out.jsonl --json"
        command = [sys.executable, "-m", "rl_checkpoint.cli", *line.split()]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            try:
                for event in map(json.loads, process.stdout):
                    events[event["event"]] = event
                    if event["event"] == "progress" and event["generated"]:
                        process.send_signal(signal.SIGUSR1)
                        break
                lines = process.stdout.readlines()
                assert process.wait() == 75
            finally:
                process.kill()
        assert main(line.split()) == 0
    events |= {one["event"]: one for one in map(json.loads, lines + capsys.readouterr().out.splitlines())}
    for name, fields in listed("events"):
        assert set(fields) <= events[name].keys(), name
    assert set(listed("output", "generate")) <= json.loads(Path("out.jsonl").read_text()).keys()
