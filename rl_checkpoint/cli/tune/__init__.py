"""`rl-checkpoint tune`."""
