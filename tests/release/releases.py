"""What the releases promised. Each TOML file here is one release, and leaves out what it does not add."""

import tomllib
from pathlib import Path

import rl_checkpoint

PACKAGE = Path(rl_checkpoint.__file__).parent
RELEASES = {
    path.stem: tomllib.loads(path.read_text()) for path in sorted(Path(__file__).parent.glob("*.toml"))
}


def listed(*keys):
    """The entries of a list, or the items of a table, from all releases."""
    entries = []
    for section in RELEASES.values():
        for key in keys:
            section = section.get(key, {})
        entries += section.items() if isinstance(section, dict) else section
    assert entries, f"no release lists {'.'.join(keys)}"
    return entries
