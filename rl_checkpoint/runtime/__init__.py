"""Helpers for all other layers: clocks, threads, argument checks and output files.

They use only the standard library.
"""
