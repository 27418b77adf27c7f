import re
import subprocess
import sys

import pytest

from rl_checkpoint.cli.demo import gateway
from rl_checkpoint.cli.demo.local import run_demo

pytestmark = pytest.mark.slow


def test_the_demo_kills_resumes_and_compares(tiny_model, capsys):
    assert run_demo(str(tiny_model), max_new_tokens=300) == 0
    out = capsys.readouterr().out

    def number(pattern):
        return int(re.search(pattern, out)[1])

    recovered = number(r"tokens recovered +(\d+)")
    assert 0 < recovered == number(r"SIGKILL after (\d+)") - number(r"tokens lost +(\d+)")
    assert recovered + number(r"(\d+) more tokens") == number(r"samples, (\d+) tokens")
    assert number(r"generated again +(\d+)") == 0
    assert "8 of 8 samples" in out


def test_the_gateways_demo_kills_everything_and_replays(tiny_model, capsys):
    assert gateway.run_demo(str(tiny_model), max_new_tokens=600) == 0
    out = capsys.readouterr().out
    assert re.search(r"tokens recovered +[1-9]", out)
    assert "generated again  0" in out and "4 of 4 answers" in out


def test_the_ray_demo_survives_a_dead_worker_and_a_dead_trainer(tiny_model):
    program = f"from rl_checkpoint.cli.demo.on_ray import run_demo; run_demo({str(tiny_model)!r}, 600)"
    out = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert re.search(r"SIGKILL to worker-1: 4 calls and [1-9]", out) and "SIGKILL to the trainer" in out
    assert "generated again  0" in out and "8 of 8 samples" in out
