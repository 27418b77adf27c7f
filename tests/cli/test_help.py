"""What `--help` tells a newcomer."""

import argparse

import pytest

from rl_checkpoint.cli import generate, profile, serve
from rl_checkpoint.cli.inspect import command as inspect
from rl_checkpoint.cli.tune import command as tune


@pytest.mark.parametrize("module", [generate, inspect, profile, serve, tune])
def test_each_flag_says_what_it_does_and_its_default(module):
    commands = argparse.ArgumentParser().add_subparsers()
    module.register(commands)
    assert commands.choices
    for parser in commands.choices.values():
        assert parser.format_help()
        for action in parser._actions:
            if action.option_strings and action.dest != "help":
                does, found, _ = action.help.partition("(required)" if action.required else "(default: ")
                assert found and len(does.split()) > 2, action.option_strings
