"""The names that releases have documented."""

import tomllib
from pathlib import Path

import rl_checkpoint

PACKAGE = Path(rl_checkpoint.__file__).parent
DOCUMENTED = tomllib.loads(Path(__file__).with_name("documented.toml").read_text())


def listed(*keys):
    """The entries of a list, or the items of a table."""
    section = DOCUMENTED
    for key in keys:
        section = section[key]
    return list(section.items() if isinstance(section, dict) else section)
