"""A pool is killed at random moments. The order of its log, and no clock, says what it may have lost."""

import os
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
from killed_trainer import BATCH
from lives import read_log

from rl_checkpoint import Checkpointer
from rl_checkpoint.store.history import read_history
from rl_checkpoint.store.layout import Store


def check_tokens(life, step, restored):
    """Every token of the saved weights that came before a pass that landed is back. Returns how many.

    After a third death on one step, the groups start over with new ids. Their earlier calls are not owed.
    """
    landed = {line[1] for line in life if line[0] == "landed"}
    generation = max((line[1] for line in life if line[0] == "start over"), default=0)
    owed, unsaved = {}, {}
    for kind, *fields in life:
        if kind == "tokens":
            worker, call_id, _, length, version = fields
            group, its_generation = map(int, re.match(r"(\d+)(?:-(\d+))?", call_id).groups(0))
            if version <= step and group >= BATCH * step and its_generation >= generation:
                unsaved.setdefault(worker, {})[call_id] = length
        elif kind == "life":
            unsaved.clear()
        elif kind == "pass" and fields[0] in landed:
            owed |= unsaved.pop(fields[1], {})
    assert {
        one: (restored.get(one), length) for one, length in owed.items() if restored.get(one, 0) < length
    } == {}
    return len(owed)


def test_only_the_calls_from_before_a_start_over_are_excused():
    tokens = [["tokens", "worker", call_id, 0, 5, 7] for call_id in ("15/0", "15-2/0")]
    life = [*tokens, ["pass", 1, "worker"], ["landed", 1]]
    assert check_tokens([*life, ["start over", 2]], 7, {"15-2/0": 5}) == 1
    with pytest.raises(AssertionError):
        check_tokens([*life, ["start over", 2]], 7, {"15/0": 5})
    with pytest.raises(AssertionError):
        check_tokens(life, 7, {"15-2/0": 5})


@pytest.mark.slow
@pytest.mark.soak
def test_a_kill_costs_one_interval_and_repeats_no_tool_call_blindly(tmp_path, rounds):
    kills, script = rounds(30, 200), Path(__file__).with_name("killed_trainer.py")
    path = os.pathsep.join(sys.path)
    subprocess.run(
        [sys.executable, script, tmp_path, str(kills)], env=os.environ | {"PYTHONPATH": path}, check=True
    )
    life, tools, seen = [], {}, Counter()
    for line in read_log(tmp_path / "log"):
        if line[0] == "restored":
            _, step, restored = line
            seen["calls owed"] += check_tokens(life, step, restored)
            seen["lost steps"] += any(one[0] == "tokens" and one[-1] > step for one in life)
            life, tools = [], {name: call for name, call in tools.items() if call[-1] <= step}
        elif line[0] == "tool":
            _, call_id, turn, *call = line
            seen["tool calls"] += 1
            seen["repeats"] += (call_id, turn) in tools
            assert tools.setdefault((call_id, turn), call)[:2] == call[:2]
        else:
            life.append(line)
    with Checkpointer(tmp_path / "store", read_only=True) as reader:
        last = reader.restore()
    assert last.state["trained"] == list(range(BATCH * last.step))
    seen["tokens caught up with"] = sum(
        event["tokens"] for event in read_history(Store(tmp_path / "store")) if event["event"] == "catch_up"
    )
    assert min(seen.values()) > 0, seen
    print(f"{kills} kills, {last.step} steps: {dict(seen)}")
