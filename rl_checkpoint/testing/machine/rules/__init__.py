"""The steps of the state machine, by who takes them: the engine, a capture, the trainer or a worker."""
