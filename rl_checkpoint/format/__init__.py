"""The stored values and their bytes. Nothing here does I/O."""
