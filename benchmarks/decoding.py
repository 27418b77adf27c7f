"""`TransformersEngine` beside transformers' own `generate`, on the same model, prompts and settings."""

import statistics

from engine_side import MODEL
from race import table, timed

from rl_checkpoint import Capture, open_sink

NEW_TOKENS = 24
SETTINGS = {
    "greedy": {"temperature": 0.0},
    "temperature 1": {},
    "top-p 0.9, repetition 1.1": {"temperature": 0.7, "top_p": 0.9, "repetition_penalty": 1.1},
}
# The number of calls, and how many of them share each prompt.
BATCHES = [(16, 1), (64, 8)]


def generate(rounds):
    """Prompts have 8 to 64 tokens. Both sides run the whole batch at once, and keep no end token."""
    import torch
    from transformers import AutoModelForCausalLM, logging

    logging.disable_progress_bar()
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    model.generation_config.eos_token_id = None
    generator, rows = torch.Generator().manual_seed(0), []
    for calls, samples in BATCHES:
        lengths = torch.linspace(8, 64, calls // samples).long().tolist()
        distinct = [torch.randint(100, 40_000, (length,), generator=generator).tolist() for length in lengths]
        prompts = [prompt for prompt in distinct for _ in range(samples)]
        for name, sampling in SETTINGS.items():
            seconds = {_ours: [], _theirs: []}
            for number in range(rounds):
                for side in list(seconds)[:: 1 if number % 2 else -1]:
                    elapsed, tokens = timed(lambda: side(model, prompts, sampling))  # noqa: B023
                    assert tokens == calls * NEW_TOKENS
                    seconds[side].append(elapsed)
            ours, theirs = (statistics.median(values) for values in seconds.values())
            rows.append(
                [f"{calls} of {len(distinct)} prompts", name, f"{theirs:.2f}", f"{ours / theirs:.2f}x"]
            )
    table(["calls", "sampling", "generate, s", "TransformersEngine"], rows)


def _ours(model, prompts, sampling):
    from rl_checkpoint.engines.transformers import TransformersEngine

    with Capture(open_sink("memory://")) as capture:
        engine = TransformersEngine(model, None, capture, batch_size=len(prompts))
        for number, prompt in enumerate(prompts):
            capture.begin(str(number), prompt, max_new_tokens=NEW_TOKENS, sampling=sampling)
            engine.submit(str(number))
        engine.run()
        return engine.tokens_generated


def _theirs(model, prompts, sampling):
    import torch

    width = max(map(len, prompts))
    ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts])
    settings = (
        {"do_sample": False}
        if sampling.get("temperature") == 0
        else {"do_sample": True, "top_k": 0} | sampling
    )
    output = model.generate(
        ids, attention_mask=ids > 0, max_new_tokens=NEW_TOKENS, pad_token_id=0, **settings
    )
    return output[:, width:].numel()
