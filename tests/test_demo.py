import re
import sys

import torch

from tests.support import scripts


def test_the_demo_learns_the_digits(tmp_path):
    output = scripts.run(sys.executable, "examples/digits.py", "--out", tmp_path, timeout=240, cold=True).stdout
    for expected in ("stoke_oss_sddp", "stoke_apex_o1", "world size            2", "Parameters: 26.12", "ema_loss="):
        assert expected in output
    assert float(re.search(r"Held-out accuracy: ([\d.]+)%", output)[1]) >= 95
    assert torch.load(re.search(r"Checkpoint: (.+)", output)[1], weights_only=True)["global_step"] == 345
    # Each printed line starts on a line of its own, not behind the progress bar.
    segments = [segment for segment in re.split(r"[\r\n]", output) if "EMA (" in segment]
    assert len(segments) == 18
    assert all(segment.startswith("EMA (") for segment in segments)
