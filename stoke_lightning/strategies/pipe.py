"""`stoke_pipe`: the layers of an `nn.Sequential` lie on several devices, and chunks of a batch flow through them.

This file holds the settings. The engine imports FairScale, and is imported when a run starts.
"""

from typing import Any

from lightning.pytorch import LightningModule

from stoke_lightning.distributed.ranks import Ranks
from stoke_lightning.engines.base import Engine
from stoke_lightning.engines.pipe.layout import Layout
from stoke_lightning.strategies.checks import require
from stoke_lightning.strategies.families.one_process import OneProcessStrategy
from stoke_lightning.strategies.oss import INSTALL_FAIRSCALE
from stoke_lightning.trainer import internals
from stoke_lightning.utils.settings import checked, choice, integer, text


def _parse_balance(given: Any) -> list[int]:
    sizes = given.strip("[]() ").split(",") if isinstance(given, str) else given
    try:
        if parsed := [integer("balance", size, 1) for size in sizes]:
            return parsed
    except (TypeError, ValueError):
        pass
    raise ValueError(f"balance={given!r} is not valid: pass a list with each device's number of layers, from 1 up.")


class StokePipeStrategy(OneProcessStrategy):
    """Pipeline parallelism in one process, with FairScale's Pipe.

    Args:
        sequential: The name of the `nn.Sequential` to spread over the devices. By default the module's only one.
        balance: How many of its layers each device takes. By default such that they hold about as many parameters.
        chunks: Into how many micro-batches its input is split. Devices work side by side on different ones.
        checkpoint: Which chunks are run again in backward, to save memory: "always", "except_last" or "never".
    """

    strategy_name = "stoke_pipe"
    runs_4bit_layers = False
    wrap_order = ("partition", "cast", "optimizer")

    @checked
    def __init__(
        self,
        *,
        sequential: str | None = None,
        balance: list[int] | str | None = None,
        chunks: int = 1,
        checkpoint: str = "except_last",
        **kwargs: Any,
    ) -> None:
        require("fairscale", self.strategy_name, INSTALL_FAIRSCALE)
        super().__init__(**kwargs)
        if self.compile_arguments is not None:
            raise ValueError(
                "strategy='stoke_pipe' cannot compile: its stages run in threads, and torch cannot trace one while "
                "another runs. Leave compile out, or use strategy='stoke_fsdp'."
            )
        self.sequential = None if sequential is None else text("sequential", sequential)
        self.balance = None if balance is None else _parse_balance(balance)
        self.chunks = integer("chunks", chunks, 1)
        self.checkpoint = choice("checkpoint", checkpoint, ("always", "except_last", "never"))
        # That of the latest run.
        self.layout: Layout | None = None

    def check_devices(self) -> None:
        super().check_devices()
        if self.balance is not None and len(self.balance) != len(self.parallel_devices):
            raise ValueError(
                f"balance={self.balance} is for {len(self.balance)} devices, and the Trainer was given devices="
                f"{len(self.parallel_devices)}."
            )

    def model_to_device(self) -> None:
        assert self.lightning_module is not None
        self.layout = Layout(self.lightning_module, self.sequential, self.balance, self.parallel_devices)
        self.layout.place()

    def make_engine(self, ranks: Ranks, module: LightningModule) -> Engine:
        from stoke_lightning.engines.pipe.engine import PipeEngine

        assert self.layout is not None
        synced = internals.layer_sync(self) is not None
        return PipeEngine(ranks, self.layout, chunks=self.chunks, checkpoint=self.checkpoint, sync_batchnorm=synced)
