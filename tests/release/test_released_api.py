"""Every name, argument and field that a release documented is still there."""

import ast
import inspect
import pickle
import subprocess
import sys

import pytest
from definitions import definition, signature_of
from releases import listed

import rl_checkpoint
from rl_checkpoint import Capture, Checkpointer, CheckpointError, SaveConfig, open_sink
from rl_checkpoint.engines import Sampling
from rl_checkpoint.testing import FaultySink, ManualClock, run_state_machine

NAMES = [
    pytest.param(module, name, members, id=f"{module}.{name}")
    for module, names in listed("api")
    for name, members in names.items()
]


def parse(arguments):
    return signature_of(ast.parse(f"def function({arguments}: ...").body[0].args)


def breaks(documented, current):
    """Why a call that passes the `documented` arguments, by name or by position, would fail."""
    now = {
        name: parameter
        for name, parameter in current.parameters.items()
        if name not in ("self", "cls")
        and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    }
    positional = [name for name in now if now[name].kind != inspect.Parameter.KEYWORD_ONLY]
    found = []
    for position, (name, old) in enumerate(documented.parameters.items()):
        if now.pop(name, None) is None:
            found.append(f"{name} is gone")
        elif old.kind != old.KEYWORD_ONLY and positional[position : position + 1] != [name]:
            found.append(f"{name} has moved")
    return found + [f"{name} is new and required" for name, new in now.items() if new.default is new.empty]


@pytest.mark.parametrize(
    ("current", "found"),
    [
        ("a=0, b=1, d=3, *, e=4, c=2, **more)", []),
        ("a, b=1)", ["c is gone"]),
        ("x, b=1, *, c=2)", ["a is gone", "x is new and required"]),
        ("a, *, b=1, c=2)", ["b has moved"]),
        ("a, d=3, b=1, *, c=2)", ["b has moved"]),
    ],
)
def test_the_comparison_of_signatures_finds_each_kind_of_break(current, found):
    assert breaks(parse("a, b, *, c)"), parse(current)) == found


@pytest.mark.parametrize(("module", "name", "members"), NAMES)
def test_a_name_is_in_its_module_with_its_members_and_their_arguments(module, name, members):
    owner = definition(module, name)
    for member in members:
        method, is_called, arguments = member.partition("(")
        if is_called:
            assert breaks(parse(arguments), owner.signature(method)) == [], member
        else:
            assert owner.has(member), member


def test_a_batchs_records_have_a_call_id_and_a_length_that_includes_the_prompt():
    sink = FaultySink()
    with Capture(sink) as capture:
        capture.begin("a", [1])
        capture.append("a", [2, 3], [-0.5, -1.0])
        capture.cut()
    assert [(record.call_id, len(record)) for record in sink.puts[0].records] == [("a", 3)]


def test_a_capture_spec_pickles(tmp_path):
    with (
        Checkpointer(tmp_path) as run,
        pickle.loads(pickle.dumps(run.capture_spec("third"))).open() as capture,
    ):
        assert capture.name == "third"


def test_metrics_keep_their_names(tmp_path):
    with Checkpointer(tmp_path) as run:
        capture = run.capture("worker")
        assert set(listed("capture_metrics")) <= capture.metrics().keys()
        assert {*listed("capture_metrics"), *listed("run_metrics")} <= run.metrics([capture]).keys()


@pytest.mark.parametrize(("keep", "builtin"), [(-1, ValueError), ("3", TypeError)])
def test_a_bad_argument_is_our_error_and_a_builtin_one(tmp_path, keep, builtin):
    with pytest.raises(builtin) as raised:
        Checkpointer(tmp_path, keep=keep)
    assert isinstance(raised.value, CheckpointError)


def test_errors_can_be_caught_as_the_manual_says():
    errors = [value for name, value in vars(rl_checkpoint).items() if name.endswith("Error")]
    assert all(issubclass(error, CheckpointError) for error in errors)
    assert issubclass(rl_checkpoint.StorageError, OSError)


def test_acks_keep_their_statuses_and_reasons():
    clock = ManualClock()
    sink = FaultySink(clock=clock)
    with Capture(sink, SaveConfig(retries=0), clock=clock) as capture:
        capture.begin("a", [1])
        sink.inject("raise_before", None, "hang")
        acks = [capture.cut().acks["a"], capture.cut().acks["a"]]
        capture.append("a", [2], [-0.5])
        acks += [capture.cut().acks["a"], capture.cut(calls=["b"]).acks["b"]]
        sink.release()
    assert [(ack.status, ack.reason) for ack in acks] == [
        ("failed", "sink_error"),
        ("saved", None),
        ("behind", "deadline"),
        ("failed", "unknown_call"),
    ]


@pytest.mark.parametrize("fault", listed("faults"))
def test_a_fault_keeps_its_name(fault):
    clock = ManualClock()
    sink = FaultySink(clock=clock)
    with Capture(sink, SaveConfig(retries=0), clock=clock) as capture:
        capture.begin("a", [1])
        sink.inject(fault)
        capture.cut()
        sink.release()
    assert sink.fired == [fault]


@pytest.mark.parametrize("grammar", listed("grammars"), ids=str)
def test_a_grammar_keeps_its_form(grammar):
    assert Sampling(structured_outputs=grammar).to_dict()["structured_outputs"] == grammar


@pytest.mark.slow
def test_the_state_machines_tally_keeps_its_keys():
    tally = run_state_machine(lambda: open_sink("memory://"), runs=10, shrink=False)
    assert [key for key in listed("state_machine_tally") if not tally[key]] == []


def test_importing_the_package_loads_neither_ray_nor_torch(tmp_path):
    code = "import sys, rl_checkpoint; print(rl_checkpoint.__file__, *{'ray', 'torch'} & set(sys.modules))"
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
    assert printed.strip() == rl_checkpoint.__file__
