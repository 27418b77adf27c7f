import runpy
import sys
from pathlib import Path

# SGLang is started as its own tests start it, and transformers needs their stand-ins in this process too.
SGLANG = Path(__file__).parents[1] / "sglang_env"
sys.path.append(str(SGLANG))
runpy.run_path(str(SGLANG / "on_cpu/sitecustomize.py"))
