"""Searching the sink for what silent captures streamed after their last answers."""

from collections.abc import Callable, Sequence
from contextlib import suppress

from rl_checkpoint.checkpoint.handles import Handle, SilentError
from rl_checkpoint.checkpoint.incarnations import Incarnation, Search
from rl_checkpoint.checkpoint.run import Run
from rl_checkpoint.errors import CheckpointError, TimedOutError
from rl_checkpoint.read.fetch import Fetcher
from rl_checkpoint.read.streamed_records import Query, Streamed, find_streamed
from rl_checkpoint.runtime.clock import Deadline
from rl_checkpoint.runtime.pool import spawn

_SEARCHERS = 16  # Each is sent all the known chains.


def search(
    run: Run,
    is_silent: Callable[[Incarnation], bool],
    call_ids: list[str],
    workers: Sequence[Handle],
    reading: Deadline,
    limit: Deadline | None = None,
) -> dict[str, str]:
    """Tell the run's incarnations what is found of these calls, and return the calls that met damage.

    Progress renews `reading`. At `limit` this raises, but the search goes on, so that even on a slow sink
    a later save gains by it.
    """
    if limit and run.slow_search:
        if not run.slow_search.wait(limit):
            raise TimedOutError("an earlier save's search of the sink is still under way")
        earlier, run.slow_search = run.slow_search, None
        with suppress(CheckpointError):
            earlier.result().apply()
    fetcher = Fetcher(run.sink, reading)
    unreported = run.incarnations.unreported(spawn(fetcher.listing).result(limit))
    silent = {one: one.heard for one in run.incarnations.select(is_silent) if one.source in unreported}
    keys = {one.source: unreported[one.source] for one in silent}
    if not keys or not call_ids:
        return {}

    task = spawn(lambda: Search(find_through(workers, fetcher, Query(keys, call_ids)), silent))
    if not task.wait(limit):
        run.slow_search = task
        raise TimedOutError("the sink did not answer within the save's timeout")
    found = task.result()
    found.apply()
    return found.streamed.problems


def find_through(workers: Sequence[Handle], fetcher: Fetcher, query: Query) -> Streamed:
    """Share a search out among workers, to keep tokens out of the driver. It stands in for a silent one."""
    sources = list(query.keys)
    count = min(len(sources), len(workers) or 1, _SEARCHERS)

    def find(at: int) -> Streamed:
        share = query._replace(keys={source: query.keys[source] for source in sources[at::count]})
        for worker in workers[at : at + 1]:
            with suppress(SilentError):
                return worker.find_streamed(share, fetcher.deadline)
        return find_streamed(fetcher, share)

    whole = Streamed.nothing()
    for task in [spawn(find, at) for at in range(count)]:
        for merged, part in zip(whole, task.result(), strict=True):
            merged.update(part)  # type: ignore[attr-defined]
    return whole
