"""The stages of sampling at which a log-prob can be taken, and when two of them give the same number.

An engine reports log-probs at one stage, which is usually fixed when it starts. A call that asks for another
stage can still run on it if the call's settings do nothing between the two.
"""

from rl_checkpoint.engines.sampling import Sampling

RAW = "raw"
"""The log-softmax of the model's logits."""
ADJUSTED = "adjusted"
"""After `logit_bias`, `min_tokens` and the penalties. No call asks for this, but SGLang can report it."""
TEMPERED = "tempered"
"""After temperature too."""
PROCESSED = "processed"
"""After min-p, top-k and top-p too. This is the distribution that the token was drawn from."""

STAGES = (RAW, ADJUSTED, TEMPERED, PROCESSED)


def equal_stages(sampling: Sampling, stage: str) -> list[str]:
    """The stages that give the same log-probs as `stage` under these settings, `stage` included."""
    adjusts = bool(
        sampling.logit_bias
        or sampling.min_tokens
        or sampling.penalises_turn
        or sampling.repetition_penalty != 1
    )
    steps = (adjusts, sampling.temperature not in (0, 1), sampling.truncates)
    changes = {name: sum(steps[:index]) for index, name in enumerate(STAGES)}
    return [name for name in STAGES if changes[name] == changes[stage]]
