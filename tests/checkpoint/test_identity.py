"""Which source files and settings make a job the same job."""

import importlib
import sys
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest

from rl_checkpoint.checkpoint.identity import SourcesOf, parts_of, with_sources_of
from rl_checkpoint.errors import InvalidTypeError

REWARD = "def score(text):\n    return 1\n\nclass Judge:\n    def __call__(self):\n        return 1\n"
USES = {
    "a name that it imports": "from own_reward import score\ndef play(): return score('')",
    "a module": "import own_reward\ndef play(): return own_reward.score('')",
    "an import when it runs": "def play():\n    import own_reward",
    "a package's module": "import own_package.inner\ndef play(): return own_package.inner.grade('')",
    "a helper": "from own_reward import score\ndef help_(): return score('')\ndef play(): return help_()",
    "an inner function": "from own_reward import score\ndef play(): return lambda: score('')",
    "a table of tools": "from own_reward import score\nTOOLS = {'a': score}\ndef play(): return TOOLS",
    "an instance": "from own_reward import Judge\njudge = Judge()\ndef play(): return judge()",
    "a base class": "from own_reward import Judge\nclass Ours(Judge): pass\ndef play(): return Ours",
    "a default": "from own_reward import score\ndef play(reward=score): pass",
    "a closure": "from own_reward import score\ndef make(f):\n    return lambda: f\nplay = make(score)",
    "a partial": "import functools, own_reward\nplay = functools.partial(print, own_reward.score)",
    "a list in an object": "import types, own_reward\nENV = types.SimpleNamespace(funcs=[own_reward.score])\n"
    "def play(): return ENV.run()",
    "a property": "import own_reward\nclass A:\n    @property\n    def a(self): return own_reward\nplay = A",
    "a subclass of dict": "import collections as c, own_reward\nR = c.OrderedDict(a=own_reward.score)\n"
    "def play(): return R",
    "a late import from a package": "def play():\n    from own_package import inner",
    "a library's decorator": "import functools, own_reward\nplay = functools.cache(own_reward.score)",
}


@dataclass
class Judge:
    mode: str
    client: object

    def __call__(self):
        return self.mode


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Writes a user's files, and imports `play` as a new process would."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "own_package").mkdir()
    (tmp_path / "own_package/__init__.py").touch()
    (tmp_path / "own_package/inner.py").write_text("from own_reward import score as grade")

    def forget():
        for name in [name for name in sys.modules if name.startswith("own_")]:
            del sys.modules[name]

    def load_(play, reward=REWARD, loss=""):
        forget()
        for name, text in {
            "own_play": f"import own_loss\n{play}",
            "own_reward": reward,
            "own_loss": loss,
        }.items():
            (tmp_path / f"{name}.py").write_text(text)
        importlib.invalidate_caches()
        return importlib.import_module("own_play").play

    yield load_
    forget()


@pytest.mark.parametrize("how", USES)
def test_a_file_that_play_uses_counts_and_one_that_it_does_not_use_does_not(load, how):
    before = parts_of(load(USES[how]))
    assert parts_of(load(USES[how], loss="sign = -1")) == before
    after = parts_of(load(USES[how], REWARD.replace("1", "20")))
    assert [part for part in before if before[part] != after[part]] == ["the source of own_reward"]


def test_line_endings_do_not_count(load):
    assert parts_of(load(USES["a module"])) == parts_of(load(USES["a module"], REWARD.replace("\n", "\r\n")))


def test_libraries_are_not_followed_and_no_code_is_run(load):
    play = load(
        "import numpy, json\nclass Lazy:\n    def __getattr__(self, name): raise SystemExit\n"
        "lazy = Lazy()\nring = []\nring.append(ring)\ndef play(): return numpy.mean, json.dumps, lazy, ring"
    )
    assert parts_of({"play": play}).keys() == {"play", "the source of own_play"}


def test_a_file_that_was_met_while_the_job_ran_is_checked_without_importing_it(load):
    earlier = parts_of(load(USES["an import when it runs"]))
    load("play = None")
    assert with_sources_of({}, earlier)["the source of own_reward"] == earlier["the source of own_reward"]
    load("play = None", "raise SystemExit")
    assert with_sources_of({}, earlier)["the source of own_reward"] != earlier["the source of own_reward"]


def test_values_count_and_their_order_and_containers_do_not(tmp_path):
    first = {"a": {1: (2.0, None), "b": {"x", "y"}}, "path": tmp_path, "array": np.arange(2)}
    second = {"array": [0, 1], "path": str(tmp_path), "a": {"b": {"y", "x"}, 1: [2.0, None]}}
    assert parts_of(partial(round, ndigits=1)) != parts_of(partial(round, ndigits=2))
    assert parts_of(SourcesOf(partial(round, ndigits=1))) == parts_of(SourcesOf(partial(round, ndigits=2)))
    assert (
        parts_of(Judge("lenient", object())) == parts_of(Judge("lenient", object())) != parts_of(Judge("", 0))
    )
    assert parts_of(first) == parts_of(second) != parts_of(second | {"array": [1, 0]})


def test_what_is_not_plain_is_refused():
    with pytest.raises(InvalidTypeError, match=r"identity must be plain data.*object"):
        parts_of({"optimizer": object()})
