"""The files of a run's checkpoints. Nothing here knows of captures."""
