"""`rl-checkpoint profile`: shows which site profile applies, and where each of its values came from.

A site profile is a TOML file with one cluster's settings, such as its scheduler, threads and batch sizes.
"""

import argparse
import json
from typing import Any

from rl_checkpoint.cli.terminal import one_line
from rl_checkpoint.site.profile import load_profile, settings_of


def register(commands: "argparse._SubParsersAction[Any]") -> None:
    """Adds the command and its flags to the parser."""
    parser = commands.add_parser(
        "profile",
        help="show the site profile that applies, and where each value came from",
        description="Shows a site profile, which holds one cluster's settings, such as its scheduler, "
        "threads and batch sizes. The first of these applies: the one that --profile names, the one that "
        "RL_CHECKPOINT_PROFILE names, the one named like the host without its domain and digits, and the "
        "generic one.",
    )
    parser.set_defaults(run=run)
    parser.add_argument(
        "--profile", metavar="NAME|FILE", help="the profile to show (default: the one that applies)"
    )
    parser.add_argument(
        "--host", metavar="NAME", help="choose the profile as if on this host (default: this machine)"
    )
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print one JSON object (default: a table)")
    form.add_argument(
        "--env",
        action="store_true",
        help="print `export` lines that set the profile's threads (default: a table)",
    )


def run(args: argparse.Namespace) -> int:
    """Prints the profile in the form that the flags ask for, and returns the exit status."""
    profile = load_profile(args.profile, host=args.host)
    values = settings_of(profile)
    sources = {key: str(profile.path) if key in profile.from_file else "default" for key in values}
    if args.env:
        for name, value in profile.environment.items():
            print(f"export {name}={value}")
    elif args.json:
        about = {"name": profile.name, "path": str(profile.path), "reason": profile.reason}
        print(json.dumps(about | values | {"environment": profile.environment, "sources": sources}))
    else:
        print(one_line(f"Profile {profile.name} applies: {profile.reason}."))
        print(one_line(f"It is {profile.path}, and is {'' if profile.measured else 'not '}measured."))
        print()
        for key, value in values.items():
            print(f"{key:<18}{'unset' if value is None else json.dumps(value):<14}{one_line(sources[key])}")
    return 0
