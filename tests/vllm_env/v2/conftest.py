import functools
import os
import runpy
from pathlib import Path

import pytest
import real_engines
import v2_setup
from safetensors.torch import save_file

# This process and all that it starts use the V2 runner, so the V1 tests need a pytest run of their own.
ON_CPU = Path(__file__).with_name("on_cpu")
os.environ.update(real_engines.VLLM_ON_THE_CPU, PYTHONPATH=str(ON_CPU))
runpy.run_path(str(ON_CPU / "sitecustomize.py"))


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """The folder of a tiny mixture of experts."""
    return real_engines.make_model(tmp_path_factory.mktemp("moe"), 0, experts=True)


@pytest.fixture(scope="session")
def models(tmp_path_factory, model):
    """The model at policy versions 0 and 1. They differ in all weights but those of the experts."""
    other = real_engines.make_model(tmp_path_factory.mktemp("moe"), 1, experts=True)
    first, second = map(real_engines.load_model, (model, other))
    second.load_state_dict(first.state_dict() | without_experts(second))
    return first, second


@pytest.fixture(scope="session")
def weights(tmp_path_factory, models):
    """For each version, a folder for `reload_weights`. The CPU build garbles any experts that it reloads."""
    folders = [tmp_path_factory.mktemp("update") for _ in models]
    for folder, version in zip(folders, models, strict=True):
        version.config.save_pretrained(folder)
        version.generation_config.save_pretrained(folder)
        save_file(without_experts(version), folder / "model.safetensors")
    return list(map(str, folders))


def without_experts(model):
    return {name: value for name, value in model.state_dict().items() if ".experts." not in name}


@pytest.fixture(scope="session")
def kill(tmp_path_factory, model):
    """`kill(name)` gives what a trainer left that was killed, with its vLLM, in mid-generation."""

    @functools.cache
    def run(name):
        return real_engines.killed_run(v2_setup.__file__, tmp_path_factory.mktemp(name), model, name)

    return run
