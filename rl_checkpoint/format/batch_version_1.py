"""Reading the batches of format version 1, whose header has a list of details for each record."""

from typing import Any

from rl_checkpoint.format.codec import natural, naturals, typed
from rl_checkpoint.format.receipt import narrowed, numbers

_VECTORS = ("prompt", "limit", "sampling", "first_metadata", "spans", "finish_reason", "metadata", "context")


def upgraded(header: dict[str, Any]) -> dict[str, Any]:
    """The header that version 2 would have for the same body. Its decoder checks what is not checked here."""
    vectors = {name: [0] * len(header["calls"]) for name in _VECTORS}
    lists: dict[str, list[Any]] = {"maps": [], "span_lists": [], "finish_reasons": [], "columns": []}

    def note(vector: str, row: int, values: str, value: object) -> None:
        lists[values].append(value)
        vectors[vector][natural(row)] = len(lists[values])

    for row, head, spans, finish_reason, metadata, columns in typed(header["details"], list):
        note("spans", row, "span_lists", spans)
        if head is not None:
            prompt, limit, sampling, first_metadata = head
            vectors["prompt"][row] = natural(prompt) + 1
            vectors["limit"][row] = 0 if limit is None else natural(limit) + 1
            note("sampling", row, "maps", sampling)
            note("first_metadata", row, "maps", first_metadata)
        if finish_reason is not None:
            note("finish_reason", row, "finish_reasons", finish_reason)
        if metadata is not None:
            note("metadata", row, "maps", metadata)
        if typed(columns, list):
            lists["columns"].append([row, columns])
    for row, tokens in typed(header.get("contexts", []), list):
        vectors["context"][natural(row)] = natural(tokens) + 1
    vectors |= {name: naturals(header[f"{name}s"]) for name in ("parent", "start", "count")}
    return header | lists | {name: narrowed(numbers(values)) for name, values in vectors.items()}
