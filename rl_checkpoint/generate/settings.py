"""What a user asks of a `generate` run."""

from dataclasses import dataclass
from pathlib import Path

from rl_checkpoint.engines import Sampling
from rl_checkpoint.generate.prompts.rows import ReadOptions


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Each field is the flag of the same name in docs/commands.md, or a group of flags."""

    prompts: Path
    reading: ReadOptions
    model: str
    store: str
    out: Path
    samples: int
    max_new_tokens: int
    sampling: Sampling
    seed: int | None
    """If it is None, the run keeps its stored seed or else draws one, in place of `sampling.seed`."""
    save_every: float
    stream_every: float
    profile: str | None
    batch_size: int
    device: str | None
    dtype: str | None
    server: str | None
    tokenizer: str | None
    retries: int | None
