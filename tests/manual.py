"""The pages of the manual, and running their examples."""

import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parent.parent
PAGES = {
    str(path.relative_to(ROOT)): path.read_text()
    for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")))
}


def code_blocks(page):
    """The language and the code of each fenced block, including those that are indented in a list."""
    found = re.findall(r"^ *```(\w*)\n(.*?)^ *```$", PAGES[page], re.DOTALL | re.MULTILINE)
    return [(language, textwrap.dedent(code)) for language, code in found]


def blocks_in(language, page):
    return [code for written_in, code in code_blocks(page) if written_in == language]


EXAMPLES = {
    f"{page}:{number}": code for page in PAGES for number, code in enumerate(blocks_in("python", page), 1)
}


def needs_an_engine(code):
    return any(word in code for word in ("vllm", "OpenAIEngine", "SGLangEngine", "from skyrl"))


def file_name(code):
    """An example that a shell command runs has its file's name in a comment on its first line."""
    found = re.match(r"# (\w+\.py)\n", code)
    return found and found[1]


def run_example(code, folder, python=sys.executable):
    """A comment after a `print` says what it prints."""
    (folder / "example.py").write_text(code)
    is_a_test = re.search(r"^(class Test|def test_)", code, re.MULTILINE)
    command = [python, *["-m", "pytest"] * bool(is_a_test), "example.py"]
    # On a loaded machine, torch's threads spend most of their time waiting for each other.
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    printed = subprocess.check_output(command, cwd=folder, env=environment, text=True)
    for promised in re.findall(r"print\(.*\)  # (.*)", code):
        assert promised in printed.splitlines()


def examples_that_define(name):
    return [code for code in EXAMPLES.values() if re.search(rf"^(async )?def {name}\(", code, re.MULTILINE)]


def function_in_the_manual(name, **users_own):
    (code,) = examples_that_define(name)
    exec(code, scope := dict(users_own))
    return scope[name]
