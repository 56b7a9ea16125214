"""pytest on the stand-in: python -m tests.engine.cuda.driver [options]"""

import subprocess
import sys
from pathlib import Path

from . import stand_in

with stand_in.environment() as environment:
    command = [sys.executable, "-m", "pytest", Path(__file__).parent, *sys.argv[1:]]
    sys.exit(subprocess.run(command, env=environment).returncode)
