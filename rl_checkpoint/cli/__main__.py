import sys

from rl_checkpoint.cli.main import main

sys.exit(main())
