"""How the tests start SGLang, and their calls. As a script, it is the trainer that gets killed."""

import asyncio
import sys
from pathlib import Path

import real_engines

from rl_checkpoint.engines.sglang import SGLangEngine

ADMIN_KEY = "a-key-for-this-test"
SERVER = {
    "device": "cpu",
    "dtype": "float32",
    "attention-backend": "torch_native",
    "sampling-backend": "pytorch",
    "disable-overlap-schedule": True,
    "max-total-tokens": 4096,
    "context-length": real_engines.CONTEXT,
    "served-model-name": "tiny",
    "admin-api-key": ADMIN_KEY,
    "enable-return-routed-experts": True,
    "skip-server-warmup": True,
}
ENVIRONMENT = {
    "PYTHONPATH": str(Path(__file__).with_name("on_cpu")),
    "SGLANG_USE_CPU_ENGINE": "1",
    "SGLANG_CPU_OMP_THREADS_BIND": "0",
    "TORCHDYNAMO_DISABLE": "1",
    "OMP_NUM_THREADS": "1",
    "HF_HUB_OFFLINE": "1",
}
ROUTES = (real_engines.LAYERS, real_engines.EXPERTS_PER_TOKEN)
CALLS = {"seeded": {"seed": 7, "temperature": 0.7, "logprobs_mode": "tempered"}}, 8


def serve(model, settings=None, port=None, **variables):
    flags = real_engines.flags(SERVER | {"model-path": model} | (settings or {}))
    return real_engines.server("-m", "sglang.launch_server", *flags, port=port, **ENVIRONMENT, **variables)


if __name__ == "__main__":
    folder, root = sys.argv[1:]
    asyncio.run(
        real_engines.run_whole_and_die(folder, lambda c: SGLangEngine(root, c, routes=ROUTES), *CALLS)
    )
