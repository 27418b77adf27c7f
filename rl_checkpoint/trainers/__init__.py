"""Adapters that wire checkpoints into an RL trainer. Each needs its library only if it is used."""
