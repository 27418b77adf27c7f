"""Reads calls back from a sink and verifies them. `prefixes.py` has the public `restore`."""
