"""A peer that is gone raises nothing on the device: its collectives never end."""

import json
import re
import sys

import pytest

from tests.support import gpu, scripts

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(gpu.COUNT == 1, reason="needs a device for each rank")]
STRATEGIES = ["stoke_ddp", "stoke_fsdp"]


def test_the_survivor_ends_with_the_cause(tmp_path):
    command = sys.executable, scripts.ROOT / "tests/support/jobs/faults.py", tmp_path, "SIGKILL", "apart", *STRATEGIES
    scripts.run(*command, env={"TEST_ACCELERATOR": gpu.TYPE}, timeout=60, leaves_none=30)
    results = json.loads((tmp_path / "results.json").read_text())
    for code, seconds, stderr in (results[strategy]["0"] for strategy in STRATEGIES):
        assert code != 0 and seconds < 30 and re.search("Rank 1: no answer, so it was killed", stderr), stderr
