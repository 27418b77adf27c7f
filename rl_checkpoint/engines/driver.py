"""The interface between the streaming loop and one kind of inference engine.

A driver sends requests and says what its engine can do. It knows nothing of captures, retries or restarts.
"""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rl_checkpoint.engines.model_facts import ModelFacts
from rl_checkpoint.engines.resume import Request
from rl_checkpoint.engines.sampling import RAW, Sampling
from rl_checkpoint.runtime import checks

ABORT = "abort"


@dataclass(frozen=True, slots=True)
class Options:
    """How the engine should serve a request. None leaves the choice to the engine."""

    lora: Any = None
    priority: int | None = None
    cache_salt: str | None = None
    data_parallel_rank: int | None = None

    def __post_init__(self) -> None:
        for name, minimum in (("priority", -(2**63)), ("data_parallel_rank", 0)):
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, checks.whole_number(name, value, minimum))
        if self.cache_salt is not None:
            checks.name("cache_salt", self.cache_salt)


@dataclass(frozen=True, slots=True)
class Submission:
    """One request for a driver to send."""

    request: Request
    options: Options
    seed: int
    logprobs_stage: str
    """One of the stages that `Driver.logprobs_stages` named."""
    first_route: int
    """The call already has the routes before this row."""


@dataclass(frozen=True, slots=True)
class Delta:
    """The tokens that a request has produced since its previous delta.

    An end token must come in the same delta as its `finish_reason`.
    """

    token_ids: Sequence[int] = ()
    logprobs: Sequence[float] = ()
    finish_reason: str | None = None
    """The reason "abort" ends the request and leaves the call open."""
    routes: Any = None
    """Expert routes from row `first_route` on. Rows that the call already has are skipped."""
    policy_version: int | None = None
    """Overrides `StreamingEngine.policy_version`, for an engine that reports its own version."""
    first_route: int = 0
    top_logprobs: Sequence[Mapping[int, float]] = ()
    """For each token, the log-probs of the likeliest tokens by id. The sampled token may be there too."""
    masks: Sequence[Sequence[int]] = ()
    """For each token, the ids that truncation left."""


class Driver(ABC):
    """An inference engine, as the streaming loop sees it. The defaults assume nothing of the engine."""

    facts: ModelFacts
    gives_routes = False
    """Whether every call gets routes. A driver that sets it implements `fetch_routes`."""
    reports_versions = False
    """Whether each delta has a `policy_version`."""
    labels_tokens = False
    """Whether a stream ends by itself where the server's label for its weights changes."""
    penalises_prompt = True
    """Whether the repetition penalty counts the request's prompt, which holds the call's saved tokens."""
    logprobs_advice = "it is not known to give any other"
    """What a user can do whose call asks for log-probs of another stage."""

    @abstractmethod
    def stream(self, submission: Submission) -> AsyncGenerator[Delta, None]:
        """Sends one request and yields its deltas. Closing the generator aborts the request.

        The caller advances the request with each delta, so read what you need before the first yield.
        """

    def check(self, request: Request, options: Options) -> None:  # noqa: B027
        """Raises `EngineError` if the engine cannot serve this. Nothing of the call has changed by then."""

    async def has_processor(self) -> bool:
        """Whether the engine is known to run our logits processor."""
        return False

    async def keys_noise(self) -> bool:
        """Whether the sampling noise is known to depend only on the seed, the position and the token."""
        return False

    async def logprobs_stages(self, sampling: Sampling) -> Sequence[str]:
        """The stages of sampling whose log-probs the engine can report, the cheapest first."""
        return [RAW]

    async def fetch_routes(self, ids: list[int], first: int, options: Options) -> Delta:
        """Asks for the routes of `ids` from row `first` on."""
        raise NotImplementedError

    async def flush_cache(self) -> None:  # noqa: B027
        """Drops the engine's KV cache of the old weights, if the engine lets us do that."""
