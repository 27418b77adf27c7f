"""The GRPO example's real shell, in a job that gets SIGKILL. `make test-sandbox` has the example itself."""

import json
import os
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
from manual import ROOT
from scripted import ScriptedWorker

from rl_checkpoint import Checkpointer, SaveConfig
from rl_checkpoint.rollouts import RolloutPool

KILLS = [("1/0", 0), ("3/1", 1), ("4/0", 2)]
"""The episodes in which the job dies, each after that turn's command."""


async def play(kind, folder, episode, task):
    async with episode.environment(kind) as shell:
        await shell.run(f"mkdir notes && cd notes && export THING=task{task}")
        for number in range(3):
            turn = await episode.generate([task])
            await shell.run(f'echo {sum(turn.token_ids)} >> "$THING.txt"')
            mark = folder / f"killed-{episode.id.replace('/', '-')}"
            if (episode.id, number) in KILLS and not mark.exists():
                mark.touch()
                await episode.worker.capture.acut()
                os.kill(os.getpid(), signal.SIGKILL)
        return await shell.files()


def train(folder, way):
    import shell_task

    its_play = partial(play, shell_task.KINDS[way], folder)
    with (
        Checkpointer(folder / "store", config=SaveConfig(stream_every=0.05)) as run,
        RolloutPool(run, [ScriptedWorker], its_play, range(6), samples=2) as pool,
    ):
        log = pool.state.get("log", [])
        pool.update_weights(len(log), len(log))
        while groups := pool.take(1):
            turns = [
                [sum(prefix.token_ids[entry["start"] : entry["end"]].tolist()) for entry in turns_of(prefix)]
                for prefix in groups[0].prefixes
            ]
            log.append([groups[0].results, turns])
            pool.update_weights(len(log), len(log))
            if len(log) % 2 == 0:
                pool.save(len(log), {"log": log})
    (folder / "log").write_text(json.dumps(log))


def turns_of(prefix):
    entries = [entry for entry in prefix.metadata.values() if isinstance(entry, dict) and "end" in entry]
    return sorted(entries, key=lambda entry: entry["start"])


@pytest.mark.slow
@pytest.mark.parametrize("way", ["rebuild", "snapshot"])
def test_each_file_has_each_turn_once_and_no_sandbox_is_left(tmp_path, way):
    (sandboxes := tmp_path / "sandboxes").mkdir()
    path = os.pathsep.join([*sys.path, str(ROOT / "docs/examples")])
    environment = os.environ | {"PYTHONPATH": path, "TMPDIR": str(sandboxes)}
    run = partial(subprocess.call, [sys.executable, __file__, tmp_path, way], env=environment)
    for _ in KILLS:
        assert run() == -signal.SIGKILL and os.listdir(sandboxes)
    assert run() == 0 and not os.listdir(sandboxes)
    log = json.loads((tmp_path / "log").read_text())
    assert len(log) == 6
    for task, (files, turns) in enumerate(log):
        assert files == [{f"notes/task{task}.txt": "".join(f"{total}\n" for total in sums)} for sums in turns]


if __name__ == "__main__":
    train(Path(sys.argv[1]), sys.argv[2])
