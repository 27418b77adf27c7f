"""`rl-checkpoint history`: lists a store's starts and saves, and what each restart kept and lost.

A restart keeps tokens in three ways. It *restores* those of the last save, and *rolls forward* those that
the same weights drew after it. Those of later steps, whose weights were not saved, count again as the trainer
*catches up* by training those steps again.
"""

import argparse
from itertools import groupby
from pathlib import Path

from rl_checkpoint.cli.inspect.values import date, dumps, escaped, jsonable
from rl_checkpoint.cli.terminal import require
from rl_checkpoint.errors import InvalidValueError
from rl_checkpoint.runtime.output import check_writable, whole_file
from rl_checkpoint.store.history import CATCH_UP, RECOVERY, SAVE, START, Event, read_history
from rl_checkpoint.store.reader import open_reader

_PLOT_FORMATS = (".png", ".svg", ".pdf")


def add_flags(parser: argparse.ArgumentParser) -> None:
    """Adds the flags that only `history` has."""
    parser.add_argument(
        "--plot",
        type=Path,
        metavar="FILE",
        help=f"also draw the restarts in a file that ends in {', '.join(_PLOT_FORMATS)} (default: no plot)",
    )


def run(args: argparse.Namespace) -> int:
    """Prints the history, draws it if asked, and returns the exit status."""
    if args.plot is not None:
        if args.plot.suffix.lower() not in _PLOT_FORMATS:
            raise InvalidValueError(f"--plot must end in one of {', '.join(_PLOT_FORMATS)}")
        require("plot", "matplotlib")
        check_writable(args.plot)
    store = open_reader(args.store, args.sink).store
    events = read_history(store)
    if args.json:
        print(dumps(jsonable({"store": store.location, "events": events})))
    else:
        print(*map(escaped, _lines(events) or ["The store has no history yet."]), sep="\n")
    if args.plot is not None:
        _plot([event for event in events if event["event"] == START and event["step"] is not None], args.plot)
    return 0


def _lines(events: list[Event]) -> list[str]:
    """Returns a line for each event. Saves that follow one another share one line."""
    lines = []
    for kind, group in groupby(events, lambda event: event["event"]):
        same_kind = list(group)
        if kind == SAVE:
            steps = f"{len(same_kind)} saves, the last of step" if len(same_kind) > 1 else "saved step"
            last = same_kind[-1]
            lines.append(f"{date(last['time'])}  {steps} {last['step']}: {_calls_and_tokens(last)}")
        else:
            lines += [f"{date(event['time'])}  {_describe(event)}" for event in same_kind]
    return lines


def _calls_and_tokens(event: Event) -> str:
    calls = "1 call" if event["calls"] == 1 else f"{event['calls']:,} calls"
    return f"{calls} with {event['tokens']:,} generated tokens"


def _step_range(steps: list[int]) -> str:
    return f"step {steps[0]}" if len(steps) == 1 else f"steps {steps[0]} to {steps[-1]}"


def _describe(event: Event) -> str:
    """Returns the words for a recovery, a catch-up or a start."""
    if event["event"] == RECOVERY:
        return f"recovered {event['capture']}: {_calls_and_tokens(event)}"
    if event["event"] == CATCH_UP:
        parts = []
        if event["steps"]:
            parts.append(
                f"caught up with {_step_range(event['steps'])} and gave back {event['tokens']:,} tokens"
            )
        if dropped := event["dropped_steps"]:
            parts.append(
                f"dropped {_step_range(dropped)} with {event['dropped_tokens']:,} tokens: {event['cause']}"
            )
        return ", and ".join(parts)
    if event["step"] is None:
        return "started"
    discarded = sum(event["discarded"].values())
    reasons = "; ".join(f"{tokens:,}: {reason}" for reason, tokens in event["discarded"].items())
    return (
        f"restarted at step {event['step']} after {event['downtime']:,.1f} s: {event['restored']:,} tokens "
        f"restored, {event['rolled_forward']:,} rolled forward, "
        + (f"{event['to_catch_up']:,} to catch up with, " if event.get("to_catch_up") else "")
        + f"{discarded:,} discarded"
        + (f" ({reasons})" if reasons else "")
    )


def _plot(restarts: list[Event], path: Path) -> None:
    """Draws a stacked bar of tokens for each restart, above a bar of its downtime."""
    from matplotlib.figure import Figure

    figure = Figure((8, 5), layout="constrained")
    tokens, downtime = figure.subplots(2, sharex=True, height_ratios=(3, 1))
    places = range(1, len(restarts) + 1)
    heights = [0] * len(restarts)
    parts = {
        name.replace("_", " "): [start.get(name, 0) for start in restarts]
        for name in ("restored", "rolled_forward", "to_catch_up")
    }
    for reason in dict.fromkeys(reason for start in restarts for reason in start["discarded"]):
        parts[f"discarded: {reason}"] = [start["discarded"].get(reason, 0) for start in restarts]
    for label, counts in parts.items():
        tokens.bar(places, counts, bottom=heights, label=label, hatch="//" if "discarded" in label else None)
        heights = [height + count for height, count in zip(heights, counts, strict=True)]
    tokens.set(ylabel="generated tokens", title="What each restart kept" if restarts else "No restart yet")
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    downtime.bar(places, [start["downtime"] for start in restarts], color="grey")
    downtime.set(ylabel="downtime, s", xlabel="restart")
    downtime.xaxis.get_major_locator().set_params(integer=True)
    with whole_file(path) as file:
        figure.savefig(file, format=path.suffix.lower()[1:])
