import argparse
import json

from rl_checkpoint.cli.generate import add_prompt_flags, read_options
from rl_checkpoint.generate.prompts.file import PromptFile


def read_file(path, *given):
    """The prompts and the warnings that `generate` gets from a file, with these flags."""
    parser, warnings = argparse.ArgumentParser(), []
    add_prompt_flags(parser)
    options = read_options(parser.parse_args([str(path), *given]))
    return list(PromptFile(path, options, warnings.append)), warnings


def read_rows(folder, rows, *given):
    (folder / "p.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return read_file(folder / "p.jsonl", *given)
