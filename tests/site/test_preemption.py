"""Whatever ends a process is tried on a child process, with real signals."""

import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from rl_checkpoint import Checkpointer
from rl_checkpoint.site import Preemption, Profile, schedulers

TRAINER = """
import multiprocessing, os, signal, sys, time
from rl_checkpoint import Checkpointer
from rl_checkpoint.site import Preemption

def like_rays(number, frame):
    print("earlier handler", signal.getsignal(number) is like_rays, flush=True)
    sys.exit(number)

{before}
with Checkpointer("store") as run, Preemption() as preemption:
    capture = run.capture("worker")
    capture.begin("call", [1])
    {inside}
    while not preemption.requested:
        capture.append("call", [2], [-0.5])
        if len(capture.prefix("call").token_ids) == 3:
            print("ready", flush=True)
        time.sleep(0.001)
    {last}
    print(preemption.reason, run.save(1, [capture], timeout=preemption.timeout).tokens, flush=True)
print("went on")
"""
INSTALL = "signal.signal(signal.SIGTERM, like_rays)"


@pytest.fixture(autouse=True)
def outside_any_job(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in [
        name for name in os.environ if name.startswith(("SLURM_", "FLUX_", "LSB_", "RL_CHECKPOINT"))
    ]:
        monkeypatch.delenv(name)


@pytest.fixture
def command(tmp_path, monkeypatch):
    """Makes a script the only command on the path. It notes its arguments in the file `asked`."""
    monkeypatch.setenv("PATH", str(tmp_path))

    def make(name, body):
        (tmp_path / name).write_text(f'#!/bin/sh\necho "$@" > asked\n{body}\n')
        (tmp_path / name).chmod(0o755)

    return make


def stopped(number, before="", inside="", last=""):
    """Signals a trainer in mid-generation. Returns its status, the rest of its output, and its errors."""
    program = TRAINER.format(before=before, inside=inside, last=last)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program], text=True, **pipes) as child:
        try:
            assert child.stdout.readline() == "ready\n"
            child.send_signal(number)
            return child.wait(60), child.stdout.read().splitlines(), child.stderr.read()
        finally:
            child.kill()


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


@pytest.mark.parametrize(
    ("name", "status"), [("SIGTERM", 75), ("SIGUSR1", 75), ("SIGUSR2", 75), ("SIGURG", 75), ("SIGINT", 130)]
)
def test_a_signal_leads_to_one_last_save_and_a_status(name, status, monkeypatch):
    if name == "SIGURG":
        monkeypatch.setenv("LSB_JOBID", "7")
    result = stopped(signal.Signals[name], last='print(len(capture.prefix("call").token_ids))')
    with Checkpointer("store", read_only=True) as run:
        tokens = len(run.restore().prefixes["call"].token_ids)
    assert tokens >= 3 and result == (status, [str(tokens), f"{name} {tokens}"], "")


@pytest.mark.parametrize("when", ["before", "inside"])
def test_a_handler_that_exits_is_put_back_and_called_after_the_save(when):
    again = "time.sleep(0.06); signal.raise_signal(signal.SIGTERM)"
    status, (saved, called), errors = stopped(signal.SIGTERM, **{when: INSTALL}, last=again)
    assert (status, saved.split()[0], called, errors) == (75, "SIGTERM", "earlier handler True", "")


def test_a_second_ctrl_c_acts_at_once():
    again = "time.sleep(0.06); signal.raise_signal(signal.SIGINT)"
    assert stopped(signal.SIGINT, last=again) == (130, [], "")


def test_an_error_while_stopping_is_logged_and_the_requeue_stands():
    status, lines, errors = stopped(signal.SIGTERM, last="raise RuntimeError('a worker died')")
    assert (status, lines) == (75, []) and "RuntimeError: a worker died" in errors


def test_a_forked_child_can_still_be_terminated():
    inside = (
        "fork = multiprocessing.get_context('fork'); up = fork.Event(); "
        "child = fork.Process(target=lambda: (up.set(), [time.sleep(0.01) for _ in range(3000)])); "
        "child.start(); up.wait(); child.terminate(); child.join()"
    )
    status, lines, _ = stopped(signal.SIGUSR1, inside=inside, last="print(child.exitcode)")
    assert (status, lines[0]) == (75, "-15")


def test_without_a_signal_the_block_ends_as_any_other():
    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
    before = list(map(signal.getsignal, numbers))
    with pytest.raises(KeyError), Preemption(profile=Profile(grace_seconds=50)) as preemption:
        signal.raise_signal(signal.SIGURG)
        assert (preemption.requested, preemption.reason) == (False, None)
        assert (preemption.seconds_left, preemption.timeout) == pytest.approx((50, 10))
        with pytest.raises(ValueError, match="already in use"), Preemption():
            pass
        raise KeyError
    assert list(map(signal.getsignal, numbers)) == before


def test_the_time_left_counts_from_the_first_signal_and_a_late_save_still_tries():
    with pytest.raises(SystemExit, match="75"), Preemption(grace_seconds=0.02) as preemption:
        signal.raise_signal(signal.SIGUSR1)
        time.sleep(0.03)
        signal.raise_signal(signal.SIGTERM)
        seen = (preemption.reason, preemption.seconds_left, preemption.timeout > 0)
    assert seen == ("SIGUSR1", 0, True)


@pytest.mark.parametrize("grace", [0, -1, float("inf"), float("nan"), "30"])
def test_a_bad_grace_period_is_refused(grace):
    with pytest.raises(ValueError, match="grace_seconds"):
        Preemption(grace_seconds=grace)


def test_off_the_main_thread_it_warns_and_watches_the_time_limit(command, monkeypatch, caplog):
    command("flux", "echo 5")
    monkeypatch.setenv("FLUX_URI", "local:///absent")

    def train():
        with Preemption() as preemption:
            until(lambda: preemption.requested)

    with ThreadPoolExecutor() as pool:
        assert pool.submit(train).exception().code == 75
    assert "only the main thread" in caplog.text


@pytest.mark.parametrize(
    ("environment", "name", "answer", "asked", "left"),
    [
        ({}, "squeue", "10:20", "--noheader --jobs=7 --format=%L", 620),
        ({}, "squeue", "2-03:04:05", "--jobs=7", 183_845),
        ({"SLURM_ARRAY_JOB_ID": "7", "SLURM_ARRAY_TASK_ID": "2"}, "squeue", "1:00:00", "--jobs=7_2", 3600),
        ({"FLUX_URI": "local:///absent"}, "flux", "900", "job timeleft", 900),
    ],
)
def test_the_time_limit_asks_for_a_stop(
    command, monkeypatch, tmp_path, environment, name, answer, asked, left
):
    command(name, f"echo {answer}")
    for key, value in {"SLURM_JOB_ID": "7", **environment}.items():
        monkeypatch.setenv(key, value)
    with pytest.raises(SystemExit, match="75"), Preemption(grace_seconds=left) as preemption:
        until(lambda: preemption.requested)
        seen = preemption.seconds_left
    assert preemption.reason == "time limit" and left - 60 < seen < left
    assert asked in (tmp_path / "asked").read_text()


def test_a_limit_that_is_lifted_no_longer_counts(command, monkeypatch):
    command("squeue", "echo UNLIMITED")
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("SLURM_JOB_END_TIME", str(int(time.time())))
    with Preemption() as preemption:
        until(lambda: preemption.seconds_left > 0)
        assert not preemption.requested


@pytest.mark.parametrize(
    "body", [None, "exec /bin/sleep 600", "exit 1", "echo INVALID", "printf '\\377'", ""]
)
def test_a_failing_scheduler_warns_once_and_the_jobs_variable_counts(command, monkeypatch, caplog, body):
    if body is not None:
        command("squeue", body)
    monkeypatch.setattr(schedulers, "_COMMAND_TIMEOUT", 0.1)
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("SLURM_JOB_END_TIME", str(int(time.time()) + 1000))
    with Preemption() as early:
        until(lambda: caplog.records)
        assert not early.requested
    assert ["cannot ask slurm" in record.message for record in caplog.records] == [True]
    with pytest.raises(SystemExit, match="75"), Preemption(grace_seconds=1000) as late:
        until(lambda: len(caplog.records) == 2 and late.requested)


def test_a_profile_can_turn_the_scheduler_off(monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("SLURM_JOB_END_TIME", "0")
    threads = set(threading.enumerate())
    with Preemption(profile=Profile(scheduler="none")) as preemption:
        assert not preemption.requested and set(threading.enumerate()) <= threads


@pytest.mark.parametrize(
    ("variable", "name", "given", "seconds"),
    [
        ("FLUX_URI", "SIGTERM", None, 5),
        ("FLUX_URI", "SIGUSR1", None, 30),
        ("FLUX_URI", "SIGTERM", 30, 30),
        ("LSB_JOBID", "SIGINT", None, 20),
        ("LSB_JOBID", "SIGTERM", None, 10),
        ("SLURM_JOB_ID", "SIGTERM", None, 12),
    ],
)
def test_the_grace_period_is_the_schedulers_unless_one_is_given(
    command, monkeypatch, variable, name, given, seconds
):
    monkeypatch.setenv(variable, "7")
    command("scontrol", "echo 'KillOnBadExit = 0'; echo 'KillWait                = 12 sec'")
    with pytest.raises(SystemExit), Preemption(grace_seconds=given) as preemption:
        if variable == "SLURM_JOB_ID":
            until(lambda: preemption._limit.grace_by_signal["SIGTERM"] != 30)
        monkeypatch.setattr("rl_checkpoint.site.preemption.time", SimpleNamespace(monotonic=lambda: 0.0))
        monkeypatch.setattr("rl_checkpoint.site.preemption._call_earlier_handler", lambda *_: None)
        signal.raise_signal(signal.Signals[name])
        found = preemption.agree(), preemption.seconds_left
    assert found == (True, seconds)
