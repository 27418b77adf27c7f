"""The staleness rule of a restore: which policy versions a restarted trainer accepts in a call.

A call is reset to its prompt if it has tokens of a newer version than the trainer's weights, which a restart
from an older checkpoint causes, or generated tokens more than `max_staleness` versions older.
"""

from collections.abc import Sequence
from typing import NamedTuple

from rl_checkpoint.errors import InvalidValueError
from rl_checkpoint.format.arrays import Objects
from rl_checkpoint.runtime import checks

_SENT_BACK = "sent back to its prompt: "


def is_version_problem(problem: str) -> bool:
    """Returns whether a call's problem message is about its policy versions, and not about damage."""
    return problem.startswith(_SENT_BACK)


class Freshness(NamedTuple):
    """The trainer's policy version, and how far behind it a token may be. The default accepts everything."""

    policy_version: int | None = None
    max_staleness: int | None = None

    @classmethod
    def checked(cls, policy_version: int | None, max_staleness: int | None) -> "Freshness":
        """Checks a user's arguments. Raises `InvalidValueError` or `InvalidTypeError`."""
        if policy_version is None:
            if max_staleness is not None:
                raise InvalidValueError("max_staleness needs the trainer's policy_version to count from")
            return cls()
        return cls(
            checks.whole_number("policy_version", policy_version),
            None if max_staleness is None else checks.whole_number("max_staleness", max_staleness),
        )

    def rejections(self, spans: Objects) -> dict[int, str]:
        """Given each call's spans, returns why each rejected call must be reset, by the call's index."""
        if self.policy_version is None:
            return {}
        listed = spans.tolist()
        # Many calls have the same spans, so each distinct tuple is judged once.
        reasons = {call_spans: why for call_spans in set(listed) if (why := self._rejection(call_spans))}
        if not reasons:
            return {}
        return {
            index: reasons[call_spans] for index, call_spans in enumerate(listed) if call_spans in reasons
        }

    def _rejection(self, spans: Sequence[int]) -> str | None:
        """Returns why a call with these spans must be reset to its prompt, or None if it is accepted."""
        if self.policy_version is None or not spans:
            return None
        # The spans are flat triples of start, policy version and loss mask, and versions never fall.
        newest = spans[-2]
        if newest > self.policy_version:
            return (
                f"{_SENT_BACK}it holds tokens of policy version {newest}, "
                f"newer than the trainer's {self.policy_version}"
            )
        generated_versions = (spans[at + 1] for at in range(0, len(spans), 3) if spans[at + 2])
        oldest = next(generated_versions, self.policy_version)
        if self.max_staleness is not None and self.policy_version - oldest > self.max_staleness:
            return (
                f"{_SENT_BACK}it holds stale tokens of policy version {oldest}, over {self.max_staleness} "
                f"behind the trainer's {self.policy_version}"
            )
        return None
