"""A Ray cluster on this machine, for demos, tests and benchmarks.

Left alone, Ray takes the host's outward address, and asks cloud metadata addresses who hosts it even
with usage reports off. It does not ask if it finds an autoscaler's file in HOME.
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
    """Start Ray on loopback, with no usage reports or metadata look-ups, and connect to it until the end.

    Each node offers `cpus` logical CPUs. Ray's own processes have a scratch folder as HOME. Meanwhile,
    RAY_ADDRESS lets child processes join with `ray.init()`.
    """
    nodes, cpus = checks.whole_number("nodes", nodes, minimum=1), checks.whole_number("cpus", cpus)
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
        os.environ["HOME"] = own_home  # Else a store under ~ would go with the scratch folder.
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
        "RAY_TMPDIR": home,  # Else a plain ray.init() elsewhere on the machine could find this cluster.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_enable_worker_prestart": "0",
        "RAY_prestart_worker_first_driver": "0",
    }
