"""A rank that fails, in processes of its own. The jobs' `timeout` is 200 s, unless the fault is to be stuck."""

import json
import re
import sys
import time

import pytest
import torch

from stoke_lightning.distributed.watch import Watch
from tests.support import scripts
from tests.support.training import DISTRIBUTED, SHARDED_WEIGHTS

SCRIPT = scripts.ROOT / "tests/support/jobs/faults.py"
LIMIT = 30
SETTING = "allow_skipped_batches=True"
MAIN = ["stoke_ddp", "stoke_fsdp"]


def in_two_parts(*cases):
    """`make test` has each fault under the main strategies."""
    for fault, strategies, *expected in cases:
        yield fault, MAIN, *expected
        yield pytest.param(fault, [name for name in strategies if name not in MAIN], *expected, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("fault", "strategies", "on_rank_0", "on_rank_1"),
    [
        *in_two_parts(
            ("raises", DISTRIBUTED, "Rank 1: raised ValueError: a bad sample", "ValueError: a bad sample"),
            ("SIGKILL", DISTRIBUTED, "Rank 1: no answer, so it was killed", ""),
            ("SIGKILL 0", ["stoke_ddp", "stoke_fsdp", "stoke_horovod"], "", "is gone. That is rank 0"),
            ("none", DISTRIBUTED, SETTING, f"returned None on rank 1.*{SETTING}"),
            ("no forward", ["stoke_ddp", *SHARDED_WEIGHTS], "needs the forward pass", "needs the forward pass"),
            (
                "stuck",
                DISTRIBUTED,
                r"Rank 0: waited in `(backward|training_step)`\. Rank 1: still at \S*faults.py:\d+ \(training_step\)",
                "Rank 0: waited in .* cannot go on",
            ),
        )
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 12 else "",
)
def test_both_ranks_end_by_themselves_with_the_cause(tmp_path, fault, strategies, on_rank_0, on_rank_1):
    scripts.run(sys.executable, SCRIPT, tmp_path, fault, "apart", *strategies, timeout=280, leaves_none=LIMIT)
    results = json.loads((tmp_path / "results.json").read_text())
    for strategy in strategies:
        for rank, expected in enumerate((on_rank_0, on_rank_1)):
            code, seconds, stderr = results[strategy][str(rank)]
            assert code != 0 and seconds < LIMIT, (strategy, rank, code, seconds, stderr)
            assert re.search(expected, stderr), (strategy, rank, stderr)
    assert not list(tmp_path.glob("*/*.ckpt")), "no rank saves alone"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "launch", "cause"),
    [
        ("SIGKILL", "popen", r"Rank 1: no answer|\[rank: 1\] Child process .* terminated"),
        ("raises 0", "popen", "ValueError: a bad sample"),
        ("raises", "fork", "ValueError: a bad sample"),
        ("SIGTERM", "fork", "Rank 1 got SIGTERM"),
    ],
)
def test_under_a_launcher_the_job_ends_and_leaves_no_process(tmp_path, fault, launch, cause):
    command = sys.executable, SCRIPT, tmp_path, fault, launch, "stoke_oss_sddp"
    done = scripts.run(*command, succeeds=False, leaves_none=LIMIT)
    assert time.time() - (tmp_path / "fault").stat().st_mtime < LIMIT
    assert re.search(cause, done.stderr)
    assert [torch.load(path)["global_step"] for path in tmp_path.glob("*.ckpt")] == [3] * (fault == "SIGTERM")


def report(run, message):
    return Watch(run, torch.device("cpu"), False, lambda: True, lambda: False, None).report(
        RuntimeError(message), "`backward`"
    )


def test_a_collective_that_anothers_timeout_has_closed_counts_as_waiting(ranks):
    """gloo says this of the second of two pending collectives. Which of them comes second is a race."""
    assert ranks(1)(report, -1, "Application timeout caused pair closure") == ["Rank 0: waited in `backward`."]
    assert ranks(1)(report, -2, "a bad sample") == [None]
