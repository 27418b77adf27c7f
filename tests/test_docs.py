"""Every Python example in the manual runs, and all that the manual names exists.

tests/gateway/test_manual_commands.py runs the shell examples.
"""

import ast
import dataclasses
import inspect
import re
import subprocess
import sys
import tomllib

import pytest
from manual import (
    EXAMPLES,
    PAGES,
    ROOT,
    code_blocks,
    examples_that_define,
    file_name,
    needs_an_engine,
    run_example,
)

import rl_checkpoint
from rl_checkpoint.cli.main import main

MOST_WORDS = 32_400

each_page = pytest.mark.parametrize("page", PAGES)
_HEAVY = re.compile(
    r"import (ray|transfer_queue|SinkConformance)|(transformers|trl|hypothesis|rl_checkpoint.cluster) import"
    r""
)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.slow] if _HEAVY.search(code) else [])
        for name, code in EXAMPLES.items()
        if not needs_an_engine(code) and not file_name(code)
    ],
)
def test_an_example_runs_and_prints_what_it_says(tmp_path, name):
    code = EXAMPLES[name]
    run_example(code, tmp_path)
    if ".save(" in code:
        # A reader may run the example again on the store that it left. What it prints may then differ.
        run_example(re.sub(r"(print\(.*\))  # .*", r"\1", code), tmp_path)


def test_each_function_that_a_test_takes_from_the_manual_is_there_once():
    """CI does not run all of the engines' tests, so they would not tell."""
    sources = "".join(path.read_text() for path in ROOT.glob("tests/**/*.py"))
    names = set(re.findall(r'function_in_the_manual\("(\w+)"', sources))
    assert names and {name: len(examples_that_define(name)) for name in names} == dict.fromkeys(names, 1)


def test_each_example_that_needs_an_engine_or_only_defines_a_function_is_called_by_a_test():
    sources = "".join(path.read_text() for path in ROOT.glob("tests/**/*.py"))
    called = set(re.findall(r'(?:function_in_the_manual\(|manual\[)"(\w+)"', sources))
    for name, code in EXAMPLES.items():
        last = ast.parse(code).body[-1]
        only_defines = isinstance(last, ast.FunctionDef | ast.AsyncFunctionDef)
        if needs_an_engine(code) or only_defines:
            assert last.name in called, name


@each_page
def test_no_example_escapes_the_tests_by_the_name_of_its_language(page):
    # tests/cli/test_troubleshooting.py runs the `console` blocks of that one page.
    is_run = {"python", "sh", *["console"] * (page == "docs/guides/troubleshooting.md")}
    is_no_program = {"diff", "json", "text", "toml"}
    assert {language for language, _ in code_blocks(page)} <= is_run | is_no_program


def test_the_manual_stays_short():
    """Before you raise the limit, look for what is said twice, and for what no user can act on."""
    assert sum(len(text.split()) for text in PAGES.values()) < MOST_WORDS


def anchors(text):
    headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_links_and_paths_exist(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", PAGES[page]):
        path = (ROOT / page).parent / target if target else ROOT / page
        assert path.exists() and (not anchor or anchor in anchors(path.read_text())), f"{target}#{anchor}"
    for path in re.findall(
        r"(?<![\w/.~$])(?:docs|tests|benchmarks|rl_checkpoint|\.ci)/[\w./-]*[\w/]", PAGES[page]
    ):
        assert (ROOT / path).exists(), path


@each_page
def test_make_targets_extras_and_tests_exist(page):
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    assert set(re.findall(r"(?:^|`)make ([\w-]+)", PAGES[page], re.MULTILINE)) <= set(targets)
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert {
        extra for some in re.findall(r'"\.\[(.*?)\]"', PAGES[page]) for extra in some.split(",")
    } <= extras.keys()
    sources = [*ROOT.glob("tests/**/*.py"), ROOT / "rl_checkpoint/testing/conformance.py"]
    tests = {name for path in sources for name in re.findall(r"def (test_\w+)", path.read_text())}
    assert set(re.findall(r"`(test_\w+)`", PAGES[page])) <= tests


@each_page
def test_commands_and_their_flags_exist(page, capsys):
    text = PAGES[page].replace("\\\n", " ")
    for command, rest in re.findall(r"(?:^ *|[`(])rl-checkpoint ([a-z]+)([^`\n#|)]*)", text, re.MULTILINE):
        with pytest.raises(SystemExit) as ended:
            main([command, "--help"])
        assert ended.value.code == 0, command
        assert set(re.findall(r"--[\w-]+", rest)) <= set(re.findall(r"--[\w-]+", capsys.readouterr().out))


def test_the_parts_of_the_benchmark_exist():
    command = [sys.executable, ROOT / "benchmarks/bench.py", "--help"]
    usage = subprocess.run(command, text=True, stdout=subprocess.PIPE, check=True).stdout
    arguments = " ".join(re.findall(r'make bench PARTS=("[^"]*"|\w+)', "".join(PAGES.values())))
    named = {word for word in arguments.replace('"', "").split() if re.fullmatch(r"[a-z_-]+", word)}
    assert named and named <= set(re.findall(r"[\w-]+", usage))


def test_the_readme_lists_every_page():
    assert all(f"({page})" in PAGES["README.md"] for page in PAGES if page != "README.md")


def test_the_api_page_has_every_public_name_with_its_arguments_and_defaults():
    page = PAGES["docs/reference/api.md"]
    assert all(re.search(rf"`{name}\b", page) for name in rl_checkpoint.__all__)
    for owner in (rl_checkpoint.Capture, rl_checkpoint.Checkpointer):
        for name, method in inspect.getmembers(owner, inspect.isfunction):
            if not name.startswith("_") and name != "acut":
                arguments = list(inspect.signature(method).parameters)[1:]
                shown = re.findall(rf"`(?:await )?{name}\((.*?)\)`", page)
                assert arguments in [re.findall(r"(?:^|, )(\w+)", one) for one in shown], name
    for field in dataclasses.fields(rl_checkpoint.SaveConfig):
        assert f"| `{field.name}` | {field.default} |" in page


def test_the_manual_has_every_metric():
    with rl_checkpoint.Checkpointer("memory://") as run:
        assert all(f"`{name}`" in PAGES["docs/reference/inspecting.md"] for name in run.metrics())
