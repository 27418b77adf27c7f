"""`rl-checkpoint generate`."""
