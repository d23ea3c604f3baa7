"""`stoke_horovod`: gradients are reduced through Horovod. This file holds the settings.

The ranks also form a `torch.distributed` group, since torchmetrics, `sync_dist` and Lightning's own loops reduce
through that.
"""

from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.plugins.environments import LightningEnvironment, LSFEnvironment, SLURMEnvironment
from torch.utils.data import DataLoader

from stoke_lightning.distributed.ranks import Ranks
from stoke_lightning.engines.base import Engine
from stoke_lightning.engines.horovod import BUILD_HOROVOD
from stoke_lightning.precision.base import StokePrecision
from stoke_lightning.strategies.checks import require
from stoke_lightning.strategies.families.distributed import DistributedStrategy
from stoke_lightning.strategies.launch.horovodrun import HorovodrunEnvironment
from stoke_lightning.utils.settings import checked, choice, flag, positive


class StokeHorovodStrategy(DistributedStrategy):
    """Data parallelism with Horovod. Every rank holds everything.

    Args:
        compression: Send gradients as fp16.
        op: "Average", or "Sum", which makes gradients as many times larger as there are ranks.
        gradient_predivide_factor: Divide gradients by this before they are added up, and by the rest of the number of
            ranks afterwards. By default all of the division comes first.
        use_fork_server: Start the workers of data loaders from a fork server, not by forking this process.
    """

    strategy_name = "stoke_horovod"
    wrap_order = ("cast", "optimizer", "broadcast")

    @checked
    def __init__(
        self,
        *,
        compression: bool = False,
        op: str = "Average",
        gradient_predivide_factor: float | None = None,
        use_fork_server: bool = False,
        **kwargs: Any,
    ) -> None:
        require("horovod", self.strategy_name, BUILD_HOROVOD)
        super().__init__(**kwargs)
        if str(op).strip().lower() == "adasum":
            raise ValueError(
                "op='Adasum' needs Horovod's MPI controller, and combines gradients in a way that no single process "
                "does. Pass op='Average' or 'Sum'."
            )
        self.op = choice("op", op, ("Average", "Sum"))
        self.compression = flag("compression", compression)
        factor = gradient_predivide_factor
        self.predivide = None if factor is None else positive("gradient_predivide_factor", factor)
        if self.predivide is not None and self.op == "Sum":
            raise ValueError("gradient_predivide_factor splits the division of op='Average', and 'Sum' has none.")
        self.use_fork_server = flag("use_fork_server", use_fork_server)

    def refuses(self, precision: StokePrecision) -> str | None:
        if self.compression and "bf16" in precision.name and precision.autocast_dtype is None:
            return "compression=True saves nothing on bf16 gradients, and may overflow them. Leave it out."
        return None

    def set_world_ranks(self) -> None:
        # Lightning has no way to add to the launchers that it detects. Within a SLURM job, every rank would be rank 0.
        detected = (LightningEnvironment, SLURMEnvironment, LSFEnvironment)
        if type(self.cluster_environment) in detected and HorovodrunEnvironment.detect():
            self.cluster_environment = HorovodrunEnvironment()
        super().set_world_ranks()

    def check_engine(self, device: torch.device) -> None:
        from stoke_lightning.engines.horovod import session

        session.check_build(device)

    def setup_distributed(self) -> None:
        from stoke_lightning.engines.horovod import session

        self.check_engine(self.root_device)
        cluster, timeout = self.cluster_environment, self.group_settings.timeout
        launched = isinstance(cluster, HorovodrunEnvironment)
        with cluster.connecting(timeout) if launched else session.interface_of_horovodrun():  # type: ignore[union-attr]
            super().setup_distributed()

    def make_engine(self, ranks: Ranks, module: LightningModule) -> Engine:
        from stoke_lightning.engines.horovod import engine, session

        assert self.cluster_environment is not None
        address = self.group_settings.address or self.cluster_environment.main_address
        place = session.Place(self.node_rank, self.local_rank, None if self.on_one_machine else address)
        return engine.HorovodEngine(
            ranks,
            session.running(ranks, place, self.group_settings.timeout),
            compression=self.compression,
            average=self.op == "Average",
            predivide=self.predivide,
            timeout=self.group_settings.timeout,
            **self.window_settings(module),
        )

    def process_dataloader(self, dataloader: object) -> object:
        """A fork copies the locks that Horovod's thread holds, and memory that InfiniBand has pinned."""
        if self.use_fork_server and isinstance(dataloader, DataLoader) and dataloader.num_workers:
            dataloader.multiprocessing_context = dataloader.multiprocessing_context or "forkserver"
        return dataloader
