"""Holds an engine's live calls in memory, and saves them to a sink while they keep growing.

`capture.py` has the public `Capture`. `call_table.py` holds the calls, `protocol.py` decides what to write
and when, and `loop.py` does the writing. Nothing here depends on Ray, torch or a file system.
"""
