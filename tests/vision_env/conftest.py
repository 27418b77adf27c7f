import os
import runpy
from pathlib import Path

# This process and the server need the stand-ins for torchvision's CUDA operators, as SGLang does.
ON_CPU = Path(__file__).parents[1] / "sglang_env/on_cpu"
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ON_CPU), os.environ.get("PYTHONPATH")]))
STAND_INS = runpy.run_path(str(ON_CPU / "sitecustomize.py"))
