"""The batch job behind `rl-checkpoint generate`: it samples answers for a file of prompts."""
