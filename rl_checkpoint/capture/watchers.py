"""Tells those who wait for a call, as `until_saved` does, that it has been saved."""

from collections.abc import Callable

from rl_checkpoint.capture.call_table import CallTable


class Watchers:
    """The callbacks that wait until a call has nothing unsaved. Waiting never starts a save.

    They must not block, as they run under the call table's lock.
    """

    def __init__(self, calls: CallTable) -> None:
        self._calls = calls
        self._waiting: dict[Callable[[], None], str] = {}

    def add(self, call_id: str, callback: Callable[[], None]) -> None:
        with self._calls.lock:
            self._calls.check_open()
            self._calls.find(call_id)
            if self._is_settled(call_id):
                callback()
            else:
                self._waiting[callback] = call_id

    def remove(self, callback: Callable[[], None]) -> None:
        with self._calls.lock:
            self._waiting.pop(callback, None)

    def check(self) -> None:
        """Call back for each call that is saved or released, or for all once the capture is closed."""
        if not self._waiting:
            return
        with self._calls.lock:
            for callback, call_id in list(self._waiting.items()):
                if self._calls.closed or self._is_settled(call_id):
                    del self._waiting[callback]
                    callback()

    def _is_settled(self, call_id: str) -> bool:
        return call_id not in self._calls.live or self._calls.is_saved(self._calls.find(call_id))
