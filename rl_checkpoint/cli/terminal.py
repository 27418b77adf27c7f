"""What the commands print for their user: safe text, the extra to install, and `generate`'s progress."""

import importlib.util
import io
import json
import shutil
import sys
import threading
from contextlib import suppress
from typing import Any

from rl_checkpoint.errors import CheckpointError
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


def require(extra: str, *modules: str) -> None:
    """Raises an error that names `extra` unless all of `modules` are installed. None of them is imported."""
    for module in modules:
        if importlib.util.find_spec(module) is None:
            raise CheckpointError(
                f"{module} is not installed: install rl-checkpoint with its extra [{extra}]"
            )


def one_line(text: str) -> str:
    """Returns the text on one line, with terminal escapes and other unprintable characters spelled out."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in " ".join(text.split()))


class EventPrinter:
    """Prints the events of `generate`: as a bar and sentences on stderr, or as JSON lines on stdout.

    This is the command's `EventReporter`. Any thread may call it.
    """

    def __init__(self, *, as_json: bool) -> None:
        self._as_json = as_json
        self._is_terminal = sys.stderr.isatty()
        self._lock = threading.Lock()
        self._next_progress = Deadline(Clock(), 0)
        self._saved_note = ""
        self._finished_before = 0
        self._bar: Any = None

    def __call__(self, event: str, **fields: Any) -> None:
        with self._lock:
            if self._as_json:
                print(json.dumps({"event": event, **fields}), flush=True)
            elif event == "saved":
                self._saved_note = "" if self._is_terminal else f", {fields['tokens']:,} saved"
            elif event != "progress":
                self._finished_before = fields.get("finished", self._finished_before)
                if event == "done" and self._bar is not None:
                    self._bar.n = fields["calls"]
                self._print_sentence(one_line(_SENTENCES[event].format(**fields)), is_last=event != "warning")
            elif self._next_progress.expired or fields["finished"] == fields["calls"]:
                self._progress(**fields)

    def warn(self, message: str) -> None:
        """Prints a warning, and never raises."""
        with suppress(OSError):  # If the output's reader is gone, the next event raises the error.
            self("warning", message=message)

    def close(self) -> None:
        """Ends the bar that is being redrawn on a terminal, if there is one."""
        if self._bar is not None:
            self._bar.close()
            self._bar = None

    def _print_sentence(self, text: str, *, is_last: bool) -> None:
        if is_last:
            self.close()
        elif self._bar is not None and self._is_terminal:
            self._bar.clear()
        print(text, file=sys.stderr, flush=True)

    def _progress(self, calls: int, finished: int, generated: int, tokens_per_second: float) -> None:
        self._next_progress = Deadline(Clock(), _TERMINAL_SECONDS if self._is_terminal else _LOG_SECONDS)
        if self._bar is None:
            self._bar = self._new_bar(calls)
        self._bar.n = finished
        tokens = f"{generated:,} new tokens, {tokens_per_second:,.0f}/s{self._saved_note}"
        self._bar.set_postfix_str(tokens, refresh=self._is_terminal)
        if not self._is_terminal:
            print(self._bar, file=sys.stderr, flush=True)

    def _new_bar(self, calls: int) -> Any:
        """Makes the bar, whose time left is estimated from this process's samples alone.

        If stderr is a log file, tqdm draws nothing there, and `_progress` prints the bar as whole lines.
        """
        from tqdm import tqdm

        style: dict[str, Any] = {"ncols": shutil.get_terminal_size().columns - 1, "nrows": 2}
        if not self._is_terminal:
            style = {"file": io.StringIO(), "ncols": _LOG_COLUMNS, "ascii": True}
        return tqdm(total=calls, initial=self._finished_before, bar_format=_BAR, smoothing=0, **style)
