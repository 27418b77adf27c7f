import os
import shutil
import signal
from pathlib import Path

import pytest
import real_engines
from doomed_trainer import STOP_SPAN
from vllm_setup import PROMPTS, TOKENS, assert_same, load_tokenizer

from rl_checkpoint import Checkpointer

os.environ.update(real_engines.VLLM_ON_THE_CPU, VLLM_USE_V2_MODEL_RUNNER="0")


@pytest.fixture(scope="session")
def tokenizer():
    return load_tokenizer()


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
def killed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("killed")
    with real_engines.python(Path(__file__).with_name("doomed_trainer.py"), folder) as trainer:
        assert trainer.wait() == -signal.SIGKILL
    return Killed(folder)
