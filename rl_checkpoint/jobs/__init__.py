"""What `generate`, the pool, the trainers and the gateway share: finding stored calls, and timed saves."""
