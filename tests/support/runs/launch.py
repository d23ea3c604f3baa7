"""The commands that start a job."""

import os
import sys

from tests.support import scripts

SCRIPT = scripts.ROOT / "tests/support/jobs/train_script.py"
LAUNCHERS = scripts.ROOT / "examples/two_nodes"
# As in an activated environment.
ON_PATH = {"PATH": os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])}
