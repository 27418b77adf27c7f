import json

import pytest
import torch
from workload import grow

from rl_checkpoint import Checkpointer
from rl_checkpoint.cli.main import main
from rl_checkpoint.store import history
from rl_checkpoint.testing import ManualClock


class Calendar(ManualClock):
    def unix_time(self):
        return 1_700_000_000 + self.now()


@pytest.fixture
def store(tmp_path):
    clock = Calendar()
    with Checkpointer(tmp_path / "store", clock=clock) as run:
        capture, dead = run.capture("worker"), run.capture("dead\x1b")
        run.restore([capture, dead])
        grow(dead, "a", 10)
        for step in (1, 2, 3):
            state = {"cursor": {"at": 8, "seen": (1, 2)}, "model": {"w": torch.zeros(2, 3)}}
            run.save(step, [capture, dead], state=state, policy_version=step)
        run.recover("dead\x1b", [capture], calls=["a"])
        clock.advance(100)
        for version, count in ((3, 2_000), (4, 30)):
            grow(capture, "a", count, policy_version=version)
            capture.cut()
    clock.advance(42)
    with Checkpointer(tmp_path / "store", clock=clock) as run:
        run.restore([run.capture("worker")])
    return str(tmp_path / "store")


def test_it_tells_what_each_restart_kept_and_lost(store, capsys):
    assert main(["history", store]) == 0
    assert [line[21:] for line in capsys.readouterr().out.splitlines()] == [
        "started",
        "3 saves, the last of step 3: 1 call with 10 generated tokens",
        r"recovered dead\x1b: 1 call with 10 generated tokens",
        "restarted at step 3 after 42.0 s: 10 tokens restored, 2,000 rolled forward, "
        "30 discarded (30: newer weights)",
    ]
    assert main(["history", store, "--json"]) == 0
    last = json.loads(capsys.readouterr().out)["events"][-1]
    assert (last["event"], last["discarded"], round(last["downtime"])) == ("start", {"newer weights": 30}, 42)


@pytest.mark.parametrize(("name", "start"), [("new/a.png", b"\x89PNG"), ("a.SVG", b"<?xml"), ("a.txt", None)])
def test_it_draws_them(store, tmp_path, name, start):
    status = main(["history", store, "--plot", str(tmp_path / name)])
    assert (
        (tmp_path / name).read_bytes().startswith(start)
        if start
        else status and not (tmp_path / name).exists()
    )


def test_the_history_is_bounded_and_saves_push_out_no_start(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(history, "HISTORY_EVENTS", 3)
    for life in range(2):
        with Checkpointer(tmp_path) as run:
            run.restore()
            for step in range(5):
                run.save(5 * life + step)
    next((tmp_path / "history").glob("*start")).write_bytes(b"damaged")
    assert main(["history", str(tmp_path), "--json"]) == 0
    events = json.loads(capsys.readouterr().out)["events"]
    assert [event["event"] for event in events] == ["start", "save", "save", "save"]
    assert [event["step"] for event in events[1:]] == [7, 8, 9]


def test_show_prints_plain_state_and_describes_the_rest(store, capsys):
    assert main(["show", store, "--state", "cursor"]) == 0
    assert capsys.readouterr().out.splitlines()[1:] == ['cursor: {"at": 8, "seen": [1, 2]}']
    assert main(["show", store, "--json", "--state"]) == 0
    assert json.loads(capsys.readouterr().out)["state"]["model"] == {"w": "<torch.float32 [2, 3]>"}
    assert main(["show", store, "--state", "typo"]) == 1 and "'cursor', 'model'" in capsys.readouterr().err
