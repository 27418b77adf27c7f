"""Checkpoints: the receipts of all captures and the trainer's state, committed as one."""
