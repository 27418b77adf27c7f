import os
import signal
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
# A shell starts a background job with Ctrl-C ignored, and the tests send it.
signal.signal(signal.SIGINT, signal.default_int_handler)
os.environ["RL_CHECKPOINT_PROFILE"] = "generic"  # A developer's own profile must not change the tests.
os.environ["RAY_SCHEDULER_EVENTS"] = "0"  # Ray would print them into the output of whichever test runs then.


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return failed_if_skipped_in_ci((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return failed_if_skipped_in_ci((yield))


def failed_if_skipped_in_ci(report):
    if report.skipped and os.environ.get("CI"):
        report.outcome = "failed"
        report.longrepr = f"nothing may be skipped in CI: {report.longrepr}"
    return report


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "cluster" in item.fixturenames:
            item.add_marker(pytest.mark.slow)


def pytest_addoption(parser):
    parser.addoption("--soak", action="store_true", help="run the long versions of the tests marked soak")


@pytest.fixture
def rounds(request):
    """`rounds(quick, long)` picks how much a test does."""
    return lambda quick, long: long if request.config.getoption("soak") else quick


@pytest.fixture(scope="session")
def cluster():
    """Two nodes whose workers can import the tests' modules. A process can join only one Ray cluster."""
    from rl_checkpoint.cluster import local_cluster

    here = Path(__file__).parent
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", f"{here / 'cluster'}{os.pathsep}{here}", prepend=os.pathsep)
        with local_cluster(nodes=2, cpus=16) as started:
            yield started


@pytest.fixture(scope="module")
def one_thread():
    """On a small model, more threads only wait for each other."""
    import torch

    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)
