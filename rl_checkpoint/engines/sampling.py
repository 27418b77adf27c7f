"""`Sampling`: a call's sampling settings, their validation, and their form in the call's `sampling` dict."""

import dataclasses
import difflib
import json
import math
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral, Real
from typing import Any, Self

from rl_checkpoint.errors import InvalidTypeError, InvalidValueError
from rl_checkpoint.runtime import checks

_Rule = tuple[type, Callable[[Any], bool], str]
"""A number's type, the test that it must pass, and how an error message describes that test."""

_PENALTY: _Rule = (float, lambda x: abs(x) <= 1e30, "finite, and small enough for float32")
_NUMBERS: dict[str, _Rule] = {
    "seed": (int, lambda x: 0 <= x < 2**64, "from 0 to 2**64 - 1"),
    "temperature": (float, lambda x: 0 <= x < math.inf, "finite and at least 0"),
    "top_k": (int, lambda x: -1 <= x < 2**32, "at most 2**32 - 1, and 0 or -1 for off"),
    "top_p": (float, lambda x: 0 < x <= 1, "above 0 and at most 1"),
    "repetition_penalty": (float, lambda x: 0 < x < math.inf, "finite and above 0"),
    "presence_penalty": _PENALTY,
    "frequency_penalty": _PENALTY,
    "min_tokens": (int, lambda x: 0 <= x < 2**32, "from 0 to 2**32 - 1"),
    "min_p": (float, lambda x: 0 <= x <= 1, "from 0 (off) to 1"),
    "top_logprobs": (int, lambda x: 0 <= x < 2**32, "from 0 to 2**32 - 1"),
}
_TOKEN_ID: _Rule = (int, lambda x: 0 <= x < 2**32, "from 0 to 2**32 - 1")
# vLLM's server silently clamps a larger bias, and more entries than this crash its V2 model runner.
_BIAS: _Rule = (float, lambda x: -100 <= x <= 100, "from -100 to 100")
_MAX_BIASES = 1024
_GRAMMARS = ("json", "json_object", "regex", "choice", "grammar", "structural_tag")

RECORDING = ("logprobs_mode", "top_logprobs", "sampling_mask")
"""The settings that say what is recorded with each token. They hold for the whole call."""
# `to_dict` leaves these out when they are not set. Release 0.1.0 did not have them, and a saved call is
# reused only if its dict equals the one that is asked for now.
_OMITTED_IF_UNSET = ("min_p", "logit_bias", *RECORDING)

# The stages of sampling at which a log-prob can be taken.
RAW = "raw"
"""The log-softmax of the model's logits."""
ADJUSTED = "adjusted"
"""After `logit_bias`, `min_tokens` and the penalties. No call asks for this, but SGLang can report it."""
TEMPERED = "tempered"
"""After temperature too."""
PROCESSED = "processed"
"""After min-p, top-k and top-p too. This is the distribution that the token was drawn from."""

STAGES = (RAW, ADJUSTED, TEMPERED, PROCESSED)
LOGPROBS_MODES = (RAW, TEMPERED, PROCESSED)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sampling:
    """The settings that decide a call's next token, where its turn ends, and what is recorded with it.

    Pass `Sampling(...).to_dict()` as a call's `sampling`, to have the keys checked early. The names are
    vLLM's. A *turn* is the run of generated tokens since the prompt or the last context token.

    Args:
        seed: Keys the sampling noise together with the call id, so calls differ even under one seed.
        temperature: Divides the logits. 0 is greedy.
        top_k: Keeps only this many of the likeliest tokens. 0 or -1 is off.
        top_p: Keeps the smallest set of likeliest tokens that has this much probability. 1 is off.
        repetition_penalty: Penalises every token of the prompt and the response. 1 is off.
        presence_penalty: Is subtracted from the logit of each token that the current turn has.
        frequency_penalty: Is subtracted once for each time that the current turn has the token.
        min_tokens: No end token or stop string ends a turn within this many tokens.
        stop: Strings that end a turn when its text holds one. The token that completes it is kept.
        stop_token_ids: Tokens that end a turn, as the model's end token does. They are kept.
        ignore_eos: Whether to go on past the model's end token.
        structured_outputs: A grammar in vLLM's form, such as `{"json": schema}` or `{"regex": pattern}`.
        min_p: Keeps the tokens that are at least this share as likely as the best. 0 is off.
        logit_bias: Maps at most 1,024 token ids to a number from -100 to 100, which is added to their logits.
        logprobs_mode: Which log-probs are stored. "raw", the default, is those of the model's logits.
            "tempered" is after the bias, the penalties and temperature. "processed" is after min-p, top-k and
            top-p too.
        top_logprobs: How many of the likeliest tokens to record at each position, with their log-probs.
        sampling_mask: Whether to record which tokens min-p, top-k and top-p left at each position.

    Raises:
        TypeError: A setting has the wrong type.
        ValueError: A setting is out of range, or `sampling_mask` is set though no token can be ruled out.
    """

    seed: int = 0
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    min_tokens: int = 0
    stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    structured_outputs: Mapping[str, Any] | None = dataclasses.field(default=None, hash=False)
    min_p: float = 0.0
    logit_bias: Mapping[int, float] | None = dataclasses.field(default=None, hash=False)
    logprobs_mode: str | None = None
    top_logprobs: int = 0
    sampling_mask: bool = False

    def __post_init__(self) -> None:
        checked: dict[str, object] = {
            name: _number(name, getattr(self, name), rule) for name, rule in _NUMBERS.items()
        }
        stops = [self.stop] if isinstance(self.stop, str) else _items("stop", self.stop)
        checked["stop"] = tuple(_stop_string(text) for text in stops)
        checked["stop_token_ids"] = tuple(
            _number("stop_token_ids", token, _TOKEN_ID)
            for token in _items("stop_token_ids", self.stop_token_ids)
        )
        if self.structured_outputs is not None:
            checked["structured_outputs"] = _grammar(self.structured_outputs)
        if self.logit_bias is not None:
            checked["logit_bias"] = _biases(self.logit_bias) or None
        if checked["top_k"] == -1:
            checked["top_k"] = 0
        for name in ("ignore_eos", "sampling_mask"):
            if not isinstance(getattr(self, name), bool):
                raise InvalidTypeError(f"{name} must be True or False, not {getattr(self, name)!r}")
        if self.logprobs_mode not in (None, *LOGPROBS_MODES):
            raise InvalidValueError(
                f"logprobs_mode must be one of {', '.join(LOGPROBS_MODES)}, not {self.logprobs_mode!r}"
            )
        for name, value in checked.items():
            object.__setattr__(self, name, value)
        if self.sampling_mask and not self.truncates:
            raise InvalidValueError("sampling_mask needs top_k, top_p or min_p, and a temperature above 0")

    @property
    def truncates(self) -> bool:
        """Whether top-k, top-p or min-p can rule out a token. A greedy call ignores them."""
        return self.temperature > 0 and (self.top_k > 0 or self.top_p < 1 or self.min_p > 0)

    @property
    def penalises_turn(self) -> bool:
        """Whether a penalty depends on where the current turn begins."""
        return bool(self.presence_penalty or self.frequency_penalty)

    @classmethod
    def from_dict(cls, settings: Mapping[str, Any] | None) -> Self:
        """Reads and checks a call's `sampling` dict.

        Args:
            settings: The dict, or None. A key that is absent or None takes its default.

        Returns:
            The checked settings.

        Raises:
            ValueError: A value is out of range, or a key is unknown. Ignoring such a key would silently
                change the distribution.
            TypeError: A value has the wrong type.
        """
        known = [field.name for field in dataclasses.fields(cls)]
        given = {name: value for name, value in (settings or {}).items() if value is not None}
        for name in given:
            if name not in known:
                close = difflib.get_close_matches(str(name), known, n=1, cutoff=0.85)
                hint = f"did you mean {close[0]!r}?" if close else f"the settings are {', '.join(known)}"
                raise InvalidValueError(f"unknown sampling setting {name!r}; {hint}")
        return cls(**given)

    def to_dict(self) -> dict[str, Any]:
        """Converts the settings to plain data.

        Returns:
            The dict to pass as `sampling` to `Capture.begin` or a `RolloutPool`.
        """
        return {
            name: list(value) if isinstance(value, tuple) else value
            for name, value in vars(self).items()
            if value or name not in _OMITTED_IF_UNSET
        }


def has_penalty(sampling: Sampling) -> bool:
    """Whether a repetition, presence or frequency penalty is on."""
    return sampling.repetition_penalty != 1 or sampling.penalises_turn


def equal_stages(sampling: Sampling, stage: str) -> list[str]:
    """Returns the stages that give the same log-probs as `stage` under these settings, itself included.

    An engine reports log-probs at one stage, which is usually fixed when it starts. A call that asks for
    another stage can still run on it if the call's settings do nothing between the two.
    """
    adjusts = bool(sampling.logit_bias or sampling.min_tokens or has_penalty(sampling))
    # Whether the logits change on the way from each stage to the next.
    transitions = (adjusts, sampling.temperature not in (0, 1), sampling.truncates)
    changes_before = {name: sum(transitions[:index]) for index, name in enumerate(STAGES)}
    return [name for name in STAGES if changes_before[name] == changes_before[stage]]


def _number(name: str, value: Any, rule: _Rule) -> object:
    kind, allowed, expected = rule
    if isinstance(value, bool) or not isinstance(value, Integral if kind is int else Real):
        raise InvalidTypeError(f"{name} must be {'an integer' if kind is int else 'a number'}, not {value!r}")
    try:
        number = kind(value)
    except OverflowError:  # The value is too large for a float, and every rule refuses infinity.
        number = math.inf
    if not allowed(number):
        raise InvalidValueError(f"{name} must be {expected}, not {checks.shown(value)}")
    return number


def _items(name: str, value: object) -> Sequence[object]:
    if not isinstance(value, list | tuple):
        raise InvalidTypeError(f"{name} must be a list, not {value!r}")
    return value


def _biases(value: object) -> dict[object, object]:
    if not isinstance(value, Mapping):
        raise InvalidTypeError(f"logit_bias must map token ids to numbers, not be {checks.shown(value)}")
    if len(value) > _MAX_BIASES:
        raise InvalidValueError(f"logit_bias may hold {_MAX_BIASES:,} tokens, not {len(value):,}")
    biases = {}
    for key, bias in value.items():
        token = int(key) if isinstance(key, str) and key.isdecimal() else key  # JSON's keys are strings.
        biases[_number("a token of logit_bias", token, _TOKEN_ID)] = _number("logit_bias", bias, _BIAS)
    return biases


def _grammar(value: object) -> object:
    if not isinstance(value, Mapping) or sum(kind in value for kind in _GRAMMARS) != 1:
        raise InvalidValueError(
            f"structured_outputs must be a dict with one of {', '.join(_GRAMMARS)}, not {value!r}"
        )
    try:
        return json.loads(json.dumps(dict(value)))
    except (TypeError, ValueError) as error:
        raise InvalidTypeError(f"structured_outputs must hold only what JSON can: {error}") from None


def _stop_string(text: object) -> str:
    if not isinstance(text, str):
        raise InvalidTypeError(f"stop must hold strings, not {text!r}")
    # An incomplete character decodes to U+FFFD, so a stop string with U+FFFD would match unfinished text.
    if not text or any(char == "\ufffd" or "\ud800" <= char <= "\udfff" for char in text):
        raise InvalidValueError(f"a stop string must be valid text and not empty, not {text!r}")
    return text
