"""The shipped batch file, under a real SLURM with two nodes."""

import os
import signal

import psutil
import pytest
import torch

from stoke_lightning import StokeCheckpointIO
from tests.support.cluster.slurm import Job, running_slurm
from tests.support.oracle import Recipe, train
from tests.support.runs.launch import LAUNCHERS, SCRIPT
from tests.support.scripts import ROOT
from tests.support.training import assert_identical, assert_matches

BATCH_FILE, JOB = LAUNCHERS / "slurm.sbatch", ROOT / "tests/support/cluster/job.py"
pytestmark = pytest.mark.timeout(600)


@pytest.fixture(scope="module")
def cluster():
    with running_slurm() as slurm:
        yield slurm


@pytest.fixture
def slurm(cluster):
    yield cluster
    cluster.cancel_all()


def test_two_nodes_match_one_process(slurm, tmp_path):
    job = Job(slurm, tmp_path, "--export=ALL,TEST_NODES=2", BATCH_FILE, SCRIPT, tmp_path, "stoke_ddp", "32-true", "{}")
    assert (job.end(), job["NumNodes"]) == ("COMPLETED", "2"), job.output
    assert torch.load(tmp_path / "cluster.pt") == "SLURMEnvironment"
    assert_matches(train(Recipe()), [torch.load(tmp_path / "weights.pt")])


def weights_in(folder):
    return [torch.load(folder / f"weights{rank}.pt") for rank in (0, 1)]


@pytest.fixture(scope="module")
def unbroken(cluster, tmp_path_factory):
    job = Job(cluster, tmp_path_factory.mktemp("unbroken"), BATCH_FILE, JOB, "stoke_fsdp", "file")
    assert job.end() == "COMPLETED", job.output
    return weights_in(job.folder)


def held(job):
    """The ranks' process ids, once both wait in the step that `hold` names."""
    files = [job.folder / f"rank{rank}" for rank in (0, 1)]
    job.wait_until(lambda: all(file.exists() and file.read_text() for file in files))
    ids = [int(file.read_text()) for file in files]
    for file in files:
        file.unlink()
    return ids


def starts(folder):
    return [int(step) for step in (folder / "starts").read_text().split()]


def requeued(slurm, folder, kind):
    """Its time limit is lowered to within the batch file's notice, so that SLURM itself sends the signal."""
    for name in ("hold", "slow"):
        (folder / name).write_text("2")
    job = Job(slurm, folder, BATCH_FILE, JOB, "stoke_fsdp", kind)
    held(job)
    slurm("scontrol", "update", f"JobId={job.id}", "TimeLimit=2")
    (folder / "hold").unlink()
    job.wait_until(lambda: job["JobState"] == "PENDING")
    slurm("scontrol", "update", f"JobId={job.id}", "TimeLimit=60")
    (folder / "slow").unlink()
    return job, StokeCheckpointIO().load_checkpoint(folder / "hpc_ckpt_1.ckpt")["global_step"]


@pytest.mark.parametrize("kind", ["file", "asynchronous"])
def test_a_job_is_requeued_before_its_time_limit_and_resumes_exactly(slurm, unbroken, kind, tmp_path):
    job, step = requeued(slurm, tmp_path, kind)
    assert (job.end(), job["Restarts"]) == ("COMPLETED", "1"), job.output
    first, second = starts(tmp_path)
    assert first == 0 < step <= second < 30
    assert job.output.count("SLURM auto-requeueing enabled") == 4, "the first start's output is kept"
    assert_identical(*unbroken, *weights_in(tmp_path))


def test_a_later_checkpoint_comes_before_that_of_the_requeue(slurm, unbroken, tmp_path):
    job, _ = requeued(slurm, tmp_path, "folder")
    (tmp_path / "hold").write_text("29")
    held(job)
    slurm("scontrol", "requeue", job.id)
    job.wait_until(lambda: job["JobState"] == "PENDING")
    (tmp_path / "hold").unlink()
    assert job.end() == "COMPLETED", job.output
    assert starts(tmp_path)[2] == 28
    assert_identical(*unbroken, *weights_in(tmp_path))


@pytest.mark.parametrize("victim", [0, 1])
def test_a_killed_task_ends_the_job_and_the_next_one_resumes(slurm, unbroken, victim, tmp_path):
    (tmp_path / "hold").write_text("16")
    job = Job(slurm, tmp_path, BATCH_FILE, JOB, "stoke_fsdp", "file")
    ranks = [psutil.Process(its) for its in held(job)]
    os.kill(ranks[victim].pid, signal.SIGKILL)
    assert job.end() == "FAILED"
    assert not psutil.wait_procs(ranks, timeout=60)[1]
    (tmp_path / "hold").unlink()
    assert Job(slurm, tmp_path, BATCH_FILE, JOB, "stoke_fsdp", "file").end() == "COMPLETED"
    assert starts(tmp_path) == [0, 14]
    assert_identical(*unbroken, *weights_in(tmp_path))
