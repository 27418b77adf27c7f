"""`rl-checkpoint demo`."""
