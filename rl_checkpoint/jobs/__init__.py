"""What the batch job, the pool, the trainers and the gateway share: finding stored calls, and timed saves."""
