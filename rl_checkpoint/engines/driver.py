"""`Driver`: the interface between `StreamingEngine` and one kind of inference engine.

A driver sends requests and says what its engine can do. It knows nothing of captures, retries or restarts. To
support a new engine, implement a driver.
"""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rl_checkpoint.engines.model_facts import ModelFacts
from rl_checkpoint.engines.resume import TurnRequest
from rl_checkpoint.engines.sampling import RAW, Sampling
from rl_checkpoint.runtime import checks

ABORT = "abort"
"""The finish reason of a request that the engine has ended early. Its call stays open."""


@dataclass(frozen=True, slots=True)
class EngineOptions:
    """The arguments of `generate` that go to the engine with each request. None lets the engine choose."""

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

    request: TurnRequest
    options: EngineOptions
    seed: int
    """The seed to send, in place of the one in the call's sampling settings."""
    logprobs_stage: str
    """One of the stages that `Driver.logprobs_stages` named."""
    first_route: int
    """The first row of expert routes that the call lacks."""


@dataclass(frozen=True, slots=True)
class Delta:
    """The tokens that a request has produced since its previous delta.

    An end token must come in the same delta as its `finish_reason`.
    """

    token_ids: Sequence[int] = ()
    logprobs: Sequence[float] = ()
    finish_reason: str | None = None
    """Set in the last delta. The reason "abort" ends the request and leaves the call open."""
    routes: Any = None
    """Expert routes from row `first_route` on. Rows that the call already has are skipped."""
    policy_version: int | None = None
    """Overrides `StreamingEngine.policy_version`, for an engine that reports its own version."""
    first_route: int = 0
    top_logprobs: Sequence[Mapping[int, float]] = ()
    """For each token, the log-probs of the likeliest tokens by id. The sampled token may be there too."""
    masks: Sequence[Sequence[int]] = ()
    """For each token, the ids that min-p, top-k and top-p left to draw from."""


class Driver(ABC):
    """An inference engine as `StreamingEngine` sees it. The defaults assume nothing of the engine."""

    facts: ModelFacts
    """What the driver knows of the model."""
    gives_routes = False
    """Whether every call gets routes. A driver that sets it implements `fetch_routes`."""
    reports_versions = False
    """Whether each delta has a `policy_version`."""
    labels_tokens = False
    """Whether a stream ends by itself when the server's `weight_version` changes."""
    penalises_prompt = True
    """Whether the repetition penalty counts the request's prompt, which holds the call's saved tokens."""
    logprobs_advice = "it is not known to give any other"
    """Advice for the error message when a call asks for log-probs that the engine does not give."""

    @abstractmethod
    def stream(self, submission: Submission) -> AsyncGenerator[Delta, None]:
        """Sends one request. Closing the generator must abort the request.

        Args:
            submission: What to send. The caller advances its `request` with each delta, so read what you need
                from it before the first yield.

        Yields:
            The new tokens, as they come.

        Raises:
            TransientError: The request has failed, and a retry may help.
            EngineError: The request has failed for good.
        """

    def check(self, request: TurnRequest, options: EngineOptions) -> None:  # noqa: B027
        """Refuses a request that the engine cannot serve, before anything of the call has changed.

        Args:
            request: The turn that is about to be sent.
            options: The options that it would be sent with.

        Raises:
            EngineError: The engine cannot serve these settings.
        """

    async def has_processor(self) -> bool:
        """Finds out whether presence and frequency penalties can continue from saved tokens.

        Returns:
            Whether the engine is known to run our logits processor, `KeyedSampler`.
        """
        return False

    async def keys_noise(self) -> bool:
        """Finds out whether a resumed call can keep its seed.

        Returns:
            Whether the sampling noise is known to depend only on the seed, the position and the token.
        """
        return False

    async def logprobs_stages(self, sampling: Sampling) -> Sequence[str]:
        """Finds out which log-probs the engine can report.

        Args:
            sampling: The call's settings.

        Returns:
            Names from `sampling.STAGES`, the cheapest first.
        """
        return [RAW]

    async def fetch_routes(self, ids: list[int], first: int, options: EngineOptions) -> Delta:
        """Asks for expert routes without generating. Only a driver with `gives_routes` implements it.

        Args:
            ids: The tokens whose routes are wanted, from the start of the prompt.
            first: The first row that is wanted.
            options: The call's options.

        Returns:
            A delta with `routes`, `first_route` and `finish_reason`, and no tokens.

        Raises:
            EngineError: The request has failed, or the engine gives no routes.
        """
        raise NotImplementedError

    async def flush_cache(self) -> None:  # noqa: B027
        """Keeps later requests from using the KV cache of the old weights. It runs after each update.

        Raises:
            EngineError: The cache could not be dropped.
        """
