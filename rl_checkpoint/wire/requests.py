"""The typed fields of a generation request that the gateway reads. All others are passed on as they came.

The gateway checks a client's body with `msgspec.convert(body, kind)`. That raises a `ValidationError` which
names the field, and never quotes a prompt.
"""

from typing import Annotated

from msgspec import Meta, Struct, field

Seed = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
Count = Annotated[int, Meta(ge=0, le=2**62)]
Positive = Annotated[int, Meta(ge=1, le=2**62)]
StopString = Annotated[str, Meta(min_length=1)]


class SamplingFields(Struct, frozen=True):
    """Sampling settings under vLLM's names. On `/v1/completions` they lie in the request's body itself."""

    n: Positive | None = None
    seed: Seed | None = None
    max_tokens: Positive | None = None
    min_tokens: Count | None = None
    stop: StopString | list[StopString] | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None

    @property
    def stops(self) -> tuple[str, ...]:
        """The stop strings, whether the request gave one, several or none."""
        return (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ())


class SGLangSamplingFields(SamplingFields, frozen=True):
    """The same settings, read from SGLang's names for them."""

    seed: Seed | None = field(default=None, name="sampling_seed")
    max_tokens: Positive | None = field(default=128, name="max_new_tokens")
    min_tokens: Count | None = field(default=None, name="min_new_tokens")
    include_stop_str_in_output: bool | None = field(default=None, name="no_stop_trim")


class StreamOptions(Struct):
    """Says which events of a vLLM stream carry the token counts."""

    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class RequestFields(Struct):
    """The fields that a request to any of vLLM's generation routes has."""

    model: str | None = None
    request_id: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None


class SGLangRequestFields(RequestFields):
    """The same fields under SGLang's names. A request there names a model only to choose a LoRA adapter."""

    model: str | None = field(default=None, name="lora_path")
    request_id: str | None = field(default=None, name="rid")
