import json
import multiprocessing
import os
import resource
import signal
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest

from rl_checkpoint import Checkpointer, SaveConfig
from rl_checkpoint.cli.main import main
from rl_checkpoint.cli.tune import sweeps
from rl_checkpoint.cli.tune.sweeps import Point, Sweep
from rl_checkpoint.cli.tune.trial import SaveTrial
from rl_checkpoint.cli.tune.writers import WriterProcesses
from rl_checkpoint.errors import CheckpointError
from rl_checkpoint.runtime.clock import Deadline
from rl_checkpoint.sinks import open_folder
from rl_checkpoint.site import load_profile
from rl_checkpoint.site.profile import THREAD_VARIABLES
from rl_checkpoint.testing import ManualClock

SMALL = ["--calls=8", "--tokens=16", "--max-writers=2"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("RL_CHECKPOINT_PROFILE", "generic")
    monkeypatch.chdir(tmp_path)


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_it_writes_a_profile_and_leaves_a_running_job_alone(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(sweeps, "IN_FLIGHT", (1, 2))
    monkeypatch.setattr(sweeps, "MAX_REPEATS", sweeps.MIN_REPEATS)
    monkeypatch.setattr(sweeps, "PRODUCTS", 1)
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
def test_rounds_are_interleaved_and_no_trial_starts_after_the_budget(budget, measured):
    tried, clock = [], ManualClock()

    def run(trial, timeout):
        tried.append(trial)
        clock.advance(1)
        return min(trial.batch_size, 16) * min(trial.max_in_flight, 4) / trial.writers

    writers = SimpleNamespace(start=lambda trial: None, run=run)
    found = list(
        sweeps.sweeps(writers, SaveTrial(64, 1, 256, 4), Deadline(clock, budget), cores=2, max_writers=4)
    )
    assert len(tried) <= budget
    assert [sweep.chosen.value for sweep in found if sweep.points] == [16, 4, 1, None][:measured]
    assert all(len(set(tried[at : at + 3])) == 3 for at in range(0, 9 * bool(measured), 3))


@pytest.mark.parametrize(("budget", "calls"), [(0, 16), (1, 16), (45, 256), (600, 2048)])
def test_cuts_are_sized_to_the_budget(budget, calls):
    clock = ManualClock()  # A call takes a millisecond.
    writers = SimpleNamespace(run=lambda trial, timeout: clock.advance(trial.calls / 1000))
    assert sweeps.fitting_calls(writers, SaveTrial(1, 1, 256, 4), Deadline(clock, budget)) == calls


def start(*flags, **options):
    command = [sys.executable, "-m", "rl_checkpoint.cli", "tune", "new/store", "--out=out/p.toml", *flags]
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True, **options)


def wait_for(tune, pattern):
    while not list(Path().glob(pattern)):
        assert tune.poll() is None
        time.sleep(0.002)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
@pytest.mark.parametrize("writing", [False, True], ids=["a writer starts", "a writer writes"])
def test_signals_leave_nothing_behind(number, writing):
    with start(preexec_fn=lambda: signal.signal(number, signal.SIG_DFL)) as tune:
        wait_for(tune, "new/store/.tune-*/*" if writing else "new/store/.tune-*")
        time.sleep(0 if writing else 0.1)
        for _ in range(2):
            os.killpg(tune.pid, number)
            time.sleep(0.002)
        said = tune.stderr.read()  # The writers share this pipe, so it ends only once they have.
    assert said in ("", "rl-checkpoint: interrupted\n")
    assert tune.returncode in (128 + number, -number)
    assert not os.listdir()


def test_the_writers_end_when_tune_is_killed():
    with start() as tune:
        wait_for(tune, "new/store/.tune-*/*")
        tune.kill()
        tune.communicate(timeout=60)  # The writers share its stderr.


@pytest.fixture
def writers(tmp_path):
    with closing(WriterProcesses(open_folder(tmp_path), SaveConfig(), check=lambda: None)) as writers:
        yield writers
    assert not multiprocessing.active_children()


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize("threads", [None, 3])
def test_a_writer_is_pinned_from_its_start(writers, monkeypatch, threads):
    monkeypatch.setenv("OMP_NUM_THREADS", "7")
    before = dict(os.environ)
    (pool,) = writers.start(SaveTrial(1, 1, 1, 1, threads=threads))
    at_start = pool.submit(Path("/proc/self/environ").read_text).result().split("\0")
    pinned = {entry for entry in at_start if entry.startswith(THREAD_VARIABLES)}
    assert pinned == {f"{name}={threads}" for name in THREAD_VARIABLES if threads}
    assert os.environ == before


def test_a_writer_imports_nothing_from_the_working_directory(writers):
    Path("random.py").write_text("raise SystemExit(1)")
    assert writers.run(SaveTrial(1, 1, 1, 1), timeout=60) > 0


@pytest.mark.parametrize(("number", "said"), [(signal.SIGKILL, "died"), (signal.SIGSTOP, "did not answer")])
def test_a_writer_that_dies_or_hangs_is_an_error(writers, monkeypatch, number, said):
    trial = SaveTrial(1, 1, 1, 1)
    (pool,) = writers.start(trial)
    os.kill(pool.submit(os.getpid).result(), number)
    if number == signal.SIGSTOP:
        monkeypatch.setattr("rl_checkpoint.cli.tune.writers.STEP_TIMEOUT", 0.1)
        monkeypatch.setattr("rl_checkpoint.cli.tune.writers.CLOSE_TIMEOUT", 0.1)
    with pytest.raises(CheckpointError, match=said):
        writers.run(trial, timeout=1)


def test_a_failing_disk_is_one_line_and_leaves_nothing_behind():
    with start(
        "--calls=8", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
    ) as tune:
        (line,) = tune.stderr.read().splitlines()
    assert tune.returncode == 1 and "a writer failed" in line and "File too large" in line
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
