"""`rl-checkpoint tune`, which measures how fast the user's storage takes saves under different settings."""
