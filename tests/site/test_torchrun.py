"""The FSDP recipe and the Slurm script, on two ranks under real torchrun. Slurm's commands are stand-ins."""

import os
import re
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from rl_checkpoint import Checkpointer

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[2] / "docs/examples"
# It runs the recipe, with `action` before the step or the commit that is named.
HOOKED = """
import os, signal, sys, time
from pathlib import Path
sys.path.insert(0, {examples!r})
import fsdp
from rl_checkpoint import Checkpointer
from rl_checkpoint.site import Preemption
from rl_checkpoint.site.schedulers import TimeLimit

def before(owner, name, number, action):
    inner, calls = getattr(owner, name), []
    def hooked(*arguments, **options):
        calls.append(1)
        if len(calls) == number:
            action(*arguments)
        return inner(*arguments, **options)
    setattr(owner, name, hooked)

def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)

def signal_the_job(preemption):
    if is_first:
        print("signal now", flush=True)
    while not preemption.requested:
        time.sleep(0.01)

def reach_the_limit(preemption):
    if not is_first:
        preemption._limit.close()
        preemption._limit = TimeLimit(None)
        preemption._limit.ends_at = time.monotonic() + 20

fsdp.dist.init_process_group("gloo")
is_first = fsdp.dist.get_rank() == 0
{hook}
fsdp.main(Path("run"), 12)
fsdp.dist.destroy_process_group()
"""


def torchrun(*script):
    with socket.create_server(("127.0.0.1", 0)) as free:
        place = ["--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}"]
    return [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *place, *map(str, script)]


def job(folder, hook, send=None):
    """Runs the recipe in the Slurm script. Returns its output, and whether it asked for a requeue."""
    (folder / "hooked.py").write_text(HOOKED.format(examples=str(EXAMPLES), hook=hook))
    (folder / "scontrol").write_text('#!/bin/sh\n[ "$1" = requeue ] && echo "requeued $2"\n')
    (folder / "squeue").write_text("#!/bin/sh\necho UNLIMITED\n")
    for name in ("scontrol", "squeue"):
        (folder / name).chmod(0o755)
    environment = os.environ | {"PATH": f"{folder}:{os.environ['PATH']}", "SLURM_JOB_ID": "7"}
    command = ["bash", EXAMPLES / "slurm.sh", *torchrun("hooked.py")]
    with subprocess.Popen(
        command, cwd=folder, env=environment, stdout=subprocess.PIPE, text=True, start_new_session=True
    ) as script:
        try:
            if send:
                assert script.stdout.readline() == "signal now\n"
                send(script.pid)
            output = script.stdout.read()
        except BaseException:
            with suppress(ProcessLookupError):
                os.killpg(script.pid, signal.SIGTERM)
            raise
    return output, "requeued 7" in output


def saved_step(folder):
    return Checkpointer(folder / "run/store", read_only=True).restore().step


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    output = subprocess.check_output(
        torchrun(EXAMPLES / "fsdp.py", tmp_path_factory.mktemp("run"), 12), text=True
    )
    assert output.startswith("weights after 12 steps")
    return output


def test_kills_on_either_side_of_the_commit_change_no_weight(tmp_path, uninterrupted):
    assert job(tmp_path, "before(Checkpointer, 'save', 2, die)") == ("", False)
    assert saved_step(tmp_path) == 4 and len(os.listdir(tmp_path / "run/weights")) == 2
    assert job(tmp_path, "before(fsdp.shutil, 'rmtree', 1, die)") == ("", False)
    assert saved_step(tmp_path) == 8 and len(os.listdir(tmp_path / "run/weights")) == 3
    assert job(tmp_path, "") == (uninterrupted, False)
    assert len(os.listdir(tmp_path / "run/weights")) == 1


def test_a_stop_before_the_optimizers_first_step_changes_no_weight(tmp_path, uninterrupted):
    assert job(tmp_path, "before(Preemption, 'agree', 2, reach_the_limit)")[1] and saved_step(tmp_path) == 2
    assert job(tmp_path, "") == (uninterrupted, False)


def test_a_job_spares_weights_that_appear_after_its_commit(tmp_path):
    later = (
        "lambda *a, save=Checkpointer.save, **k: (save(*a, **k), a[1] == 12 and os.mkdir('run/weights/new'))"
    )
    job(tmp_path, f"Checkpointer.save = {later}")
    assert (tmp_path / "run/weights/new").exists()


@pytest.mark.parametrize(
    ("action", "send", "reason", "is_requeued"),
    [
        ("signal_the_job", lambda script: os.kill(script, signal.SIGUSR1), "SIGUSR1", True),
        ("signal_the_job", lambda script: os.killpg(script, signal.SIGTERM), "SIGTERM", False),
        ("reach_the_limit", None, "time limit", True),
    ],
    ids=["the warning", "scancel", "one rank sees the limit"],
)
def test_both_ranks_stop_at_one_step_and_save_it(tmp_path, action, send, reason, is_requeued):
    output, requeued = job(tmp_path, f"before(Preemption, 'agree', 6, {action})", send)
    assert sorted(re.findall(r"rank .*", output)) == [f"rank {n} stopped at step 6: {reason}" for n in (0, 1)]
    assert (saved_step(tmp_path), requeued) == (6, is_requeued)


SHARDED = """
import io, torch, torch.distributed as dist, pytest
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from rl_checkpoint import CheckpointError, Checkpointer
from rl_checkpoint.store import state_torch

dist.init_process_group("gloo")
model = fully_shard(torch.nn.Linear(3, 8), mesh=init_device_mesh("cpu", (2,)))
with Checkpointer(f"store-{dist.get_rank()}") as run:
    with pytest.raises(CheckpointError, match="holds a sharded DTensor.*torch.distributed.checkpoint"):
        run.save(1, state={"model": model.state_dict()})
    assert run.steps() == []
    run.save(1, state={"weight": model.weight.full_tensor().detach()})
    assert run.restore().state["weight"].shape == (8, 3)

# Release 0.1.0 stored what `torch.save` makes of rank 0's shards.
torch.save(model.state_dict(), file := io.BytesIO())
dist.broadcast_object_list(stored := [file.getvalue()])
if dist.get_rank() == 0:
    loaded = state_torch.load("model", io.BytesIO(stored[0]))
    assert loaded["weight"].to_local().equal(model.weight.to_local())
else:
    with pytest.raises(CheckpointError, match="only rank 0's shard of a DTensor, and this is rank 1"):
        state_torch.load("model", io.BytesIO(stored[0]))
dist.destroy_process_group()
"""


def test_a_sharded_state_is_refused_by_name(tmp_path):
    (tmp_path / "sharded.py").write_text(SHARDED)
    assert subprocess.run(torchrun("sharded.py"), cwd=tmp_path).returncode == 0
