import os

import pytest
import real_engines
import transformers

os.environ.update(real_engines.VLLM_ON_THE_CPU, VLLM_USE_V2_MODEL_RUNNER="0")


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """A tiny random Qwen3, with SmolLM2's chat template on a vocabulary of its own size."""
    folder = real_engines.make_model(tmp_path_factory.mktemp("tiny"), 0, experts=False)
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, local_files_only=True)
    tokenizer = tokenizer.train_new_from_iterator(["system user assistant Say number"], 300)
    tokenizer.save_pretrained(folder)
    config = transformers.AutoConfig.from_pretrained(
        folder, vocab_size=len(tokenizer), max_position_embeddings=256
    )
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder
