import runpy
from pathlib import Path

# transformers imports torchvision where it is installed, so this process needs the stand-ins too.
STAND_INS = runpy.run_path(str(Path(__file__).with_name("on_cpu") / "sitecustomize.py"))
