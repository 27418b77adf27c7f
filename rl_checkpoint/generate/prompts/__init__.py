"""Reads the prompts of `generate` from the files that people have."""
