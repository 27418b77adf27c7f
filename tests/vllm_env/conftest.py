import os
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from doomed_trainer import STOP_SPAN
from vllm_setup import ENVIRONMENT, PROMPTS, TOKENS, assert_same, load_tokenizer

from rl_checkpoint import Checkpointer


@pytest.fixture(scope="session")
def tokenizer():
    return load_tokenizer()


@pytest.fixture(scope="session")
def spawn():
    """`with spawn(arguments)` runs Python in a process group of its own, and kills the group at the end."""

    @contextmanager
    def run(*arguments, **variables):
        environment = os.environ | ENVIRONMENT | {"PYTHONPATH": str(Path(__file__).parents[1])} | variables
        process = subprocess.Popen([sys.executable, *arguments], env=environment, start_new_session=True)
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    return run


class Killed:
    """What a trainer left that was killed with all 64 calls half done, and its uninterrupted run."""

    def __init__(self, folder):
        self.folder = folder
        self.whole, self.saved = (self.read(name) for name in ("whole", "killed"))
        assert self.saved.keys() == PROMPTS.keys()
        for call_id, prefix in self.saved.items():
            assert prefix.finish_reason is None and STOP_SPAN.start < len(prefix.token_ids) < STOP_SPAN.stop
            end = (STOP_SPAN.stop, "stop") if call_id.startswith("stop") else (TOKENS, "length")
            assert (len(self.whole[call_id].token_ids), self.whole[call_id].finish_reason) == end

    def read(self, name):
        with Checkpointer(self.folder / name, read_only=True) as run:
            return dict(run.restore().prefixes)

    def reopen(self, name):
        return Checkpointer(shutil.copytree(self.folder / "killed", self.folder / name))

    def check(self, capture, setting):
        """Returns how many calls it compared."""
        call_ids = [call_id for call_id in PROMPTS if call_id.startswith(setting)]
        for call_id in call_ids:
            prefix, saved = capture.prefix(call_id), self.saved[call_id]
            assert_same(prefix, self.whole[call_id])
            assert prefix.logprobs.tobytes().startswith(saved.logprobs.tobytes())
            assert prefix.metadata == {}
        return len(call_ids)

    @property
    def tokens_left(self):
        return sum(len(self.whole[name].token_ids) - len(self.saved[name].token_ids) for name in PROMPTS)


@pytest.fixture(scope="session")
def killed(tmp_path_factory, spawn):
    folder = tmp_path_factory.mktemp("killed")
    with spawn(Path(__file__).with_name("doomed_trainer.py"), folder) as trainer:
        assert trainer.wait() == -signal.SIGKILL
    return Killed(folder)
