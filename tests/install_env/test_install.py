"""The package as users get it: with no extras, in a new environment, outside the checkout.

These tests download from the package index, so `make test-install` runs them apart from the others.
"""

import os
import shutil
import subprocess
import sys
import venv

import pytest
from manual import EXAMPLES, ROOT, run_example

(EXAMPLE,) = [code for name, code in EXAMPLES.items() if name.startswith("README") and "print(" in code]


def run(*command, cwd=None):
    return subprocess.run(command, cwd=cwd, check=True, text=True, stdout=subprocess.PIPE).stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a commit, less what git ignores."""
    folder = tmp_path_factory.mktemp("source") / "repository"
    shutil.copytree(ROOT, folder, ignore=shutil.ignore_patterns(".git", ".venv*", ".*_cache"))
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], ["commit", "--message", "The working tree"]):
        run(*git, *command, cwd=folder)
    return folder


def wheel(repository):
    run(sys.executable, "-m", "build", cwd=repository)  # It builds the wheel from the source distribution.
    (path,) = repository.glob("dist/*.whl")
    return path


def git_url(repository):
    return f"git+{repository.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_the_readmes_example_runs_as_typed(repository, source, tmp_path, monkeypatch):
    monkeypatch.delitem(os.environ, "PYTHONPATH", raising=False)
    venv.create(tmp_path / "venv", with_pip=True)
    python, command = tmp_path / "venv/bin/python", tmp_path / "venv/bin/rl-checkpoint"
    run(python, "-m", "pip", "install", "--quiet", source(repository))
    assert not {"torch", "ray"} & set(run(python, "-m", "pip", "list").split())

    run_example(EXAMPLE, tmp_path, python)
    assert "cursor" in run(command, "show", "runs/a", "--state", cwd=tmp_path)
    assert "grace_seconds" in run(command, "profile", "--profile", "generic", cwd=tmp_path)
