"""Reports the events of `generate`: as a bar and sentences on stderr, or as JSON lines on stdout."""

import io
import json
import shutil
import sys
import threading
from contextlib import suppress
from typing import Any

from rl_checkpoint.cli.terminal import one_line
from rl_checkpoint.runtime.clock import Clock, Deadline

_SENTENCES = {
    "warning": "warning: {message}",
    "started": "Starting {calls:,} samples with seed {seed}.",
    "recovered": "Recovered {tokens:,} tokens: {finished:,}/{calls:,} samples finished, {partial:,} partial.",
    "stopped": "Stopped by {reason}. Run the same command again to continue.",
    "done": "Wrote {calls:,} samples to {out}: {generated:,} tokens generated in {seconds:,.1f} s.",
}
_BAR = "{percentage:3.0f}%|{bar}| {remaining} left, {n:,}/{total:,} samples{postfix}"
_TERMINAL_SECONDS = 0.1
_LOG_SECONDS = 5.0
_LOG_COLUMNS = 120


class Report:
    """Prints events. Call it with an event's name and fields, from any thread."""

    def __init__(self, *, as_json: bool) -> None:
        self._as_json = as_json
        self._terminal = sys.stderr.isatty()
        self._lock = threading.Lock()
        self._next_progress = Deadline(Clock(), 0)
        self._saved = ""
        self._recovered = 0
        self._bar: Any = None

    def __call__(self, event: str, **fields: Any) -> None:
        with self._lock:
            if self._as_json:
                print(json.dumps({"event": event, **fields}), flush=True)
            elif event == "saved":
                self._saved = "" if self._terminal else f", {fields['tokens']:,} saved"
            elif event != "progress":
                self._recovered = fields.get("finished", self._recovered)
                if event == "done" and self._bar is not None:
                    self._bar.n = fields["calls"]
                self._say(one_line(_SENTENCES[event].format(**fields)), is_last=event != "warning")
            elif self._next_progress.expired or fields["finished"] == fields["calls"]:
                self._progress(**fields)

    def warn(self, message: str) -> None:
        with suppress(OSError):  # If nobody reads the output any more, the next event raises that.
            self("warning", message=message)

    def close(self) -> None:
        """Ends the bar that is being redrawn on a terminal, if there is one."""
        if self._bar is not None:
            self._bar.close()
            self._bar = None

    def _say(self, text: str, *, is_last: bool) -> None:
        if is_last:
            self.close()
        elif self._bar is not None and self._terminal:
            self._bar.clear()
        print(text, file=sys.stderr, flush=True)

    def _progress(self, calls: int, finished: int, generated: int, tokens_per_second: float) -> None:
        self._next_progress = Deadline(Clock(), _TERMINAL_SECONDS if self._terminal else _LOG_SECONDS)
        if self._bar is None:
            self._bar = self._new_bar(calls)
        self._bar.n = finished
        tokens = f"{generated:,} new tokens, {tokens_per_second:,.0f}/s{self._saved}"
        self._bar.set_postfix_str(tokens, refresh=self._terminal)
        if not self._terminal:
            print(self._bar, file=sys.stderr, flush=True)

    def _new_bar(self, calls: int) -> Any:
        """The time left counts only this run's samples. A log gets whole lines, so tqdm draws none there."""
        from tqdm import tqdm

        style: dict[str, Any] = {"ncols": shutil.get_terminal_size().columns - 1, "nrows": 2}
        if not self._terminal:
            style = {"file": io.StringIO(), "ncols": _LOG_COLUMNS, "ascii": True}
        return tqdm(total=calls, initial=self._recovered, bar_format=_BAR, smoothing=0, **style)
