"""Starts a Ray cluster on this machine that contacts no other host, for demos, tests and benchmarks.

By default, Ray listens on the host's outward address. It also queries the clouds' metadata addresses to learn
where it runs, even with usage reports off. It skips those queries if it finds an autoscaler's config file in
HOME, so its processes get a scratch HOME with such a file.
"""

import logging
import os
import site
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import ray
from ray._private import ray_constants
from ray.cluster_utils import Cluster

from rl_checkpoint.errors import InvalidValueError
from rl_checkpoint.runtime import checks

_OBJECT_STORE_BYTES = 2**30


@contextmanager
def local_cluster(nodes: int = 1, *, cpus: int = 8) -> Iterator[Cluster]:
    """Starts a Ray cluster on loopback, and connects this process to it until the `with` block ends.

    The cluster sends no usage reports and makes no cloud metadata look-ups. Its processes have a scratch
    folder as HOME. Within the block, RAY_ADDRESS is set, so that child processes can join with `ray.init()`.

    Args:
        nodes: How many Ray nodes to start.
        cpus: How many logical CPUs each node offers.

    Yields:
        Ray's `Cluster` object, with which nodes can be added and removed.

    Raises:
        ValueError: An argument is invalid, or this process is already connected to a Ray cluster.
    """
    nodes = checks.whole_number("nodes", nodes, minimum=1)
    cpus = checks.whole_number("cpus", cpus)
    if ray.is_initialized():
        raise InvalidValueError("this process is already connected to a Ray cluster")
    own_home = os.path.expanduser("~")
    with ExitStack() as stack:
        home = stack.enter_context(tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True))
        Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")
        stack.enter_context(mock.patch.dict(os.environ, _environment(home)))
        stack.enter_context(mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False))
        cluster = Cluster()
        stack.callback(cluster.shutdown)
        stack.callback(ray.shutdown)
        for _ in range(nodes):
            cluster.add_node(num_cpus=cpus, object_store_memory=_OBJECT_STORE_BYTES, include_dashboard=False)
        # HOME is put back in this process, or a store under ~ would be deleted with the scratch folder.
        os.environ["HOME"] = own_home
        if (token := Path(home, ".ray/auth_token")).exists():
            os.environ["RAY_AUTH_TOKEN_PATH"] = str(token)
        os.environ["RAY_ADDRESS"] = cluster.address
        ray.init(logging_level=logging.ERROR)
        yield cluster


def _environment(home: str) -> dict[str, str]:
    return {
        "HOME": home,
        "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"),
        "PYTHONUSERBASE": site.getuserbase(),
        # Without a folder of its own, a plain ray.init() elsewhere on the machine could find this cluster.
        "RAY_TMPDIR": home,
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_enable_worker_prestart": "0",
        "RAY_prestart_worker_first_driver": "0",
    }
