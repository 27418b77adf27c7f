"""Importing it lets slime run without a GPU, without Megatron, and on a newer SGLang than its own."""

import argparse
import dataclasses
import runpy
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import msgspec
import requests
from slime.backends.sglang_utils import server_control
from slime.utils import accelerator

ADMIN_KEY = "a-key-for-this-test"

runpy.run_path(str(Path(__file__).parents[1] / "sglang_env/on_cpu/sitecustomize.py"))


def parse_without_megatron(extra_args_provider, skip_hf_validate):
    """slime adds all its own flags, and those of Megatron's whose defaults it changes."""
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--fp16", action="store_true")
    return extra_args_provider(parser).parse_known_args()[0]


def fields(kind, of_a_dataclass=dataclasses.fields):
    """slime is written for an SGLang whose `ServerArgs` is still a dataclass."""
    is_struct = isinstance(kind, type) and issubclass(kind, msgspec.Struct)
    return msgspec.structs.fields(kind) if is_struct else of_a_dataclass(kind)


dataclasses.fields = fields
# That SGLang also takes updates and aborts with no key. The newer one needs the key that the test gives it.
ADMIN = {"Authorization": f"Bearer {ADMIN_KEY}"}
requests.sessions.default_headers = lambda: {**requests.utils.default_headers(), **ADMIN}
server_control.post = partial(server_control.post, headers=ADMIN)
accelerator.resolve_visible_device_id = int
sys.modules["slime.backends.megatron_utils.arguments"] = SimpleNamespace(
    megatron_parse_args=parse_without_megatron, validate_args=lambda args: None
)
