"""Trains a sharded model, and can be killed at any moment: torchrun --nproc-per-node 2 fsdp.py FOLDER [STEPS]

torch.distributed.checkpoint holds the weights. Rank 0's store holds the step, the cursor, the calls, and the
name of the weights' folder. Its commit comes last, so it alone decides which weights a restart loads.
"""

import shutil
import sys
import uuid
from contextlib import nullcontext
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from rl_checkpoint import Checkpointer
from rl_checkpoint.site import Preemption

SAVE_EVERY = 4
LENGTH = 3


def from_rank_0(value):
    dist.broadcast_object_list(box := [value])
    return box[0]


def sharded_state(model, optimizer):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


def save(folder, run, capture, model, optimizer, step, cursor, timeout):
    # A new name each time, so that a kill never leaves the committed weights half overwritten.
    name = from_rank_0(f"{step}-{uuid.uuid4().hex}")
    dcp.save(sharded_state(model, optimizer), checkpoint_id=folder / "weights" / name)
    if run:
        # Listed before the commit, these cannot be the weights of a job that has since taken the store.
        others = [other for other in (folder / "weights").iterdir() if other.name != name]
        run.save(step, [capture], state={"cursor": cursor, "weights": name}, timeout=timeout)
        for other in others:
            shutil.rmtree(other, ignore_errors=True)
    dist.barrier()  # A launcher ends every rank once one has left.


def restore(folder, run, capture, model, optimizer):
    last = run and run.restore([capture])
    step, state = from_rank_0((last.step, last.state) if last else (0, {"cursor": 0}))
    # This gives a new optimizer its state, by an empty step. So every run must do it first, resumed or not.
    loaded = sharded_state(model, optimizer)
    if "weights" in state:
        dcp.load(loaded, checkpoint_id=folder / "weights" / state["weights"])
        set_state_dict(
            model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"]
        )
    return step, state["cursor"]


def roll_out(capture, cursor):
    """Stands in for an engine: it draws one prompt, and gives each call a token. Returns those that end."""
    capture.begin(str(cursor), [cursor], max_new_tokens=LENGTH)
    finished = []
    for call in map(capture.prefix, capture.calls()):
        capture.append(call.call_id, [int(call.call_id) + len(call.token_ids)], [-1.0])
        if call.remaining == 1:
            finished.append(capture.prefix(call.call_id).token_ids.tolist())
            capture.release(call.call_id)
    return finished


def train_step(model, optimizer, rollouts):
    for tokens in rollouts:
        (model(torch.tensor(tokens, dtype=torch.float32) + dist.get_rank()) - 1).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def main(folder, steps):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    torch.manual_seed(0)
    model = fully_shard(torch.nn.Linear(LENGTH, 8), mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    store = Checkpointer(folder / "store", keep=1) if dist.get_rank() == 0 else nullcontext()
    with store as run, Preemption() as preemption:
        capture = run and run.capture("rollouts")
        step, cursor = restore(folder, run, capture, model, optimizer)
        while step < steps:
            train_step(model, optimizer, from_rank_0(run and roll_out(capture, cursor)))
            step, cursor = step + 1, cursor + 1
            stopping = preemption.agree()
            if stopping or step % SAVE_EVERY == 0 or step == steps:
                save(folder, run, capture, model, optimizer, step, cursor, preemption.timeout)
            if stopping:
                print(
                    f"rank {dist.get_rank()} stopped at step {step}: {preemption.reason}\n",
                    end="",
                    flush=True,
                )
                return
    weights = model.weight.full_tensor().tolist()
    if run:
        print(f"weights after {step} steps: {weights}")


if __name__ == "__main__":
    dist.init_process_group("gloo")
    main(Path(sys.argv[1]), int(sys.argv[2]) if len(sys.argv) > 2 else 100)
    dist.destroy_process_group()
