from rl_checkpoint import open_sink
from rl_checkpoint.testing import SinkConformance


class TestMemory(SinkConformance):
    def make_sink(self, tmp_path):
        return open_sink("memory://")


class TestDirectory(SinkConformance):
    def make_sink(self, tmp_path):
        return open_sink(tmp_path)
