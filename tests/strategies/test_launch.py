"""Starting the ranks, from fresh processes."""

import json
import socket
import sys

import pytest
import torch

from tests.support import scripts
from tests.support.callbacks.weight_ema import averaged, loss_with, net_state
from tests.support.oracle import Recipe, train
from tests.support.ranks import free_port
from tests.support.runs.launch import LAUNCHERS, ON_PATH, SCRIPT
from tests.support.training import OSS, assert_matches, fit

MULTIPROCESSING = [
    *(("fork", name) for name in ("stoke_ddp", *OSS, "stoke_fairscale_fsdp")),
    *(("spawn", name) for name in ("stoke_ddp", "stoke_oss_sddp", "stoke_fairscale_fsdp")),
]


def launch(out, strategy, precision, settings, launcher=(sys.executable,), env=None):
    """Checks the weights, and returns where the ranks listened."""
    scripts.run(*launcher, SCRIPT, out, strategy, precision, json.dumps(settings), env=env)
    assert_matches(train(Recipe()), [torch.load(out / "weights.pt")], precision)
    listening = [address for rank in range(2) for address in torch.load(out / f"listening{rank}.pt")]
    assert listening
    assert {host for host, _ in listening} <= {"127.0.0.1", "127.0.0.2", "::1"}
    return listening


@pytest.mark.parametrize("strategy", ["stoke_oss_sddp", "stoke_horovod", "stoke_deepspeed_zero3"])
def test_plain_python_starts_the_ranks_on_loopback(tmp_path, strategy):
    extensions = tmp_path / "extensions"
    # That section needs DeepSpeed started, which shared ranks would have done already.
    settings = {"config": {"activation_checkpointing": {"profile": False}}} if "deepspeed" in strategy else {}
    launch(tmp_path, strategy, "stoke_apex", settings, env={"TORCH_EXTENSIONS_DIR": str(extensions)})
    assert not extensions.exists(), "nothing is compiled"


@pytest.mark.slow
def test_horovodrun(tmp_path):
    """Two names of this machine are two nodes to it, and need no ssh."""
    within_slurm = {"SLURM_NTASKS": "2", "SLURM_NTASKS_PER_NODE": "2", "SLURM_PROCID": "0", "SLURM_LOCALID": "0"}
    nodes = {"MAIN": "localhost", "OTHER": "127.0.0.1", "INTERFACE": "lo", "TEST_NODES": "2"}
    launch(
        tmp_path, "stoke_horovod", "stoke_apex_o2", {}, [LAUNCHERS / "horovodrun.sh"], within_slurm | nodes | ON_PATH
    )
    assert torch.load(tmp_path / "cluster.pt") == "HorovodrunEnvironment"


def test_torchrun(tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    launch(tmp_path, "stoke_oss_sddp", "stoke_apex_o2", {}, [*torchrun, f"--master-port={free_port()}"])


@pytest.mark.slow
@pytest.mark.parametrize(("method", "strategy"), MULTIPROCESSING)
def test_multiprocessing_starts_return_the_masters_and_the_callbacks_results(tmp_path, method, strategy):
    launch(tmp_path, strategy, "stoke_apex_o2", {"start_method": method})
    reference = train(Recipe())
    expected = averaged(reference, [0] + [0.5] * 11)
    average, losses, count = torch.load(tmp_path / "callbacks.pt")
    assert_matches(expected, [net_state(average)], "stoke_apex_o2")
    assert (losses["loss"], count) == (pytest.approx(reference.losses[-1], rel=1e-2), 756)
    if strategy in OSS:  # these start the ranks a second time
        assert torch.load(tmp_path / "validated.pt")[0]["val_loss"] == pytest.approx(loss_with(expected.end), rel=1e-2)


def test_address_and_port(tmp_path):
    port = free_port()
    settings = {"main_address": "127.0.0.2", "main_port": str(port), "process_group_backend": "Gloo"}
    assert ("127.0.0.2", port) in launch(tmp_path, "stoke_ddp", "32-true", settings)


def test_group_arguments_reach_torch():
    settings = {"process_group_kwargs": {"device_id": torch.device("cpu")}}
    with pytest.raises(ValueError, match="init_process_group device_id"):
        fit("stoke_ddp", settings=settings)


def test_a_port_that_is_taken_is_named():
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        with pytest.raises(OSError, match=f"127.0.0.1:{port}.*main_port"):
            fit("stoke_ddp", settings={"main_port": port})


def test_init_method(tmp_path):
    port = free_port()
    settings = {"init_method": f"file://{tmp_path}/meeting"}
    listening = launch(tmp_path, "stoke_ddp", "32-true", settings, env={"MASTER_PORT": str(port)})
    assert port not in {number for _, number in listening}


ENDS_AFTER_A_COLLECTIVE = """
import atexit, sys, time
import lightning as L, torch, torch.distributed as dist
import stoke_lightning
from tests.support.training import Model

atexit._clear()  # other libraries' handlers release the GIL now and then, which makes the abort rare
if sys.argv[1] == "user":
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
L.Trainer(strategy="stoke_ddp", accelerator="cpu", devices=1, max_steps=1, barebones=True).fit(Model())
held = dist.group.WORLD
sys.setswitchinterval(60)
dist.all_gather([torch.empty(2**22)], torch.ones(2**22), async_op=True)
end = time.monotonic() + 0.5
while time.monotonic() < end:
    pass
"""


@pytest.mark.slow
@pytest.mark.parametrize("starter", ["strategy", "user"])
def test_a_gloo_thread_that_waits_for_the_gil_does_not_abort_the_exit(starter):
    scripts.run(sys.executable, "-c", ENDS_AFTER_A_COLLECTIVE, starter, env={"GLOO_SOCKET_IFNAME": "lo"})
