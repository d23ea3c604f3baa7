"""Setting up a strategy without a Trainer: its device, and its rank in the job that a launcher started."""

import os
from contextlib import nullcontext
from dataclasses import dataclass

import torch
import torch.distributed as dist
from lightning.pytorch.accelerators import AcceleratorRegistry
from lightning.pytorch.plugins import TorchSyncBatchNorm
from lightning.pytorch.plugins.environments import (
    ClusterEnvironment,
    MPIEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)

from stoke_lightning.strategies.base import StokeStrategy
from stoke_lightning.strategies.families.distributed import DistributedStrategy
from stoke_lightning.strategies.horovod import StokeHorovodStrategy
from stoke_lightning.strategies.launch.horovodrun import HorovodrunEnvironment
from stoke_lightning.trainer import internals

_THIS_MACHINE = ("127.0.0.1", "localhost", "::1")


@dataclass(frozen=True)
class Placement:
    gpu: bool
    # By default the local rank.
    device_index: int | None
    asks_mpi: bool
    sync_batchnorm: bool


class _Variables(TorchElasticEnvironment):
    """Reads torchrun's environment variables, whoever set them. An existing process group takes precedence."""

    @property
    def main_address(self) -> str:
        return os.environ.get("MASTER_ADDR", _THIS_MACHINE[0]) if dist.is_initialized() else super().main_address

    def world_size(self) -> int:
        return dist.get_world_size() if dist.is_initialized() else super().world_size()

    def global_rank(self) -> int:
        return dist.get_rank() if dist.is_initialized() else super().global_rank()

    def local_rank(self) -> int:
        return int(os.environ.get("LOCAL_RANK", self.global_rank()))

    def node_rank(self) -> int:
        return int(os.environ.get("GROUP_RANK", (self.global_rank() - self.local_rank()) // _local_size(self)))


def _cluster(asks_mpi: bool) -> ClusterEnvironment:
    if HorovodrunEnvironment.detect():
        return HorovodrunEnvironment()
    if dist.is_initialized() or {"RANK", "WORLD_SIZE"} <= os.environ.keys():
        return _Variables()
    if SLURMEnvironment.detect():
        return SLURMEnvironment(auto_requeue=False)
    if asks_mpi and MPIEnvironment.detect():
        return MPIEnvironment()
    raise RuntimeError(
        "`distributed` is set, and no launcher started this process. Run `torchrun --standalone --nproc-per-node=2 "
        "script.py`, or `horovodrun -np 2 python script.py`, or pass distributed=None. Under mpirun, install mpi4py "
        "and set auto_mpi_discovery in the config."
    )


def _local_size(cluster: ClusterEnvironment) -> int:
    """The ranks on this machine, or 1 if that is not known."""
    for name in ("HOROVOD_LOCAL_SIZE", "LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "SLURM_NTASKS_PER_NODE"):
        if os.environ.get(name, "").isdigit():
            return int(os.environ[name])
    return cluster.world_size() if cluster.main_address in _THIS_MACHINE else 1


def place(strategy: StokeStrategy, placement: Placement) -> None:
    index, count = placement.device_index, 1
    if isinstance(strategy, DistributedStrategy):
        strategy.cluster_environment = cluster = _cluster(placement.asks_mpi)
        index = cluster.local_rank() if index is None else index
        count = max(_local_size(cluster), cluster.local_rank() + 1)
        strategy.num_nodes = -(-cluster.world_size() // _local_size(cluster))
        if placement.sync_batchnorm:
            internals.set_layer_sync(strategy, TorchSyncBatchNorm())
    device = torch.device("cpu")
    if placement.gpu:
        kind, present = str(torch.accelerator.current_accelerator()), torch.accelerator.device_count()
        device = torch.device(kind, torch.accelerator.current_device_index() if index is None else index)
        if device.index >= present:
            raise ValueError(f"This rank needs {device}, and there are {present} GPUs. Start fewer.")
    strategy.accelerator = AcceleratorRegistry.get(device.type)
    strategy.parallel_devices = [device] * count  # type: ignore[attr-defined]


def connect(strategy: StokeStrategy) -> None:
    cluster = getattr(strategy, "cluster_environment", None)
    # Under horovodrun, the Horovod strategy enters `connecting` itself. The others need it done here.
    foreign = isinstance(cluster, HorovodrunEnvironment) and not isinstance(strategy, StokeHorovodStrategy)
    with cluster.connecting(None) if cluster is not None and foreign else nullcontext():
        strategy.setup_environment()
