"""The ranks that `horovodrun` started."""

import os
from contextlib import AbstractContextManager
from datetime import timedelta

import torch.distributed as dist
from lightning.pytorch.plugins.environments import ClusterEnvironment


class HorovodrunEnvironment(ClusterEnvironment):
    # Where the ranks of `torch.distributed` meet. Rank 0 chooses it, and tells the others through Horovod.
    rendezvous = ("127.0.0.1", 0)
    # So it need listen nowhere else. Under other launchers, each machine may know rank 0 by another address.
    all_ranks_use_main_address = True

    @staticmethod
    def detect() -> bool:
        return "HOROVOD_RANK" in os.environ and "HOROVOD_GLOO_RENDEZVOUS_ADDR" in os.environ

    def connecting(self, timeout: timedelta | None) -> AbstractContextManager[None]:
        """Around the start of `torch.distributed`'s group."""
        from stoke_lightning.engines.horovod import session

        if not dist.is_initialized():
            HorovodrunEnvironment.rendezvous = session.find_main_rank(timeout)
        return session.interface_of_horovodrun()

    @property
    def creates_processes_externally(self) -> bool:
        return True

    @property
    def main_address(self) -> str:
        return self.rendezvous[0]

    @property
    def main_port(self) -> int:
        return self.rendezvous[1]

    def world_size(self) -> int:
        return int(os.environ["HOROVOD_SIZE"])

    def global_rank(self) -> int:
        return int(os.environ["HOROVOD_RANK"])

    def local_rank(self) -> int:
        return int(os.environ["HOROVOD_LOCAL_RANK"])

    def node_rank(self) -> int:
        return int(os.environ["HOROVOD_CROSS_RANK"])

    def set_world_size(self, size: int) -> None:
        """The launcher has decided it."""

    def set_global_rank(self, rank: int) -> None:
        """The launcher has decided it."""

    def validate_settings(self, num_devices: int, num_nodes: int) -> None:
        here = int(os.environ["HOROVOD_LOCAL_SIZE"])
        if (num_devices, num_devices * num_nodes) != (here, self.world_size()):
            raise ValueError(
                f"horovodrun started {self.world_size()} ranks, {here} of them on this machine, and the Trainer was "
                f"given devices={num_devices}, num_nodes={num_nodes}. Pass devices={here}, "
                f"num_nodes={self.world_size() // here}, with as many ranks on every machine."
            )
