"""Reports the events of `generate`: as sentences on stderr, or as JSON lines on stdout."""

import json
import sys
import threading
from typing import Any

from rl_checkpoint.cli.terminal import one_line
from rl_checkpoint.runtime.clock import Clock, Deadline

_SENTENCES = {
    "warning": "warning: {message}",
    "started": "Starting {calls:,} samples.",
    "recovered": "Recovered {tokens:,} tokens: {finished:,}/{calls:,} samples finished, {partial:,} partial.",
    "progress": "{finished:,}/{calls:,} samples, {generated:,} new tokens, {tokens_per_second:,.1f} a second",
    "stopped": "Stopped by {reason}. Run the same command again to continue.",
    "done": "Wrote {calls:,} samples to {out}: {generated:,} tokens generated in {seconds:,.1f} s.",
}
_TERMINAL_SECONDS = 0.1
_LOG_SECONDS = 5.0


class Report:
    """Prints events. Call it with an event's name and fields, from any thread."""

    def __init__(self, *, as_json: bool) -> None:
        self._as_json = as_json
        self._terminal = sys.stderr.isatty()
        self._lock = threading.Lock()
        self._next_progress = Deadline(Clock(), 0)
        self._saved = ""
        self._line_open = False

    def __call__(self, event: str, **fields: Any) -> None:
        with self._lock:
            if self._as_json:
                print(json.dumps({"event": event, **fields}), flush=True)
            elif event == "saved":
                self._saved = f"; {fields['tokens']:,} tokens in the last checkpoint"
            elif event != "progress":
                self.close()
                print(one_line(_SENTENCES[event].format(**fields)), file=sys.stderr, flush=True)
            elif self._next_progress.expired or fields["finished"] == fields["calls"]:
                self._progress(_SENTENCES[event].format(**fields) + self._saved)

    def close(self) -> None:
        """Ends the progress line that is being redrawn on a terminal, if there is one."""
        if self._line_open:
            print(file=sys.stderr)
            self._line_open = False

    def _progress(self, text: str) -> None:
        self._next_progress = Deadline(Clock(), _TERMINAL_SECONDS if self._terminal else _LOG_SECONDS)
        self._line_open = self._terminal
        print(f"\r{text}\x1b[K" if self._terminal else f"{text}\n", end="", file=sys.stderr, flush=True)
