"""Two nodes of one rank each, on loopback, started by hand or by the files of examples/two_nodes."""

import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import dropwhile

import pytest
import torch

from tests.support import scripts
from tests.support.oracle import Recipe, train
from tests.support.ranks import free_port
from tests.support.runs.launch import LAUNCHERS, ON_PATH, SCRIPT
from tests.support.training import assert_matches


def by_hand(node, port, words):
    return [sys.executable, *words], {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "NODE_RANK": str(node)}


def torchrun(node, port, words):
    return [LAUNCHERS / "torchrun.sh", *words], {"MAIN": "127.0.0.1", "PORT": str(port), "NODE": str(node), **ON_PATH}


def srun(node, port, words):
    """What the batch file hands to srun, and the variables that SLURM gives each task for it. It sets no LOCAL_RANK."""
    text = (LAUNCHERS / "slurm.sbatch").read_text()
    shown = subprocess.check_output(["sh", "-c", 'srun() { printf "%s\\n" "$@"; }\n' + text, "sh", *words], text=True)
    program, *arguments = dropwhile(lambda word: word.startswith("--"), shown.splitlines())
    assert program == "python"
    asked = dict(re.findall(r"^#SBATCH --([\w-]+)=(\S+)", text, re.MULTILINE))
    nodes, each = int(asked["nodes"]), int(asked["ntasks-per-node"])
    job = {"JOB_ID": 1, "JOB_NAME": asked["job-name"], "NTASKS": nodes * each, "NTASKS_PER_NODE": each, "NNODES": nodes}
    task = {"NODELIST": "127.0.0.1", "PROCID": node, "NODEID": node, "LOCALID": 0}
    variables = {f"SLURM_{name}": str(value) for name, value in (job | task).items()}
    return [sys.executable, *arguments], variables | {"MASTER_PORT": str(port)}


@pytest.mark.slow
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
        command, variables = launcher(node, port, [SCRIPT, tmp_path, strategy, "stoke_amp", '{"timeout": 100}'])
        variables |= {"TEST_NODES": "2", "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
        scripts.run(*command, env=variables)

    with ThreadPoolExecutor() as pool:
        list(pool.map(start, range(2)))
    reference = train(Recipe())
    assert torch.load(tmp_path / "cluster.pt") == detected
    assert_matches(reference, [torch.load(tmp_path / "weights.pt")], "stoke_amp")
    assert torch.load(tmp_path / "callbacks.pt")[1]["loss"] == pytest.approx(reference.losses[-1], rel=1e-2)
