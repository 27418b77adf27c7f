"""What goes wrong with the sink during one operation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from hypothesis import strategies as st

from rl_checkpoint.testing import strategies
from rl_checkpoint.testing.faults import Fault, Method
from rl_checkpoint.testing.machine.job import Job

T = TypeVar("T")

# A put that lies is no fault that a cut can see. The rule `damage` covers those.
_SEEN: list[Fault] = ["raise_before", "raise_after", "hang", "land_late"]


@dataclass(frozen=True)
class Trouble:
    """Arguments for `FaultySink.inject`. The default is no trouble."""

    schedule: Sequence[Fault | None] = ()
    on: Method = "put"
    repeat: bool = False


NO_TROUBLE = Trouble()
_FAULTS = st.sampled_from(_SEEN)
PUT_TROUBLE = st.builds(Trouble, strategies.fault_schedules(_SEEN))
FAILING_PUTS = st.just(Trouble(["raise_before"], repeat=True)) | st.builds(
    lambda first, rest: Trouble([first, *rest]), _FAULTS, strategies.fault_schedules(_SEEN)
)
"""Trouble that the very first put meets."""
READ_TROUBLE = st.builds(
    Trouble,
    st.tuples(_FAULTS) | st.tuples(st.none(), _FAULTS),
    st.sampled_from(["keys", "get"]),
    st.booleans(),
)
DELETE_TROUBLE = st.builds(Trouble, st.tuples(_FAULTS), st.just("delete"), st.booleans())


class Exposure:
    """Runs one operation on a sink that is in trouble, and tells afterwards what it met."""

    def __init__(self, job: Job, trouble: Trouble) -> None:
        self._job, self._trouble = job, trouble
        self._since = len(job.sink.fired)

    @property
    def fired(self) -> list[str]:
        return self._job.sink.fired[self._since :]

    def hung(self) -> bool:
        return any(fault.endswith(("hang", "land_late")) for fault in self.fired)

    def run(self, operation: Callable[[], T], what: str) -> T:
        job, trouble = self._job, self._trouble
        job.make_room_for_puts()
        job.sink.inject(*trouble.schedule, on=trouble.on, repeat=trouble.repeat)
        try:
            result = job.patiently(operation, f"{what} under {trouble}", self.hung)
            if trouble.on in ("keys", "delete"):  # A save's sweep is to meet the trouble too.
                job.wait_for_sweep(self.hung)
            return result
        finally:
            job.sink.inject(on=trouble.on)
            if trouble.on != "put":
                job.settle()
