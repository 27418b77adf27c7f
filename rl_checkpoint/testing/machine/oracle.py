"""The state machine's oracle: what receipts, checkpoints and recoveries may hold. It does no I/O.

A *cut* writes a capture's calls to the sink, and its *receipt* has an acknowledgement (*ack*) for each call.
Threads decide which put lands when, so the oracle predicts no single result. It keeps every state of a call
that a save may have seen, and the earliest of those that a result may still hold.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from itertools import compress
from typing import Any

from rl_checkpoint import Ack, Prefix
from rl_checkpoint.testing.model import ModelCall


@dataclass(eq=False)
class CallHistory:
    """The states that one call has had. A rewind adds a state, so a later state may be a shorter one."""

    current: ModelCall
    states: list[ModelCall] = field(default_factory=list)
    """The states that a cut or a background save may have seen, oldest first."""
    acked: int | None = None
    """The index of the newest state that the call's capture has acknowledged."""
    committed: int | None = None
    """The index of the newest state that a checkpoint or a recovery has held."""
    reused_id: bool = False
    """Whether an earlier call had this id, so a search of the sink may meet that one."""

    @classmethod
    def resumed(cls, call: ModelCall, *, durable: bool) -> "CallHistory":
        """Returns the history of a call that has just been resumed. If `durable`, no result may have less."""
        earliest = 0 if durable else None
        return cls(call, [call], earliest, earliest)

    def record_state(self) -> None:
        """Adds the present state to those that a save may have seen."""
        if not self.states or self.states[-1] is not self.current:
            self.states.append(self.current)

    def fall_back_to(self, checkpointed: ModelCall | None) -> None:
        """Notes that the call was released and resumed by hand, which voids its acks.

        Until the call is written again, a save may hold `checkpointed`: its state in the last checkpoint or
        recovery, if it has one.
        """
        self.states = self.states[self.committed or 0 :]
        self.acked = None
        self.committed = None
        if checkpointed:
            self.states = [checkpointed, *self.states]
            self.committed = 0

    def check_ack(self, ack: Ack, prefix: Prefix | None) -> None:
        """Checks a cut's ack against the prefix that its receipt restores, and notes how far it reaches."""
        assert (ack.status == "saved") == (ack.reason is None), f"whole: {ack} contradicts itself"
        assert (ack.status == "failed") == (prefix is None), f"durable: {ack} restores {prefix}"
        assert ack.tokens == (0 if prefix is None else len(prefix.token_ids)), f"exact: {ack} for {prefix}"
        if ack.status == "saved":
            self.acked = len(self.states) - 1
        guarantee = "exact" if ack.status == "saved" else "no going back"
        self.acked = self._find(prefix, self.acked, f"{guarantee}: a receipt")

    def check_held(self, prefix: Prefix | None, holder: str, *, knows_acks: bool) -> ModelCall | None:
        """Checks what a checkpoint or a recovery holds of the call, and returns that state, or None.

        `holder` says which of the two it is, for a failure's message. With `knows_acks`, the holder must have
        all that was acknowledged. Pass False if the capture was silent and the sink could not be searched.
        """
        found = self._find(prefix, self.committed, f"no going back: {holder}")
        if knows_acks and self.acked is not None and (found is None or found < self.acked):
            found = self._find(prefix, self.acked, f"durable: {holder}")
        self.committed = found
        return None if found is None else self.states[found]

    def _find(self, prefix: Prefix | None, earliest: int | None, failure: str) -> int | None:
        """Returns the index of the first state from `earliest` on that matches the prefix, or fails the test.

        Two states can be equal. Taking the first is safe, since it asks the least of later results.
        """
        if prefix is None and earliest is None:
            return None
        if prefix is not None:
            for index in range(earliest or 0, len(self.states)):
                if self.states[index].matches(prefix):
                    return index
            assert any(state.matches(prefix) for state in self.states), (
                f"exact: {prefix} is none of the {len(self.states)} states that the call has had"
            )
        held = "nothing" if prefix is None else f"an earlier state ({len(prefix.token_ids)} tokens)"
        raise AssertionError(
            f"{failure} holds {held} of call {self.current.call_id[:20]!r}, "
            f"of which {len(self.states[earliest or 0].token_ids)} tokens were durable"
        )


@dataclass(frozen=True)
class ExpectedCheckpoint:
    """What a checkpoint must hold. A call of which nothing was durable has the value None."""

    calls: Mapping[str, ModelCall | None]
    state: dict[str, Any]

    @property
    def present(self) -> dict[str, ModelCall]:
        """The calls of which the checkpoint has something."""
        return {call_id: call for call_id, call in self.calls.items() if call}


class Oracle:
    """The checkpoints that the store must keep, and the call ids that the job has used since it started."""

    def __init__(self) -> None:
        self.keep = 1
        """How many steps the store keeps."""
        self.step = 0
        """The trainer's present step."""
        self.newest_version = 0
        """The newest policy version that the job has reported."""
        self.kept: dict[int, ExpectedCheckpoint] = {}
        """The checkpoints that the store must have, by step, in the order of their commits."""
        self.used_ids: set[str] = set()
        self.fallbacks: dict[str, ModelCall] = {}
        """The calls of the last checkpoint and of recoveries since, except those that were too stale."""

    @property
    def newest(self) -> ExpectedCheckpoint:
        """The last checkpoint that was committed, or an empty one before the first."""
        return next(reversed(self.kept.values()), ExpectedCheckpoint({}, {}))

    def commit(self, checkpoint: ExpectedCheckpoint, stale: Collection[str] = ()) -> None:
        """Notes a checkpoint of the present step. `stale` names calls that went back to their prompts."""
        self.fallbacks = {key: call for key, call in checkpoint.present.items() if key not in stale}
        self.kept.pop(self.step, None)
        self.kept[self.step] = checkpoint
        self.kept = dict(list(self.kept.items())[-self.keep :])


def is_stale(call: ModelCall, version: int | None, staleness: int | None) -> bool:
    """Returns whether `restore` must send the call back to its prompt.

    `version` and `staleness` are the `policy_version` and the `max_staleness` that `restore` was given.
    """
    if version is None:
        return False
    oldest_generated = min(compress(call.policy_versions, call.loss_mask), default=version)
    is_too_old = staleness is not None and version - oldest_generated > staleness
    return is_too_old or max(call.policy_versions, default=version) > version
