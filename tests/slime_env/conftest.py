import sys
from pathlib import Path

sys.path += [str(Path(__file__).parents[1] / folder) for folder in ("sglang_env", "gateway")]

import slime_on_cpu  # noqa: F401
