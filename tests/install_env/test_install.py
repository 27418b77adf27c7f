"""The package as users get it: from a wheel and from a git URL, in a new environment, outside the checkout.

These tests download from the package index, so `make test-install` runs them apart from the others, and not
under its WRAP. It passes that command in the variable WRAP, and every program that serves runs under it.
"""

import json
import os
import shlex
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest
from manual import EXAMPLES, ROOT, run_example

pytestmark = pytest.mark.timeout(900)
(EXAMPLE,) = [code for name, code in EXAMPLES.items() if name.startswith("README") and "print(" in code]
HERE = Path(__file__).parent


def run(*command, cwd=None):
    return subprocess.run(command, cwd=cwd, check=True, text=True, stdout=subprocess.PIPE).stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a commit, less what git ignores. The checkout is kept off the import path."""
    folder = tmp_path_factory.mktemp("source") / "repository"
    shutil.copytree(ROOT, folder, ignore=shutil.ignore_patterns(".git", ".venv*", ".*_cache"))
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], ["commit", "--message", "The working tree"]):
        run(*git, *command, cwd=folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("PYTHONPATH", raising=False)
        yield folder


@pytest.fixture(scope="module", params=["wheel", "git URL"])
def url(request, repository):
    if request.param == "git URL":
        return f"git+file://localhost{repository}"  # After an extra, older pips refuse a URL with no host.
    run(sys.executable, "-m", "build", cwd=repository)  # It builds the wheel from the source distribution.
    (path,) = repository.glob("dist/*.whl")
    return path.as_uri()


def install(requirement, folder):
    """Installs into a new environment, which must get no torch or Ray, and returns its `bin` folder."""
    venv.create(folder)
    python = folder / "bin/python"
    pip = [sys.executable, "-m", "pip", "--python", python]
    run(*pip, "install", "--quiet", "--no-compile", requirement, cwd=folder)
    packages = {package["name"] for package in json.loads(run(*pip, "list", "--format=json", cwd=folder))}
    assert "numpy" in packages and not {"torch", "ray"} & packages
    location = run(python, "-c", "import rl_checkpoint.rollouts as found; print(found.__file__)", cwd=folder)
    assert Path(location).is_relative_to(folder)
    return folder / "bin"


def test_the_readmes_example_runs_as_typed_with_no_extras(url, tmp_path):
    bin_folder = install(url, tmp_path / "venv")
    command = bin_folder / "rl-checkpoint"
    run_example(EXAMPLE, tmp_path, bin_folder / "python")
    assert "cursor" in run(command, "show", "runs/a", "--state", cwd=tmp_path)
    assert "grace_seconds" in run(command, "profile", "--profile", "generic", cwd=tmp_path)
    demo = subprocess.run([command, "demo"], cwd=tmp_path, capture_output=True, text=True, check=False)
    assert demo.returncode == 1 and "its extra [transformers]" in demo.stderr


@pytest.fixture(scope="module")
def with_gateway(url, tmp_path_factory):
    return install(f"rl-checkpoint[gateway] @ {url}", tmp_path_factory.mktemp("venv"))


def restart(scenario, bin_folder, folder):
    """Plays a scenario of `restarts.py` on an installed package, and returns what that has seen."""
    for path in (HERE / "restarts.py", HERE / "pool_job.py", ROOT / "tests/scripted_server.py"):
        shutil.copy(path, folder)
    wrap = shlex.split(os.environ.get("WRAP", ""))  # A relative path in it starts at the Makefile's folder.
    return json.loads(run(*wrap, bin_folder / "python", folder / "restarts.py", scenario, cwd=ROOT))


def test_a_killed_pool_gets_its_groups_back(with_gateway, tmp_path):
    seen = restart("pool", with_gateway, tmp_path)
    killed, restarted = seen["killed"], seen["restarted"]
    assert (killed["status"], restarted["status"]) == (-9, 0)
    assert [group["step"] for group in killed["groups"]] == [1, 2, 3]
    assert [group["step"] for group in restarted["groups"]] == [2, 3, 4]
    assert restarted["groups"][:2] == killed["groups"][1:]
    tokens_per_step = 2 * 2 * 4  # Two episodes, of two turns, of four tokens.
    assert (killed["generated"], restarted["generated"]) == (3 * tokens_per_step, tokens_per_step)


def test_a_restarted_gateway_continues_a_replayed_request(with_gateway, tmp_path):
    seen = restart("gateway", with_gateway, tmp_path)
    assert len(seen["direct"]) == 8
    assert (seen["before_the_restart"], seen["replayed"]) == (seen["direct"][:3], seen["direct"])
    assert (seen["reused_tokens"], seen["generated_after_the_restart"]) == (3, 5)
