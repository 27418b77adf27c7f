"""The `rl-checkpoint` command. Its flags and files are public; these modules are not."""
