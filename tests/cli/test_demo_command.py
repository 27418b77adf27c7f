"""Each demo kills real processes. The checks of the training demo are also shown to fail."""

import copy
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from rl_checkpoint import CheckpointError
from rl_checkpoint.cli.demo import gateway, generation, training
from rl_checkpoint.cli.main import main

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]
DEMO = [sys.executable, "-m", "rl_checkpoint.cli", "demo"]
STEP_TOKENS = 48


def number(pattern, text):
    return int(re.search(pattern, text)[1])


def processes_that_name(folder):
    found = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        try:
            arguments = path.read_bytes()
        except OSError:  # The process has ended meanwhile.
            continue
        if os.fsencode(folder) in arguments:
            found.append(arguments)
    return found


@pytest.fixture
def start_demo(tmp_path):
    """Starts the command as a shell does. Afterwards, it must have left no file and no process."""
    started = []

    def start(**environment):
        environment = os.environ | {"TMPDIR": str(tmp_path), "HF_HUB_OFFLINE": "1"} | environment
        environment.pop("TORCHINDUCTOR_CACHE_DIR", None)  # Importing torch sets it in the tests' process.
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        started.append(subprocess.Popen(DEMO, env=environment, text=True, process_group=0, **pipes))
        return started[-1]

    yield start
    for demo in started:
        demo.terminate()
        demo.wait()
    assert (list(tmp_path.iterdir()), processes_that_name(tmp_path)) == ([], [])


def test_the_demo_trains_the_real_model_and_catches_up_after_a_kill(start_demo):
    demo = start_demo()
    out, errors = demo.communicate()
    assert (demo.returncode, errors) == (0, "")
    progress = re.findall(r"step (\d): generated +(\d+) tokens, (reward \S+ weights \w+)", out)
    assert [int(step) for step, _, _ in progress] == [1, 2, 3, 4, 5, 6, 7, 8, 6, 7, 8, 9]
    assert [int(tokens) for _, tokens, _ in progress[:-1]] == [STEP_TOKENS] * 8 + [0] * 3
    results = [result for _, _, result in progress]
    assert results[5:8] == results[8:11] and len(set(results)) == 9

    in_flight = number(r"starting over from step 5 +(\d+)", out) - 3 * STEP_TOKENS
    reused = number(r"answers from (\d+) saved tokens", out)
    assert 0 < reused <= in_flight < STEP_TOKENS
    assert reused + int(progress[-1][1]) == STEP_TOKENS
    assert number(r"with rl_checkpoint +(\d+)", out) == in_flight - reused
    assert out.count("\nok ") == 5


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_demo_says_so_and_leaves_nothing_behind(start_demo, tmp_path, stop):
    demo = start_demo()
    assert any("step 1:" in line for line in demo.stdout)
    assert list(tmp_path.iterdir()) and processes_that_name(tmp_path)
    os.killpg(demo.pid, stop)
    assert (demo.wait(), demo.stderr.read()) == (130, "rl-checkpoint: interrupted\n")


def test_a_missing_model_is_named_in_one_line(start_demo, tmp_path_factory):
    demo = start_demo(HF_HUB_CACHE=str(tmp_path_factory.mktemp("empty-cache")))
    _, errors = demo.communicate()
    (line,) = errors.splitlines()
    assert demo.returncode == 1 and "error: cannot load the model HuggingFaceTB/SmolLM2-135M-Instruct" in line


@pytest.mark.parametrize(
    ("flags", "module", "extra"),
    [
        ([], "torch", "transformers"),
        (["--generate"], "transformers", "transformers"),
        (["--ray"], "ray", "ray"),
        (["--gateway"], "aiohttp", "gateway"),
    ],
)
def test_a_missing_extra_is_named(flags, module, extra, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, module, None)
    assert main(["demo", *flags]) == 1
    out, errors = capsys.readouterr()
    assert not out and f"{module} is not installed" in errors and f"[{extra}]" in errors


@pytest.fixture(scope="module")
def killed_run(tiny_model, tmp_path_factory):
    """The folder and the log of a trainer that was killed."""
    folder = tmp_path_factory.mktemp("killed")
    return folder, training.run_trainer(folder, str(tiny_model), training.KILL_IN_STEP)


@pytest.fixture(scope="module")
def restarted_log(killed_run, tiny_model, tmp_path_factory):
    folder = shutil.copytree(killed_run[0], tmp_path_factory.mktemp("restarted"), dirs_exist_ok=True)
    return training.run_trainer(folder, str(tiny_model), None)


def failed_checks(killed, restarted, capsys):
    with pytest.raises(CheckpointError, match="the demo failed"):
        training.compare(killed, restarted)
    return re.findall(r"^FAILED (.*)", capsys.readouterr().out, re.MULTILINE)


def test_the_demo_fails_if_the_saved_tokens_are_gone(killed_run, tiny_model, tmp_path, capsys):
    folder, killed = killed_run
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    shutil.rmtree(tmp_path / "store" / "batches")
    restarted = training.run_trainer(tmp_path, str(tiny_model), None)
    assert restarted.generated == 4 * STEP_TOKENS
    failed = failed_checks(killed, restarted, capsys)
    assert "no saved token was generated again" in failed
    assert "the answers that were cut went on from their saved tokens" in failed


def kill_between_answers(killed, restarted):
    killed.kill["answers"] = 0


def save_an_unsaved_step(killed, restarted):
    killed.steps[7]["is_saved"] = True


def change_one_token(killed, restarted):
    restarted.steps[7]["answers"][2][5] += 1


def change_the_weights(killed, restarted):
    restarted.steps[8]["weights"] = restarted.steps[7]["weights"]


def learn_nothing(killed, restarted):
    for event in [*killed.steps.values(), *restarted.steps.values()]:
        event["weights"] = "the same"


def continue_no_answer(killed, restarted):
    restarted.continued.clear()


def generate_one_saved_token_again(killed, restarted):
    in_flight = killed.generated - killed.steps[8]["generated"]
    restarted.generated = STEP_TOKENS - (in_flight - killed.kill["unsaved"]) + 1


@pytest.mark.parametrize(
    ("spoil", "claim"),
    [
        (kill_between_answers, "the kill came"),
        (save_an_unsaved_step, "the kill came"),
        (change_one_token, "the same rollouts"),
        (change_the_weights, "the same weights"),
        (learn_nothing, "the same weights"),
        (continue_no_answer, "went on from their saved tokens"),
        (generate_one_saved_token_again, "no saved token"),
    ],
)
def test_each_check_fails_on_its_own_fault(killed_run, restarted_log, spoil, claim, capsys):
    killed, restarted = copy.deepcopy((killed_run[1], restarted_log))
    training.compare(killed, restarted)
    spoil(killed, restarted)
    (failed,) = failed_checks(killed, restarted, capsys)
    assert claim in failed


def test_the_generate_demo_kills_resumes_and_compares(tiny_model, capsys):
    generation.run_demo(str(tiny_model), max_new_tokens=300)
    out = capsys.readouterr().out
    recovered = number(r"tokens recovered +(\d+)", out)
    assert 0 < recovered == number(r"SIGKILL after (\d+)", out) - number(r"tokens lost +(\d+)", out)
    assert recovered + number(r"(\d+) more tokens", out) == number(r"samples, (\d+) tokens", out)
    assert number(r"generated again +(\d+)", out) == 0
    assert "8 of 8 samples" in out


def test_the_gateways_demo_kills_everything_and_replays(tiny_model, capsys):
    gateway.run_demo(str(tiny_model), max_new_tokens=600)
    out = capsys.readouterr().out
    assert re.search(r"tokens recovered +[1-9]", out)
    assert "generated again  0" in out and "4 of 4 answers" in out


def test_the_ray_demo_survives_a_dead_worker_and_a_dead_trainer(tiny_model):
    program = f"from rl_checkpoint.cli.demo.on_ray import run_demo; run_demo({str(tiny_model)!r}, 600)"
    out = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert re.search(r"SIGKILL to worker-1: 4 calls and [1-9]", out) and "SIGKILL to the trainer" in out
    assert "generated again  0" in out and "8 of 8 samples" in out
