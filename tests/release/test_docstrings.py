"""What users call has a docstring with each argument, and no two classes share a name."""

import ast
import importlib
import re
from collections import Counter

import pytest
from definitions import Imported, definition
from releases import PACKAGE, listed

CALLED = [
    (module, name, member.partition("(")[0])
    for module, names in listed("api")
    for name, members in names.items()
    for member in members
    if "(" in member
]
WHOLE_CLASSES = [
    ("rl_checkpoint", "Checkpointer"),
    ("rl_checkpoint", "Capture"),
    ("rl_checkpoint.rollouts", "RolloutPool"),
    ("rl_checkpoint.rollouts", "Episode"),
    ("rl_checkpoint.gateway", "GatewayClient"),
]
"""These have public methods that no release has listed yet."""


def undescribed(owner, method):
    text = owner.docstring(method)
    assert text.strip(), f"{method} has no docstring"
    described = re.findall(r"^ +\**(\w+):", text, re.MULTILINE)
    return [name for name in owner.signature(method).parameters if name not in (*described, "self", "cls")]


@pytest.mark.parametrize(("module", "name", "method"), CALLED)
def test_a_documented_call_describes_its_arguments(module, name, method):
    assert undescribed(definition(module, name), method) == []


@pytest.mark.parametrize(("module", "name"), WHOLE_CLASSES)
def test_each_method_of_a_main_class_describes_its_arguments(module, name):
    owner = getattr(importlib.import_module(module), name)
    methods = [name for name, value in vars(owner).items() if callable(value) and name[0] != "_"]
    assert methods and {method: undescribed(Imported(owner), method) for method in methods} == {
        method: [] for method in methods
    }


def test_a_missing_argument_is_found():
    def cut(calls, timeout):
        """Cuts.

        Args:
            calls: Their ids.
        """

    assert undescribed(Imported(cut), "") == ["timeout"]


def test_each_class_name_is_used_once():
    nodes = (node for path in PACKAGE.rglob("*.py") for node in ast.walk(ast.parse(path.read_text())))
    names = Counter(node.name.lstrip("_") for node in nodes if isinstance(node, ast.ClassDef))
    # A release has shown both `rollouts.Turn` and `testing.Turn`.
    assert {name: count for name, count in names.items() if count > 1} == {"Turn": 2}
