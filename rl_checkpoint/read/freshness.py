"""Which policy versions a restarted trainer accepts."""

from collections.abc import Sequence
from typing import NamedTuple

from rl_checkpoint.errors import InvalidValueError
from rl_checkpoint.format.columns import Objects
from rl_checkpoint.runtime import checks

_SENT_BACK = "sent back to its prompt: "


def is_objection(problem: str) -> bool:
    """Whether a call's problem is its policy versions, and not damage."""
    return problem.startswith(_SENT_BACK)


class Freshness(NamedTuple):
    """The trainer's policy version, and how far behind it a token may be. The default accepts everything."""

    policy_version: int | None = None
    max_staleness: int | None = None

    @classmethod
    def checked(cls, policy_version: int | None, max_staleness: int | None) -> "Freshness":
        if policy_version is None:
            if max_staleness is not None:
                raise InvalidValueError("max_staleness needs the trainer's policy_version to count from")
            return cls()
        return cls(
            checks.whole_number("policy_version", policy_version),
            None if max_staleness is None else checks.whole_number("max_staleness", max_staleness),
        )

    def objections(self, spans: Objects) -> dict[int, str]:
        """Given each call's spans: the place of each call that must go back to its prompt, and why."""
        if self.policy_version is None:
            return {}
        listed = spans.tolist()
        reasons = {its: why for its in set(listed) if (why := self._objection(its))}
        return {place: reasons[its] for place, its in enumerate(listed) if its in reasons} if reasons else {}

    def _objection(self, spans: Sequence[int]) -> str | None:
        """Why a call with these spans must go back to its prompt, if it must."""
        if self.policy_version is None or not spans:
            return None
        if spans[-2] > self.policy_version:
            return (
                f"{_SENT_BACK}it holds tokens of policy version {spans[-2]}, "
                f"newer than the trainer's {self.policy_version}"
            )
        oldest = next((spans[at + 1] for at in range(0, len(spans), 3) if spans[at + 2]), self.policy_version)
        if self.max_staleness is not None and self.policy_version - oldest > self.max_staleness:
            return (
                f"{_SENT_BACK}it holds stale tokens of policy version {oldest}, over {self.max_staleness} "
                f"behind the trainer's {self.policy_version}"
            )
        return None
