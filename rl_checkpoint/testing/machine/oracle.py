"""What receipts, checkpoints and recoveries may hold. It does no I/O and starts no thread.

Which put lands when is up to threads. So the oracle predicts no single answer: it keeps every state
that a save may have seen of a call, and the earliest of them that an answer may still hold.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from rl_checkpoint import Ack, Prefix
from rl_checkpoint.testing.model import ModelCall


@dataclass(eq=False)
class History:
    """One call through time. A rewind is one more state, so a later state may be a shorter one."""

    now: ModelCall
    states: list[ModelCall] = field(default_factory=list)
    """The states that a cut or a background save may have seen, oldest first."""
    acked: int | None = None
    """The newest of `states` that the call's capture has acknowledged."""
    committed: int | None = None
    """The newest of `states` that a checkpoint or a recovery has held."""
    reused_id: bool = False
    """An earlier call had this id, so a search of the sink may meet that one."""

    @classmethod
    def resumed(cls, call: ModelCall, *, durable: bool) -> "History":
        floor = 0 if durable else None
        return cls(call, [call], floor, floor)

    def note(self) -> None:
        """A save may see the call as it is now."""
        if not self.states or self.states[-1] is not self.now:
            self.states.append(self.now)

    def fall_back_to(self, checkpointed: ModelCall | None) -> None:
        """The call was released and resumed by hand. It falls back to the last checkpoint or recovery."""
        self.states = self.states[self.committed or 0 :]
        self.acked = self.committed = None
        if checkpointed:
            self.states, self.committed = [checkpointed, *self.states], 0

    def check_ack(self, ack: Ack, prefix: Prefix | None) -> None:
        """Take in a cut's answer, and the prefix that its receipt restores."""
        assert (ack.status == "saved") == (ack.reason is None), f"whole: {ack} contradicts itself"
        assert (ack.status == "failed") == (prefix is None), f"durable: {ack} restores {prefix}"
        assert ack.tokens == (0 if prefix is None else len(prefix.token_ids)), f"exact: {ack} for {prefix}"
        if ack.status == "saved":
            self.acked = len(self.states) - 1
        promise = "exact" if ack.status == "saved" else "no going back"
        self.acked = self._find(prefix, self.acked, f"{promise}: a receipt")

    def check_held(self, prefix: Prefix | None, holder: str, *, knows_acks: bool) -> ModelCall | None:
        """Take in what a checkpoint or a recovery holds of the call, and return that state.

        It lacks `knows_acks` if the capture was silent and the sink could not be searched.
        """
        found = self._find(prefix, self.committed, f"no going back: {holder}")
        if knows_acks and self.acked is not None and (found is None or found < self.acked):
            found = self._find(prefix, self.acked, f"durable: {holder}")
        self.committed = found
        return None if found is None else self.states[found]

    def _find(self, prefix: Prefix | None, floor: int | None, blame: str) -> int | None:
        """The first state from `floor` on that the prefix is. States can be equal, and the first is safe."""
        if prefix is None and floor is None:
            return None
        if prefix is not None:
            for at in range(floor or 0, len(self.states)):
                if self.states[at].matches(prefix):
                    return at
            assert any(state.matches(prefix) for state in self.states), (
                f"exact: {prefix} is none of the {len(self.states)} states that the call has had"
            )
        held = "nothing" if prefix is None else f"an earlier state ({len(prefix.token_ids)} tokens)"
        raise AssertionError(
            f"{blame} holds {held} of call {self.now.call_id[:20]!r}, "
            f"of which {len(self.states[floor or 0].token_ids)} tokens were durable"
        )


@dataclass(frozen=True)
class Committed:
    """What a checkpoint holds. A call of which nothing was durable stands as None."""

    calls: Mapping[str, ModelCall | None]
    state: dict[str, Any]

    @property
    def present(self) -> dict[str, ModelCall]:
        return {call_id: call for call_id, call in self.calls.items() if call}


class Oracle:
    """The checkpoints that the store must keep, and the call ids that the job has used since it started."""

    def __init__(self) -> None:
        self.keep = 1
        self.step = 0
        self.newest_version = 0
        """The newest policy version that the job has reported."""
        self.kept: dict[int, Committed] = {}
        self.used_ids: set[str] = set()
        self.fallbacks: dict[str, ModelCall] = {}
        """The calls of the last checkpoint and of recoveries since, but for those that were too stale."""

    @property
    def newest(self) -> Committed:
        return next(reversed(self.kept.values()), Committed({}, {}))

    def commit(self, checkpoint: Committed, stale: Collection[str] = ()) -> None:
        self.fallbacks = {key: call for key, call in checkpoint.present.items() if key not in stale}
        self.kept.pop(self.step, None)
        self.kept = dict([*self.kept.items(), (self.step, checkpoint)][-self.keep :])


def is_stale(call: ModelCall, version: int | None, staleness: int | None) -> bool:
    """Whether `restore` must send the call back to its prompt."""
    if version is None:
        return False
    generated = [one for one, mask in zip(call.policy_versions, call.loss_mask, strict=True) if mask]
    too_old = staleness is not None and any(version - one > staleness for one in generated)
    return too_old or any(one > version for one in call.policy_versions)
