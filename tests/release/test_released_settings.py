"""Every profile key and environment variable that a release documented still has its effect."""

import ast
import json
import time

import pytest
from releases import PACKAGE, listed

from rl_checkpoint import Capture, CheckpointError, open_sink
from rl_checkpoint.cli.main import main
from rl_checkpoint.engines.openai import OpenAIEngine
from rl_checkpoint.site import Preemption, load_profile


@pytest.fixture(autouse=True)
def no_own_profiles(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    for variable in ("XDG_CONFIG_HOME", "RL_CHECKPOINT_PROFILE_PATH"):
        monkeypatch.delenv(variable, raising=False)


def write_profile(folder, **values):
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / "lab.toml"
    path.write_text("".join(f"{key} = {json.dumps(value)}\n" for key, value in values.items()))
    return path


@pytest.mark.parametrize(
    ("key", "value"), listed("profile_keys") + [("scheduler", name) for name in listed("schedulers")]
)
def test_a_profile_key_is_read(tmp_path, key, value):
    profile = load_profile(write_profile(tmp_path, **{key: value}))
    assert getattr(profile.config if hasattr(profile.config, key) else profile, key) == value


@pytest.mark.parametrize("name", listed("profiles"))
def test_a_profile_is_still_shipped(name):
    assert load_profile(name).name == name


def test_the_source_names_every_environment_variable():
    """This is all that can be checked of S3's without a server. The tests in tests/s3 use one."""
    nodes = (node for path in PACKAGE.rglob("*.py") for node in ast.walk(ast.parse(path.read_text())))
    assert set(listed("environment")) - {one.value for one in nodes if isinstance(one, ast.Constant)} == set()


@pytest.mark.parametrize(
    ("variable", "folder"),
    [
        ("RL_CHECKPOINT_PROFILE_PATH", ""),
        ("XDG_CONFIG_HOME", "rl-checkpoint/profiles"),
        ("HOME", ".config/rl-checkpoint/profiles"),
    ],
)
def test_variables_choose_the_profile_and_its_folder(tmp_path, monkeypatch, variable, folder):
    write_profile(tmp_path / "site" / folder, threads=3)
    monkeypatch.setenv(variable, str(tmp_path / "site"))
    monkeypatch.setenv("RL_CHECKPOINT_PROFILE", "lab")
    assert load_profile().environment["OMP_NUM_THREADS"] == "3"


def test_a_variable_turns_on_tracebacks(monkeypatch):
    monkeypatch.setenv("RL_CHECKPOINT_TRACEBACK", "1")
    with pytest.raises(CheckpointError, match="absent"):
        main(["profile", "--profile", "absent"])


def test_the_servers_key_comes_from_its_variable(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "not\na key")
    with pytest.raises(CheckpointError, match="OPENAI_API_KEY"):  # It is refused before any request.
        OpenAIEngine("http://localhost:8000/v1", "m", Capture(open_sink("memory://")))


def test_slurms_end_time_comes_from_its_variable(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))  # There is no squeue to ask.
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("SLURM_JOB_END_TIME", str(int(time.time()) + 10))
    profile = write_profile(tmp_path, scheduler="slurm", grace_seconds=60)
    with pytest.raises(SystemExit, match="75"), Preemption(profile=profile) as preemption:
        requested = preemption.requested
    assert requested and preemption.reason == "time limit"
