import pytest

from rl_checkpoint.cluster.sink import RaySink
from rl_checkpoint.testing import SinkConformance


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("backing")


@pytest.fixture(scope="module")
def shared(cluster, folder):
    with RaySink(folder, units=2) as sink:
        yield sink


@pytest.fixture
def sink(shared):
    shared.delete(shared.keys())
    return shared


class TestRaySink(SinkConformance):
    @pytest.fixture(autouse=True)
    def _use(self, shared):
        self.sink = shared

    def make_sink(self, tmp_path):
        self.sink.delete(self.sink.keys())
        return self.sink
