"""How the tests start real vLLM on the reciter, with either model runner."""

import os
from pathlib import Path

import real_engines

SERVER = {
    "served-model-name": "reciter",
    "dtype": "float32",
    "max-model-len": 1024,
    "max-num-batched-tokens": 16384,
    "max-num-seqs": 64,
    "enforce-eager": True,
    "distributed-executor-backend": "uni",
    "no-enable-prefix-caching": True,
    "disable-uvicorn-access-log": True,
}
TOOLS = {"enable-scale-out": True, "enable-auto-tool-choice": True, "tool-call-parser": "hermes"}
REASONING = TOOLS | {"reasoning-parser": "qwen3"}


def serve(model, settings, *, runner, port=None):
    variables = real_engines.VLLM_ON_THE_CPU | {"VLLM_USE_V2_MODEL_RUNNER": str(int(runner == 2))}
    if runner == 2:
        tests = Path(__file__).parent
        variables["PYTHONPATH"] = os.pathsep.join([str(tests / "vllm_env/v2/on_cpu"), str(tests)])
    flags = real_engines.flags(SERVER | {"model": model} | settings)
    return real_engines.server("-m", "vllm.entrypoints.openai.api_server", *flags, port=port, **variables)
