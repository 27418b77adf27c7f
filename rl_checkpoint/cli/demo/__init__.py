"""`rl-checkpoint demo`: four demos that each kill a real job, restart it, and check what came back.

flag          the demo        the process that it starts and kills
(none)        training.py     training_job.py
--generate    generation.py   `rl-checkpoint generate`
--ray         on_ray.py       ray_job.py
--gateway     gateway.py      `rl-checkpoint serve` and small_server.py
"""
