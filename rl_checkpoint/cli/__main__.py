"""Runs the command as `python -m rl_checkpoint.cli`."""

import sys

from rl_checkpoint.cli.main import main

sys.exit(main())
