"""Two nodes of one rank each, with a launcher for each, on loopback."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.strategies.test_launch import SCRIPT
from tests.support import scripts
from tests.support.oracle import Recipe, train
from tests.support.ranks import free_port
from tests.support.training import assert_matches


def by_hand(node, port):
    return [], {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "NODE_RANK": str(node)}


def torchrun(node, port):
    options = ["--nnodes=2", "--nproc-per-node=1", f"--node-rank={node}", "--master-addr=127.0.0.1"]
    return ["-m", "torch.distributed.run", *options, f"--master-port={port}"], {}


def srun(node, port):
    """The variables that SLURM gives each task. It sets no LOCAL_RANK."""
    job = {"JOB_ID": 1, "JOB_NAME": "train", "NTASKS": 2, "NTASKS_PER_NODE": 1, "NNODES": 2, "NODELIST": "127.0.0.1"}
    task = {"PROCID": node, "NODEID": node, "LOCALID": 0}
    return [], {f"SLURM_{name}": str(value) for name, value in (job | task).items()} | {"MASTER_PORT": str(port)}


@pytest.mark.parametrize(
    ("strategy", "launcher", "detected"),
    [
        ("stoke_fsdp", torchrun, "TorchElasticEnvironment"),
        ("stoke_fairscale_fsdp", by_hand, "LightningEnvironment"),
        ("stoke_horovod", srun, "SLURMEnvironment"),
        ("stoke_deepspeed_zero2", srun, "SLURMEnvironment"),
    ],
)
def test_each_engine_family_trains_as_two_nodes(tmp_path, strategy, launcher, detected):
    port = free_port()

    def start(node):
        words, variables = launcher(node, port)
        variables |= {"TEST_NODES": "2", "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
        scripts.run(sys.executable, *words, SCRIPT, tmp_path, strategy, "stoke_amp", '{"timeout": 100}', env=variables)

    with ThreadPoolExecutor() as pool:
        list(pool.map(start, range(2)))
    reference = train(Recipe())
    assert torch.load(tmp_path / "cluster.pt") == detected
    assert_matches(reference, [torch.load(tmp_path / "weights.pt")], "stoke_amp")
    assert torch.load(tmp_path / "callbacks.pt")[1]["loss"] == pytest.approx(reference.losses[-1], rel=1e-2)
