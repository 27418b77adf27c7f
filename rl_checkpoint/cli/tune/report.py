"""Shows a sweep's results, as a table or as JSON."""

from typing import Any

from rl_checkpoint.cli.tune.sweeps import MIN_REPEATS, Sweep

_HIGH_NOISE = 0.2


def as_table(sweep: Sweep) -> str:
    if not sweep.points:
        return f"\n{sweep.setting}: not measured, as {MIN_REPEATS} rounds did not fit. Raise --seconds."
    rounds = len(sweep.points[0].rates)
    lines = [
        f"\n{sweep.setting:<14}{'tokens/s':>14}{'noise':>14}   (median of {rounds}, all writers together)"
    ]
    for point in sweep.points:
        notes = {
            "chosen": point is sweep.chosen,
            "best": point is sweep.best,
            "slower": point in sweep.slower,
        }
        marks = ", ".join(note for note, holds in notes.items() if holds)
        lines.append(f"{point.value or 'unpinned':>14}{point.rate:>14,.0f}{point.noise:>14,.0f}   {marks}")
    lines.append(_verdict(sweep))
    if max(sweep.chosen.noise, sweep.best.noise) > _HIGH_NOISE * sweep.best.rate:
        lines.append("The noise is high: raise --seconds, or use a quieter node.")
    return "\n".join(map(str.rstrip, lines))


def _verdict(sweep: Sweep) -> str:
    if sweep.setting == "threads":
        free, pinned = sweep.points
        ratio = f"{pinned.rate / free.rate:.2f} times" if free.rate else "more than"
        within = "" if free.slower_than(pinned) or pinned.slower_than(free) else ", which is within noise"
        return f"With matrix products beside each cut, pinning gives {ratio} the throughput{within}."
    if sweep.at_limit:
        return f"Cuts this small cannot use more than {sweep.chosen.value}, so a higher setting is kept."
    if sweep.chosen is sweep.points[-1]:
        return f"Throughput has not levelled off at {sweep.chosen.value}, the most that was tried."
    slower = f", and is slower at {', '.join(str(p.value) for p in sweep.slower)}" if sweep.slower else ""
    return f"Throughput levels off at {sweep.chosen.value}{slower}."


def as_json(sweep: Sweep) -> dict[str, Any] | None:
    if not sweep.points:
        return None
    return {
        "chosen": sweep.chosen.value,
        "at_limit": sweep.at_limit,
        "best": sweep.best.value,
        "slower": [point.value for point in sweep.slower],
        "points": [
            {"value": p.value, "tokens_per_second": p.rate, "noise": p.noise, "repeats": p.rates}
            for p in sweep.points
        ],
    }
