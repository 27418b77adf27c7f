"""Checks that optional libraries, such as vLLM, Ray and torch, are recent enough.

An adapter runs the check when it imports its library, so the user is told to upgrade instead of meeting an
obscure error later.
"""

import importlib
import re
from collections.abc import Iterator
from contextlib import contextmanager

OLDEST = {
    "aiohttp": "3.10",
    "obstore": "0.12",
    "pyarrow": "17",
    "ray": "2.51",
    "torch": "2.6",
    "transfer_queue": "0.1.11",
    "transformers": "5.0",
    "trl": "1.21",
    "verl": "0.9.1",
    "vllm": "0.24",
}
"""The lower bounds in pyproject.toml, by module name. A trainer's own pins can override those at install
time, so they are checked again at run time."""


def check(module: str) -> str:
    """Imports a library, and returns its version. Raises `ImportError` if that is too old.

    A development build passes, because one built without its git tags calls itself 0.1.
    """
    version = str(getattr(importlib.import_module(module), "__version__", "dev"))
    if "dev" not in version and _numbers(version) < _numbers(OLDEST[module]):
        raise ImportError(
            f"rl_checkpoint needs {module} {OLDEST[module]} or later, but {version} is installed"
        )
    return version


@contextmanager
def importing(module: str) -> Iterator[None]:
    """Runs `check`, and adds the library's version to any `ImportError` that the block raises."""
    version = check(module)
    try:
        yield
    except ImportError as error:
        raise ImportError(f"rl_checkpoint cannot use {module} {version}: {error}") from error


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]
