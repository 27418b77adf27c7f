"""The pages of the manual, and running their examples."""

import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
PAGES = {
    str(path.relative_to(ROOT)): path.read_text()
    for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
}
EXAMPLES = {
    f"{page}:{number}": code
    for page, text in PAGES.items()
    for number, code in enumerate(re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE), 1)
}


def needs_an_engine(code):
    return any(word in code for word in ("vllm", "OpenAIEngine", "SGLangEngine", "from skyrl"))


def run_example(code, folder, python=sys.executable):
    """A comment after a `print` says what it prints."""
    (folder / "example.py").write_text(code)
    is_a_test = re.search(r"^(class Test|def test_)", code, re.MULTILINE)
    command = [python, *["-m", "pytest"] * bool(is_a_test), "example.py"]
    printed = subprocess.run(command, cwd=folder, text=True, stdout=subprocess.PIPE, check=True).stdout
    for promised in re.findall(r"print\(.*\)  # (.*)", code):
        assert promised in printed.splitlines()


def examples_that_define(name):
    return [code for code in EXAMPLES.values() if re.search(rf"^(async )?def {name}\(", code, re.MULTILINE)]


def function_in_the_manual(name, **users_own):
    (code,) = examples_that_define(name)
    exec(code, scope := dict(users_own))
    return scope[name]
