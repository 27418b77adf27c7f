"""Importing it lets slime run without a GPU and without Megatron."""

import argparse
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

from slime.utils import accelerator

runpy.run_path(str(Path(__file__).parents[1] / "sglang_env/on_cpu/sitecustomize.py"))


def parse_without_megatron(extra_args_provider, skip_hf_validate):
    """slime adds all its own flags, and those of Megatron's whose defaults it changes."""
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--fp16", action="store_true")
    return extra_args_provider(parser).parse_known_args()[0]


accelerator.resolve_visible_device_id = int
sys.modules["slime.backends.megatron_utils.arguments"] = SimpleNamespace(
    megatron_parse_args=parse_without_megatron, validate_args=lambda args: None
)
