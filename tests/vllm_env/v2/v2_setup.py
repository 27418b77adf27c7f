"""The engines and calls of the tests on the V2 runner. As a script, it is the run that gets killed."""

import asyncio
import sys
from contextlib import contextmanager, nullcontext

import real_engines
from real_engines import CONTEXT

PROCESSOR = "rl_checkpoint.engines.vllm:KeyedSampler"
COMMON = {
    "dtype": "float32",
    "max_model_len": CONTEXT,
    "max_num_batched_tokens": 2048,
    "max_num_seqs": 64,
    "enforce_eager": True,
    "skip_tokenizer_init": True,
    "distributed_executor_backend": "uni",
}
SEEDED = {"seed": 7, "temperature": 0.9, "top_k": 50, "top_p": 0.95}
PENALTIES = {"seed": 8, "repetition_penalty": 1.2, "presence_penalty": 1.5, "frequency_penalty": 0.8}
PROCESSED = {"logprobs_mode": "processed", "top_k": 20, "top_logprobs": 4, "sampling_mask": True}
ENGINES = {
    "plain": {"enable_return_routed_experts": True},
    "processor": {"enable_return_routed_experts": True, "logits_processors": PROCESSOR},
    "masks": {"logprobs_mode": "processed_logprobs", "return_sampling_mask": True},
}
CALLS = {
    "plain": ({"seeded": SEEDED}, 16),
    "processor": ({"seeded": SEEDED, "penalties": PENALTIES | {"logit_bias": {9: 4.0}, "min_p": 0.02}}, 16),
    "masks": ({"t1": PROCESSED | {"top_p": 0.8}, "t07": PROCESSED | {"temperature": 0.7, "min_p": 0.1}}, 2),
}


def arguments(model, **settings):
    if "logits_processors" in settings:
        settings["logits_processors"] = [settings["logits_processors"]]
    return COMMON | {"model": model} | settings


def start(model, **settings):
    from vllm import AsyncEngineArgs
    from vllm.v1.engine.async_llm import AsyncLLM

    return AsyncLLM.from_engine_args(AsyncEngineArgs(**arguments(model, **settings)))


@contextmanager
def async_llm(model, **settings):
    """Yields an `AsyncLLM`, and the function that runs a coroutine on its event loop."""

    async def call(function, *args, **kwargs):
        return function(*args, **kwargs)

    with asyncio.Runner() as runner:
        llm = runner.run(call(start, model, **settings))
        try:
            yield llm, runner.run
        finally:
            runner.run(call(llm.shutdown))


def serve(model, **settings):
    flags = real_engines.flags(COMMON | {"model": model, "served_model_name": "tiny"} | settings)
    return real_engines.server("-m", "vllm.entrypoints.openai.api_server", *flags, VLLM_SERVER_DEV_MODE="1")


async def main(folder, model, name):
    from rl_checkpoint.engines.vllm import VLLMEngine

    llm = start(model, **ENGINES[name])
    await real_engines.run_whole_and_die(
        folder, lambda capture: nullcontext(VLLMEngine(llm, capture)), *CALLS[name]
    )


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
