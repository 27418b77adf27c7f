"""The fields of a generation request that we read, with their types. All others are passed on as they came.

`msgspec.convert(body, kind)` raises a `ValidationError` that names the field, and never quotes a prompt.
"""

from typing import Annotated

from msgspec import Meta, Struct, field

Seed = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
Count = Annotated[int, Meta(ge=0, le=2**62)]
Positive = Annotated[int, Meta(ge=1, le=2**62)]
StopString = Annotated[str, Meta(min_length=1)]


class Sampling(Struct, frozen=True):
    """Sampling settings under vLLM's names. On `/v1/completions` they lie in the request itself."""

    n: Positive | None = None
    seed: Seed | None = None
    max_tokens: Positive | None = None
    min_tokens: Count | None = None
    stop: StopString | list[StopString] | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None

    @property
    def stops(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ())


class SGLangSampling(Sampling, frozen=True):
    """The same settings, read from SGLang's names for them."""

    seed: Seed | None = field(default=None, name="sampling_seed")
    max_tokens: Positive | None = field(default=128, name="max_new_tokens")
    min_tokens: Count | None = field(default=None, name="min_new_tokens")
    include_stop_str_in_output: bool | None = field(default=None, name="no_stop_trim")


class StreamOptions(Struct):
    """Which of vLLM's events have the usage."""

    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class Request(Struct):
    """A request to any of vLLM's routes."""

    model: str | None = None
    request_id: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None


class SGLangRequest(Request):
    """A request to SGLang for one prompt. It names a model only to choose a LoRA adapter."""

    model: str | None = field(default=None, name="lora_path")
    request_id: str | None = field(default=None, name="rid")
