"""Site profiles: a cluster's settings, and the rules that choose which profile file applies.

A profile is a TOML file with no tables. `Checkpointer`, `Preemption` and the commands read it wherever they
are given no value of their own.
"""

import difflib
import logging
import math
import os
import re
import socket
import tomllib
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from rl_checkpoint.config import SaveConfig, config_or_default
from rl_checkpoint.errors import InvalidTypeError, InvalidValueError
from rl_checkpoint.runtime import checks

log = logging.getLogger("rl_checkpoint")

SCHEDULERS = ("auto", "none", "slurm", "flux", "lsf", "kubernetes")
THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")

_GENERIC = "generic"
_PROFILE_VARIABLE = "RL_CHECKPOINT_PROFILE"
_PATH_VARIABLE = "RL_CHECKPOINT_PROFILE_PATH"
_SHIPPED_FOLDER = Path(__file__).with_name("profiles")
# Windows' Notepad adds ".txt" to a file's name, and Explorer then hides that ending.
_SUFFIX = re.compile(r"\.toml(\.txt)?\Z", re.IGNORECASE)
_SITE_KEYS = ("measured", "scheduler", "cores", "grace_seconds", "threads", "writers")
_SAVE_KEYS = tuple(setting.name for setting in fields(SaveConfig))

_MAX_CHARACTERS = 2**20


def usable_cores() -> int:
    """Returns how many cores this process may run on, which a scheduler may have limited."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@dataclass(frozen=True, kw_only=True)
class Profile:
    """The settings that differ between clusters. Creating or loading a profile has no side effects.

    Args:
        name: The profile's name, which is its file's name without the ending.
        measured: Whether the values come from measurements at the site.
        scheduler: "slurm", "flux", "lsf", "kubernetes" or "none". "auto" finds it from the job's environment.
        cores: The cores in a node. The default is the number that this process may use.
        grace_seconds: The time from the scheduler's warning to its kill.
        threads: The BLAS and OpenMP threads in each worker process, or None to leave them alone. They take
            effect through `environment`.
        writers: The number of saving processes on a node beyond which the storage got no faster. This is only
            advice.
        config: The settings of the save loop.
        path: The file that the profile was read from. `load_profile` sets this and the next two.
        reason: Why this profile applies, in words.
        from_file: The keys that the file sets. The others have their defaults.

    Raises:
        ValueError: The scheduler is unknown, a count is below 1, or `grace_seconds` is not finite and
            above zero.
        TypeError: A setting has the wrong type.
    """

    name: str = _GENERIC
    measured: bool = False
    scheduler: str = "auto"
    cores: int = field(default_factory=usable_cores)
    grace_seconds: float = 30.0
    threads: int | None = None
    writers: int | None = None
    config: SaveConfig = field(default_factory=SaveConfig)
    path: Path | None = field(default=None, compare=False)
    reason: str = field(default="it was given as an argument", compare=False)
    from_file: frozenset[str] = field(default=frozenset(), compare=False, repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.measured, bool):
            raise InvalidTypeError(f"measured must be true or false, not {checks.shown(self.measured)}")
        scheduler = checks.name("scheduler", self.scheduler).strip().lower()
        if scheduler not in SCHEDULERS:
            raise InvalidValueError(_unknown_name_message("scheduler", self.scheduler, SCHEDULERS))
        grace = checks.seconds("grace_seconds", self.grace_seconds)
        if grace in (0, math.inf):
            raise InvalidValueError(f"grace_seconds must be finite and above zero, not {self.grace_seconds}")
        checked = {"scheduler": scheduler, "grace_seconds": grace, "config": config_or_default(self.config)}
        for key in ("cores", "threads", "writers"):
            if key == "cores" or getattr(self, key) is not None:
                checked[key] = checks.whole_number(key, getattr(self, key), minimum=1)
        for key, value in checked.items():
            object.__setattr__(self, key, value)  # The class is frozen.

    @property
    def environment(self) -> dict[str, str]:
        """The environment variables that pin `threads`. Set them before NumPy or torch is imported."""
        return {} if self.threads is None else dict.fromkeys(THREAD_VARIABLES, str(self.threads))


ProfileChoice = Profile | str | os.PathLike[str] | None


def settings_of(profile: Profile) -> dict[str, Any]:
    """Returns every key that a profile's file may set, with its value in this profile."""
    return {key: getattr(profile, key) for key in _SITE_KEYS} | asdict(profile.config)


def site_of(host: str | None = None) -> str:
    """Returns the name of a host's profile: its name in lower case, without its domain and its digits.

    `host` defaults to this machine's name.
    """
    host = socket.gethostname() if host is None else host
    return re.sub("[0-9]", "", host.strip().partition(".")[0].lower())


def load_profile(profile: ProfileChoice = None, *, host: str | None = None) -> Profile:
    """Loads a site's profile.

    A name stands for `NAME.toml` in the folders of `RL_CHECKPOINT_PROFILE_PATH`, then in
    `~/.config/rl-checkpoint/profiles`, and then among the profiles in the package.

    Args:
        profile: A profile's name, the path of its file, or a `Profile`, which is returned as it is. None
            chooses the profile that `RL_CHECKPOINT_PROFILE` names, else the one named after the host, else
            the generic one.
        host: The host name to choose by, in place of this machine's.

    Returns:
        The profile. Its `reason` says why it was chosen.

    Raises:
        ValueError: No profile has that name, or the chosen file cannot be read, is not valid TOML, or
            has an unknown key or a bad value.
        TypeError: `profile` or `host` has the wrong type.
    """
    if isinstance(profile, Profile):
        return profile
    if profile is not None:
        return _read_profile(_path_of(profile), Profile.reason)
    if choice := os.environ.get(_PROFILE_VARIABLE, "").strip():
        try:
            return _read_profile(_path_of(choice), f"{_PROFILE_VARIABLE} names it")
        except InvalidValueError as error:
            raise InvalidValueError(f"{_PROFILE_VARIABLE}: {error}") from None
    host = socket.gethostname() if host is None else checks.name("host", host)
    site = site_of(host)
    known = _files_by_name()
    if site in known:
        return _read_profile(known[site], f"the host is {host!r}")
    return _read_profile(
        known[_GENERIC], f"none was asked for, and host {host!r} has no profile named {site!r}"
    )


def _path_of(choice: object) -> Path:
    """Returns the file of a profile that the user has chosen by its name or its path."""
    text = os.fspath(choice) if isinstance(choice, os.PathLike) else choice
    if not isinstance(text, str) or "\0" in text:
        raise InvalidTypeError(f"a profile is a name or a path, not {checks.shown(choice)}")
    if isinstance(choice, os.PathLike) or os.sep in text or _SUFFIX.search(text):
        return Path(os.path.expanduser(text)).absolute()
    known = _files_by_name()
    if (path := known.get(text.strip().lower())) is None:
        hint = f". For the file, write ./{text}" if os.path.isfile(text) else ""
        raise InvalidValueError(_unknown_name_message("profile", text, sorted(known)) + hint)
    return path


def _files_by_name() -> dict[str, Path]:
    """Returns the file of each profile that has a name. If two share a name, the earlier folder wins."""
    parts = os.environ.get(_PATH_VARIABLE, "").split(os.pathsep)
    shared_folders = [part.strip() for part in parts if part.strip()]
    user_folder = os.path.join(os.environ.get("XDG_CONFIG_HOME") or "~/.config", "rl-checkpoint", "profiles")
    known: dict[str, Path] = {}
    for folder in (*shared_folders, user_folder, str(_SHIPPED_FOLDER)):
        try:
            paths = sorted(Path(os.path.expanduser(folder)).absolute().iterdir())
        except OSError as error:
            # Most users have no folder of their own, which deserves no warning.
            if folder != user_folder or os.path.exists(os.path.expanduser(user_folder)):
                log.warning("cannot look for profiles in %s: %s", folder, error.strerror)
            continue
        for path in paths:
            if _SUFFIX.search(path.name) and not path.name.startswith("."):
                known.setdefault(_name_of(path).lower(), path)
    return known


def _name_of(path: Path) -> str:
    return _SUFFIX.sub("", path.name)


def _read_profile(path: Path, reason: str) -> Profile:
    values = _read_toml(path)
    try:
        for key, value in values.items():
            if isinstance(value, dict):
                raise InvalidValueError(
                    f"{checks.shown(key)} is a table, and a profile has none: put each key at the top level"
                )
            if key not in _SITE_KEYS + _SAVE_KEYS:
                raise InvalidValueError(_unknown_name_message("key", key, _SITE_KEYS + _SAVE_KEYS))
        config = SaveConfig(**{key: values[key] for key in _SAVE_KEYS if key in values})
        site = {key: values[key] for key in _SITE_KEYS if key in values}
        return Profile(
            name=_name_of(path), config=config, path=path, reason=reason, from_file=frozenset(values), **site
        )
    except (ValueError, OverflowError) as error:
        raise InvalidValueError(f"{path}: {error}") from None


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        # Every valid key and value is ASCII, so a byte that is not UTF-8 can only be accepted in a comment.
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            text = file.read(_MAX_CHARACTERS + 1)
    except OSError as error:
        raise InvalidValueError(f"cannot read the profile {path}: {error.strerror}") from None
    if len(text) > _MAX_CHARACTERS:
        raise InvalidValueError(f"{path} is too large to be a profile")
    if "\0" in text:
        raise InvalidValueError(f"{path} holds zero bytes, as UTF-16 text does: save it as UTF-8")
    try:
        return tomllib.loads(f"{text}\n")
    except (ValueError, RecursionError) as error:
        cause = str(error).replace("Cannot overwrite a value", "a key is set twice")
        if place := re.search(r"at line (\d+)", cause):
            line = text.split("\n")[int(place[1]) - 1]
            cause += f": {checks.shown(line)}"
            if not line.partition("#")[0].isascii():
                cause += "; type it again in ASCII, with straight quotes and plain spaces"
        raise InvalidValueError(f"{path} is not valid TOML: {cause}") from None


def _unknown_name_message(what: str, given: str, known: Sequence[str]) -> str:
    nearest = difflib.get_close_matches(given.lower(), known, n=1, cutoff=0)[0]
    return f"unknown {what} {checks.shown(given)}; the nearest is {nearest!r} (of {', '.join(known)})"
