import json
import os
import resource
import signal
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest

from rl_checkpoint import Checkpointer, SaveConfig
from rl_checkpoint.cli.main import main
from rl_checkpoint.cli.tune import sweeps as tuning
from rl_checkpoint.cli.tune.sweeps import Point, Sweep
from rl_checkpoint.cli.tune.trials import Trial
from rl_checkpoint.site import load_profile

SMALL = ["--calls=8", "--tokens=16", "--max-writers=2"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("RL_CHECKPOINT_PROFILE", "generic")
    monkeypatch.chdir(tmp_path)


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_it_writes_a_profile_and_leaves_a_running_job_alone(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(tuning, "_IN_FLIGHT", (1, 2))
    monkeypatch.setattr(tuning, "_MAX_REPEATS", tuning.MIN_REPEATS)
    monkeypatch.setattr(tuning, "_PRODUCTS", 1)
    (tmp_path / "lab.toml").write_text('scheduler = "lsf"\nstream_every = 0.5\nbatch_size = 999')
    with Checkpointer("store") as run:
        capture = run.capture("worker")
        capture.begin("a", [1, 2])
        run.save(1, [capture])
        before = contents(tmp_path / "store")
        assert (
            main(["tune", "store", *SMALL, "--json", "--profile=lab.toml", "--out=lab.toml", "--force"]) == 0
        )
        assert contents(tmp_path / "store") == before
        run.save(2, [capture])
    report, profile = json.loads(capsys.readouterr().out), load_profile("lab.toml")
    assert sorted(os.listdir()) == ["lab.toml", "store"]
    assert [len(sweep["points"]) for sweep in report["sweeps"].values()] == [2, 2, 2, 2]
    assert all(
        point["tokens_per_second"] > 0 for sweep in report["sweeps"].values() for point in sweep["points"]
    )
    assert 0 < report["writer_memory"]["idle_bytes"] <= report["writer_memory"]["peak_bytes"]
    chosen = report["chosen"]
    assert chosen["batch_size"] == {4: 4, 8: 999}[report["sweeps"]["batch_size"]["chosen"]]
    assert profile.config == SaveConfig(
        batch_size=chosen["batch_size"], max_in_flight=chosen["max_in_flight"], stream_every=0.5
    )
    assert (profile.measured, profile.scheduler, profile.writers) == (True, "lsf", chosen["writers"])


def test_a_budget_that_allows_only_small_cuts_lowers_no_setting(monkeypatch, capsys):
    points = [Point(4, [9, 9, 9]), Point(16, [8, 8, 8])]
    monkeypatch.setattr("rl_checkpoint.cli.tune.command.fitting_calls", lambda *_: 16)
    monkeypatch.setattr(
        "rl_checkpoint.cli.tune.command.sweeps", lambda *_, **__: [Sweep("batch_size", points, 16)]
    )
    assert main(["tune", "store", "--out=p.toml"]) == 0
    assert "levels off at 4, and is slower at 16" in capsys.readouterr().out
    assert load_profile("p.toml").config == SaveConfig()


def test_the_choice_is_the_smallest_within_noise_of_the_best():
    rates = {1: [49, 50, 51], 2: [94, 98, 102], 4: [96, 100, 104], 8: [95, 99, 103], 16: [69, 70, 500]}
    sweep = Sweep("writers", [Point(*point) for point in rates.items()])
    assert (sweep.chosen.value, sweep.best.value, [point.value for point in sweep.slower]) == (2, 4, [16])


@pytest.mark.parametrize(("budget", "measured"), [(2, 0), (12, 1), (100, 4)])
def test_rounds_are_interleaved_and_no_trial_starts_after_the_budget(monkeypatch, budget, measured):
    tried = []  # Each trial takes a second.
    monkeypatch.setattr(tuning, "time", SimpleNamespace(monotonic=lambda: len(tried)))

    def run(trial, timeout):
        tried.append(trial)
        return min(trial.config.batch_size, 16) * min(trial.config.max_in_flight, 4) / trial.writers

    writers = SimpleNamespace(start=lambda trial: None, run=run)
    found = list(tuning.sweeps(writers, Trial(SaveConfig(), 64, 1), cores=2, max_writers=4, deadline=budget))
    assert len(tried) <= budget
    assert [sweep.chosen.value for sweep in found if sweep.points] == [16, 4, 1, None][:measured]
    assert all(len(set(tried[at : at + 3])) == 3 for at in range(0, 9 * bool(measured), 3))


@pytest.mark.parametrize(("budget", "calls"), [(0, 16), (1, 16), (45, 256), (600, 1024)])
def test_cuts_are_sized_to_the_budget(monkeypatch, budget, calls):
    taken = []  # A call takes a millisecond.
    monkeypatch.setattr(tuning, "time", SimpleNamespace(monotonic=lambda: sum(taken)))
    writers = SimpleNamespace(run=lambda trial, timeout: taken.append(trial.calls / 1000))
    assert tuning.fitting_calls(writers, Trial(SaveConfig(), 1, 1), budget) == calls


def start(*flags, **options):
    command = [sys.executable, "-m", "rl_checkpoint.cli", "tune", "new/store", "--out=out/p.toml", *flags]
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True, **options)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_signals_leave_nothing_behind(tmp_path, number):
    with start(preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)) as tune:
        while not list(tmp_path.glob("new/store/.tune-*/*")):
            assert tune.poll() is None
            time.sleep(0.002)
        for _ in range(2):
            os.killpg(tune.pid, number)
            time.sleep(0.002)
        assert "Traceback" not in tune.stderr.read()  # It ends only once the writers, which share it, have.
    assert tune.returncode in (128 + number, -number)
    assert not os.listdir()


def test_a_failing_disk_is_one_line_and_leaves_nothing_behind():
    with start(
        "--calls=8", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
    ) as tune:
        (line,) = tune.stderr.read().splitlines()
    assert tune.returncode == 1 and "File too large" in line
    assert not os.listdir()


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["store", "--out=mine.toml"], "--force"),
        (["store", "--out=mine.toml/p.toml"], "cannot write"),
        (["store", "--out=.", "--force"], "not a regular file"),
        (["store", "--seconds=nan"], "--seconds"),
        (["store", "--seconds=1e-9"], "too short"),
        (["store", "--max-writers=0"], "--max-writers"),
        (["memory://"], "no storage"),
        (["mine.toml"], "could not create"),
    ],
)
def test_a_refusal_changes_nothing(tmp_path, capsys, arguments, said):
    (tmp_path / "mine.toml").write_text("cores = 1")
    before = contents(tmp_path)
    assert main(["tune", *arguments]) == 1
    assert said in capsys.readouterr().err
    assert contents(tmp_path) == before
