import os
from pathlib import Path

import pytest

from rl_checkpoint.cluster import local_cluster


@pytest.fixture(scope="session")
def cluster():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)
        with local_cluster(cpus=16) as started:
            yield started


@pytest.fixture(scope="session")
def servers(cluster):
    from stand_in import Servers

    return Servers()
