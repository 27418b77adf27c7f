"""Prepares Ray's workers, in which slime's rollout manager and engines run."""

import sys

if any(argument.endswith("default_worker.py") for argument in sys.orig_argv):
    import slime_on_cpu  # noqa: F401
