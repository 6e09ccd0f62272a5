"""Python imports this as it starts, so ranks and spawned workers have the stand-in too."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2]))

import fake_cuda

fake_cuda.install()
