import os
from pathlib import Path

import pytest

from rl_checkpoint.cluster import local_cluster


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "cluster" in item.fixturenames:
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="package")
def cluster():
    """Two nodes, shared by this folder's tests. Their workers can import the tests' modules."""
    here = Path(__file__).parent
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", f"{here}{os.pathsep}{here.parent}", prepend=os.pathsep)
        with local_cluster(nodes=2, cpus=16) as started:
            yield started
