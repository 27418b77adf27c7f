"""Every name, argument and field that a release documented is still there."""

import ast
import inspect
import pickle
import subprocess
import sys

import pytest
from definitions import definition, signature_of
from releases import RELEASES, listed

import rl_checkpoint
from rl_checkpoint import Capture, Checkpointer, CheckpointError, SaveConfig, open_sink, restore
from rl_checkpoint.engines import Sampling
from rl_checkpoint.testing import FaultySink, ManualClock, run_state_machine

NAMES = [
    (release, module, name, promise)
    for release, surface in RELEASES.items()
    for module, names in surface.get("api", {}).items()
    for name, promise in names.items()
]
VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


def each(key):
    """Runs a test for every name that has this key."""
    cases = [
        pytest.param(module, name, promise[key], id=f"{release}:{module}.{name}")
        for release, module, name, promise in NAMES
        if key in promise
    ]
    return pytest.mark.parametrize(("module", "name", "promised"), cases)


def parse(text):
    """The name in `async cut(timeout=60)`, whether it is awaited, and its signature."""
    is_async = text.startswith("async ")
    (node,) = ast.parse(f"def {text.removeprefix('async ')}: ...").body
    return node.name, is_async, signature_of(node.args)


def breaks(released, current):
    """How `current` differs from `released`, other than by new optional arguments and new defaults."""
    now = {one.kind if one.kind in VARIADIC else one.name: one for one in current.parameters.values()}
    found = []
    for position, old in enumerate(released.parameters.values()):
        new = now.pop(old.kind if old.kind in VARIADIC else old.name, None)
        if new is None:
            found.append(f"{old.name} is gone")
        elif new.kind != old.kind:
            found.append(f"{old.name} is now {new.kind.description}")
        elif old.kind <= old.VAR_POSITIONAL and list(current.parameters).index(new.name) != position:
            found.append(f"{old.name} has moved")
        elif old.default is not old.empty and new.default is new.empty:
            found.append(f"{old.name} is now required")
        elif old.default not in (old.empty, ..., new.default):
            found.append(f"{old.name} now defaults to {new.default!r}")
    required = [new for new in now.values() if new.default is new.empty and new.kind not in VARIADIC]
    return found + [f"{new.name} is new and required" for new in required]


@pytest.mark.parametrize(
    ("current", "found"),
    [
        ("f(a, b=1, *, c=2)", []),
        ("f(a=0, b=1, d=3, *, e=4, c=2, **more)", []),
        ("f(a, b=1)", ["c is gone"]),
        ("f(x, b=1, *, c=2)", ["a is gone", "x is new and required"]),
        ("f(a, *, b=1, c=2)", ["b is now keyword-only"]),
        ("f(a, /, b=1, *, c=2)", ["a is now positional-only"]),
        ("f(a, d=3, b=1, *, c=2)", ["b has moved"]),
        ("f(a, b, *, c=3)", ["b is now required", "c now defaults to 3"]),
    ],
)
def test_the_comparison_of_signatures_finds_each_kind_of_break(current, found):
    assert breaks(parse("f(a, b=1, *, c=2)")[2], parse(current)[2]) == found


def test_no_promise_goes_unchecked_under_a_misspelt_key():
    keys = {key for *_, promise in NAMES for key in promise}
    assert keys == {"call", "methods", "on_class", "attributes", "values", "bases"}


@pytest.mark.parametrize(("module", "name"), sorted({(module, name) for _, module, name, _ in NAMES}))
def test_a_name_is_in_its_module(module, name):
    assert definition(module, name)


@each("call")
def test_a_function_or_class_takes_its_arguments(module, name, promised):
    assert breaks(parse(name + promised)[2], definition(module, name).call()) == []


@each("methods")
def test_methods_take_their_arguments(module, name, promised):
    for method, was_async, released in map(parse, promised):
        is_async, current = definition(module, name).method(method)
        assert (is_async, breaks(released, current)) == (was_async, []), method


@each("on_class")
def test_class_methods_take_their_arguments(module, name, promised):
    owner = definition(module, name).value
    for method, _, released in map(parse, promised):
        assert breaks(released, inspect.signature(getattr(owner, method))) == [], method


@each("bases")
def test_a_class_keeps_its_bases(module, name, promised):
    assert set(promised) <= set(definition(module, name).bases())


@each("values")
def test_class_attributes_keep_their_values(module, name, promised):
    assert {key: getattr(definition(module, name).value, key) for key in promised} == promised


@pytest.fixture(scope="module")
def instances(tmp_path_factory):
    """What a small job makes and gets back, by the name of its class."""
    sink = FaultySink()
    with Checkpointer(tmp_path_factory.mktemp("store")) as run, Capture(sink) as bare:
        first, second = run.capture("first"), run.capture("second")
        for capture in (bare, first):
            capture.begin("a", [1])
            capture.append("a", [2, 3], [-0.5, -1.0])
        receipt = bare.cut()
        yield {
            "Checkpointer": run,
            "Capture": second,
            "CaptureSpec": run.capture_spec("third"),
            "FaultySink": sink,
            "Receipt": receipt,
            "Ack": receipt.acks["a"],
            "Batch": sink.puts[0],
            "Prefix": bare.prefix("a"),
            "Restored": restore(sink, receipt),
            "Saved": run.save(1, [first, second]),
            "Recovered": run.recover("first", [second], calls=["a"]),
            "Checkpoint": run.restore([run.capture("fourth")]),
            "SaveConfig": SaveConfig(),
            "Sampling": Sampling(),
        }


@each("attributes")
def test_instances_have_their_attributes(instances, module, name, promised):
    """A class that needs a cluster, a model or a server is judged by what it declares."""
    owner = definition(module, name)
    if name in instances:
        assert isinstance(instances[name], owner.value)
        assert [key for key in promised if not hasattr(instances[name], key)] == []
    else:
        assert [key for key in promised if not owner.has(key)] == []


def test_a_batchs_records_have_a_call_id_and_a_length_that_includes_the_prompt(instances):
    assert [(record.call_id, len(record)) for record in instances["Batch"].records] == [("a", 3)]


def test_a_capture_spec_pickles(instances):
    with pickle.loads(pickle.dumps(instances["CaptureSpec"])).open() as capture:
        assert capture.name == "third"


def test_metrics_keep_their_names(instances):
    capture = instances["Capture"]
    assert set(listed("capture_metrics")) <= capture.metrics().keys()
    everything = {*listed("capture_metrics"), *listed("run_metrics")}
    assert everything <= instances["Checkpointer"].metrics([capture]).keys()


@pytest.mark.parametrize(("keep", "builtin"), [(-1, ValueError), ("3", TypeError)])
def test_a_bad_argument_is_our_error_and_a_builtin_one(tmp_path, keep, builtin):
    with pytest.raises(builtin) as raised:
        Checkpointer(tmp_path, keep=keep)
    assert isinstance(raised.value, CheckpointError)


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
