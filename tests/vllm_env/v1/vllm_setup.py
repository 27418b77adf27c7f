"""How the tests start vLLM with its V1 model runner, and the calls that they compare across a kill."""

import numpy as np
from manual import function_in_the_manual

from rl_checkpoint import Capture, open_sink
from rl_checkpoint.engines import Sampling

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROCESSOR = "rl_checkpoint.engines.vllm:KeyedSampler"
ENGINE = {
    "model": MODEL,
    "dtype": "float32",
    "max_model_len": 512,
    "max_num_batched_tokens": 8192,  # The CPU build dies when it splits the prefill of a seeded request.
    "max_num_seqs": 64,
    "enforce_eager": True,
    "distributed_executor_backend": "uni",
}
TOKENS = 20
SETTINGS = {
    "greedy": Sampling(temperature=0, ignore_eos=True),
    "seeded": Sampling(seed=7, temperature=0.9, top_k=50, top_p=0.95, min_tokens=TOKENS),
    "penalties": Sampling(
        seed=8, repetition_penalty=1.2, presence_penalty=0.6, frequency_penalty=0.4, ignore_eos=True
    ),
    "stop": Sampling(seed=9, temperature=0.8, ignore_eos=True),
}
TOPICS = "rivers trains bread music stars winter chess bees glass maps tea owls iron sleep salt wind".split()  # noqa: SIM905
PROMPTS = {
    f"{name}/{topic}": f"Here is a long story about {topic}. Once" for name in SETTINGS for topic in TOPICS
}


def start_llm():
    """As the manual does it."""
    llm, _ = function_in_the_manual("open_engine")(Capture(open_sink("memory://")), **ENGINE)
    return llm


def load_tokenizer():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(MODEL, local_files_only=True)


def assert_same(prefix, other):
    assert prefix.token_ids.tolist() == other.token_ids.tolist(), prefix.call_id
    assert prefix.finish_reason == other.finish_reason
    np.testing.assert_allclose(prefix.logprobs, other.logprobs, atol=1e-3)
