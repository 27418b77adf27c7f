import json

import pytest

from rl_checkpoint import Checkpointer
from rl_checkpoint.cli.main import main
from rl_checkpoint.sinks import open_folder


@pytest.fixture
def store(url):
    with Checkpointer(url) as run:
        capture = run.capture("worker")
        capture.begin("kept", [1])
        run.save(1, [capture], state={"model": bytes(3 << 20)})
        capture.begin("unsaved", [2])
        capture.cut()
    return url


def test_the_commands_that_look_inside(store, tmp_path, capsys):
    Checkpointer(store).close()
    assert main(["gc", store, "--delete", "--json"]) == 0
    assert len(json.loads(capsys.readouterr().out)["garbage"]) == 1
    for command in (["ls"], ["show"], ["verify"], ["export", "--out", str(tmp_path / "out.jsonl")]):
        assert main([*command, store]) == 0
        assert main([*command, f"{store}-typo"]) == 2
    assert main(["verify", "s3://no-such-bucket/run"]) == 3
    folder = open_folder(store).child("state")
    (name,) = folder.names()
    truncated = folder.get(name)[:-1]
    folder.delete([name])
    folder.put(name, [truncated])
    assert main(["verify", store]) == 1
    folder.delete([name])
    assert main(["verify", store]) == 1
    assert f"{name}: state 'model' is missing" in capsys.readouterr().out
