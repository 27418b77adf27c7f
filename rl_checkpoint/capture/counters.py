"""The names and meanings of a capture's metrics."""

COUNTERS = {
    "cuts": "Cuts answered.",
    "cut_seconds": "Time spent in cuts.",
    "streams": "Background saves.",
    "stream_failures": "Background saves that the sink failed or outlasted.",
    "batches_saved": "Batches made durable, rewrites included.",
    "bytes_saved": "Bytes made durable, rewrites included.",
    "tokens_saved": "New response tokens made durable.",
    "calls_rewritten": "Calls written whole again, to shorten a chain or free a batch.",
    "put_errors": "Puts that raised, those tried again included.",
    "failures/deadline": "Acks that were not saved because of the deadline.",
    "failures/sink_error": "Acks that were not saved because of the sink.",
    "failures/unknown_call": "Acks for ids that the capture did not hold.",
    "tokens_recovered": "Response tokens in the prefixes that were resumed.",
}
GAUGES = {
    "calls": "Live calls.",
    "unsaved_tokens": "Response tokens of live calls that are not durable.",
    "puts_running": "Puts under way, abandoned ones included.",
    "last_cut_seconds": "The time that the last cut took.",
}
