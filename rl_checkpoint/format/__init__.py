"""The values that are stored, and how they are encoded as bytes. Nothing here does I/O."""
