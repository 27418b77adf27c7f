"""A run's checkpoints on disk or in a bucket: committing, reading, verifying and deleting them.

Nothing here depends on captures.
"""
