"""A call's sampling parameters: their validation, and their form in the call's `sampling` dict."""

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

_NUMBERS: dict[str, _Rule] = {
    "seed": (int, lambda x: 0 <= x < 2**64, "from 0 to 2**64 - 1"),
    "temperature": (float, lambda x: 0 <= x < math.inf, "finite and at least 0"),
    "top_k": (int, lambda x: 0 <= x < 2**32, "from 0 (off) to 2**32 - 1"),
    "top_p": (float, lambda x: 0 < x <= 1, "above 0 and at most 1"),
    "repetition_penalty": (float, lambda x: 0 < x < math.inf, "finite and above 0"),
    "presence_penalty": (float, math.isfinite, "finite"),
    "frequency_penalty": (float, math.isfinite, "finite"),
    "min_tokens": (int, lambda x: 0 <= x < 2**32, "from 0 to 2**32 - 1"),
}
_TOKEN_ID: _Rule = (int, lambda x: 0 <= x < 2**32, "from 0 to 2**32 - 1")
_GRAMMARS = ("json", "json_object", "regex", "choice", "grammar", "structural_tag")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sampling:
    """The settings that decide a call's next token and where its turn ends. The names are vLLM's."""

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
        if not isinstance(self.ignore_eos, bool):
            raise InvalidTypeError(f"ignore_eos must be True or False, not {self.ignore_eos!r}")
        for name, value in checked.items():
            object.__setattr__(self, name, value)

    @classmethod
    def from_dict(cls, settings: Mapping[str, Any] | None) -> Self:
        """Reads a call's `sampling`. A key that is absent or None takes its default.

        An unknown key is an error, because ignoring it would silently change the distribution.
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
        """Every setting, defaults included, in the form that `Capture.begin(sampling=...)` stores."""
        return {name: list(v) if isinstance(v, tuple) else v for name, v in vars(self).items()}


def _number(name: str, value: Any, rule: _Rule) -> object:
    kind, allowed, expected = rule
    if isinstance(value, bool) or not isinstance(value, Integral if kind is int else Real):
        raise InvalidTypeError(f"{name} must be {'an integer' if kind is int else 'a number'}, not {value!r}")
    try:
        number = kind(value)
    except OverflowError:  # It is too large for a float, and every rule refuses infinity.
        number = math.inf
    if not allowed(number):
        raise InvalidValueError(f"{name} must be {expected}, not {_shown(value)}")
    return number


def _shown(number: object) -> str:
    try:
        return checks.shown(number)
    except ValueError:  # Python refuses to print an integer of thousands of digits.
        return "a number of thousands of digits"


def _items(name: str, value: object) -> Sequence[object]:
    if not isinstance(value, list | tuple):
        raise InvalidTypeError(f"{name} must be a list, not {value!r}")
    return value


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
