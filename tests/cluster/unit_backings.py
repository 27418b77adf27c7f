"""Backings that misbehave inside a storage unit. Files in `signals` steer them."""

import os
import signal
import time

import ray

from rl_checkpoint.sinks import directory
from rl_checkpoint.sinks.base import FolderSink
from rl_checkpoint.sinks.directory import DirectoryFolder


class Steered(FolderSink):
    def __init__(self, path, signals):
        super().__init__(DirectoryFolder(str(path)))
        self.signals = signals

    def put(self, batch):
        if (self.signals / "full").exists():
            raise OSError(28, "No space left on device")
        if (self.signals / "hold").exists():
            (self.signals / f"held-{batch.key}").touch()
            while (self.signals / "hold").exists():
                time.sleep(0.01)
        if (self.signals / "die-before-rename").exists():
            (self.signals / "die-before-rename").unlink()
            os.rename = lambda *paths: os.kill(os.getpid(), signal.SIGKILL)
        super().put(batch)

    def __setstate__(self, state):
        self.__dict__ = state
        sync = getattr(directory._sync, "real", directory._sync)

        def noted(path):
            sync(path)
            (self.signals / f"synced-{os.getpid()}").touch()

        noted.real, directory._sync = sync, noted


def _on_this_node(path):
    folder = DirectoryFolder(f"{path}/{ray.get_runtime_context().get_node_id()}")
    folder.durable = False
    return FolderSink(folder)


class NodeLocal(FolderSink):
    """A path that is another directory on each node, and not durable."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return _on_this_node, (self.path,)
