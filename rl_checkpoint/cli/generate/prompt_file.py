"""The input of `generate`: its flags, and the checked prompts of a file of any length."""

import argparse
import pickle
import sqlite3
from array import array
from collections.abc import Callable, Iterator
from pathlib import Path

from rl_checkpoint.cli.generate.prompts import MAX_RECORD_CHARACTERS, Prompt, read_prompts


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "prompts",
        type=Path,
        metavar="PROMPTS",
        help=f"JSON lines or a JSON array. A record has prompt, messages or prompt_ids, may have id and "
        f"max_new_tokens, and is at most {MAX_RECORD_CHARACTERS:,} characters long",
    )


def open_prompts(args: argparse.Namespace, warn: Callable[[str], None]) -> "PromptFile":
    """Returns the prompts that the flags of `add_arguments` name. It reads nothing yet."""
    return PromptFile(args.prompts, warn=warn)


class PromptFile:
    """The prompts of a file, in order, as often as they are asked for.

    The file is read once, into a temporary database on disk. So memory does not grow with the file, the file
    may be a pipe, and an edit during a run cannot change prompts that were already checked.
    """

    def __init__(self, path: Path, *, warn: Callable[[str], None] = lambda _: None) -> None:
        self._path = path
        self._warn = warn
        self._count = 0
        # With no name, SQLite unlinks its file at once, so that not even a kill leaves it behind.
        self._copy = sqlite3.connect("", check_same_thread=False)
        self.has_text = False
        """Whether any prompt needs a tokenizer. `check` sets it."""

    def check(self) -> int:
        """Returns the number of prompts. The first call reads the file, and raises at its first bad row."""
        if not self._count:
            prompts, ignored = read_prompts(self._path)
            self._copy.execute("CREATE TABLE prompts (id TEXT UNIQUE, prompt BLOB)")
            for prompt in prompts:
                self._copy.execute(
                    "INSERT INTO prompts VALUES (?, ?)", (str(prompt.id), pickle.dumps(prompt))
                )
                self.has_text |= not isinstance(prompt.content, array)
            if ignored:
                self._warn(f"ignoring these keys in {self._path}: {', '.join(ignored[:10])}")
            self._count = len(prompts)
        return self._count

    def __iter__(self) -> Iterator[Prompt]:
        self.check()
        for (stored,) in self._copy.execute("SELECT prompt FROM prompts ORDER BY rowid"):
            yield pickle.loads(stored)

    def close(self) -> None:
        self._copy.close()
