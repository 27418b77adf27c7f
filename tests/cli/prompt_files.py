import argparse
import json

from rl_checkpoint.cli.generate.prompts import flags


def read_file(path, *given):
    """The prompts and the warnings that `generate` gets from a file, with these flags."""
    parser, warnings = argparse.ArgumentParser(), []
    flags.add_arguments(parser)
    return list(flags.read_prompts(parser.parse_args([str(path), *given]), warnings.append)), warnings


def read_rows(folder, rows, *given):
    (folder / "p.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return read_file(folder / "p.jsonl", *given)
