"""The base of the strategies that run on `torch.distributed`: how they start, and the settings that they share."""

from contextlib import ExitStack
from datetime import timedelta
from typing import Any

import torch.distributed as dist
import torch.multiprocessing
from lightning.fabric.utilities.seed import reset_seed
from lightning.pytorch import LightningModule
from lightning.pytorch.plugins import TorchSyncBatchNorm

from stoke_lightning.distributed import batchnorm
from stoke_lightning.distributed.agreement import Agreement
from stoke_lightning.distributed.ranks import Ranks
from stoke_lightning.strategies.base import parse_step_options, steps_by_hand
from stoke_lightning.strategies.guarded import GuardedStrategy
from stoke_lightning.strategies.process_group import ProcessGroupSettings
from stoke_lightning.trainer import internals
from stoke_lightning.utils.settings import checked, choice, flag, optional_flag


class DistributedStrategy(GuardedStrategy):
    """Lightning's `DDPStrategy` supplies the launchers and the cluster detection.

    Args:
        clip_norm_type: The order of the norm that `gradient_clip_val` limits; may be `inf`.
        fuse_optimizer: Run Adam and AdamW on torch's fused kernel, unless the optimizer names an implementation.
        find_unused_parameters: Find out which parameters a backward pass has missed before any gradient is sent. That
            is slower, and seldom needed. By default on for manual optimization.
        broadcast_buffers: Give every rank the buffers of rank 0 before each step and each validation.
        no_sync: Reduce gradients once in an accumulation window, not after each batch.
        allow_skipped_batches: When `training_step` returns None on some rank, all drop that batch. It costs one more
            small collective for each batch.
        pad_evaluation: Repeat samples so that all ranks get equal evaluation batches, as Lightning does.
        process_group_backend: By default NCCL on CUDA and gloo on CPU.
        timeout: How long a collective may wait, in seconds or as a timedelta.
        init_method: A `tcp://` or `file://` URL where the ranks meet.
        main_address: The address of rank 0.
        main_port: The port of rank 0.
        process_group_kwargs: Other arguments of `torch.distributed.init_process_group`.
        start_method: "popen" runs the script again for each rank; "spawn" and "fork" use multiprocessing.
    """

    @checked
    def __init__(
        self,
        *,
        clip_norm_type: float | str = 2.0,
        fuse_optimizer: bool = True,
        find_unused_parameters: bool | None = None,
        broadcast_buffers: bool = True,
        no_sync: bool = True,
        allow_skipped_batches: bool = False,
        pad_evaluation: bool = False,
        process_group_backend: str | None = None,
        timeout: float | timedelta | None = None,
        init_method: str | None = None,
        main_address: str | None = None,
        main_port: int | None = None,
        process_group_kwargs: dict[str, Any] | None = None,
        start_method: str = "popen",
    ) -> None:
        self.group_settings = ProcessGroupSettings.parse(
            process_group_backend, timeout, init_method, main_address, main_port, process_group_kwargs
        )
        # Not "forkserver": Lightning would leave all CPU ranks updating the same weights in shared memory.
        methods = [name for name in ("spawn", "fork") if name in torch.multiprocessing.get_all_start_methods()]
        method: Any = choice("start_method", start_method, ["popen", *methods])
        super().__init__(start_method=method)
        self.step_options = parse_step_options(clip_norm_type, fuse_optimizer)
        self.find_unused_parameters = optional_flag("find_unused_parameters", find_unused_parameters)
        self.broadcast_buffers = flag("broadcast_buffers", broadcast_buffers)
        self.no_sync = flag("no_sync", no_sync)
        self.allow_skipped_batches = flag("allow_skipped_batches", allow_skipped_batches)
        self.pad_evaluation = flag("pad_evaluation", pad_evaluation)

    @property
    def process_group_backend(self) -> str:
        return self.group_settings.backend or dist.get_default_backend_for_device(self.root_device)

    def setup_distributed(self) -> None:
        assert self.cluster_environment is not None
        reset_seed()
        self.set_world_ranks()
        backend = self.process_group_backend
        self.group_settings.connect(self.cluster_environment, backend, self.root_device, self.on_one_machine)

    def host_group(self, purpose: str) -> dist.ProcessGroup | None:
        if not dist.is_initialized() or self.world_size == 1:  # the parent of spawned ranks has no group
            return None
        return self.group_settings.host_group(purpose, self.on_one_machine)

    def agreement(self) -> Agreement | None:
        return None if self.host_group("guards") is None else self.group_settings.agreement(self.on_one_machine)

    def window_settings(self, module: LightningModule) -> dict[str, Any]:
        """The arguments of a `WindowEngine`."""
        finds_unused = self.finds_unused(module)
        return {"broadcast_buffers": self.broadcast_buffers, "no_sync": self.no_sync, "find_unused": finds_unused}

    def finds_unused(self, module: LightningModule) -> bool:
        """With several optimizers or losses, a backward pass rarely reaches every parameter."""
        return steps_by_hand(module) if self.find_unused_parameters is None else self.find_unused_parameters

    def prepare_layers(self, ranks: Ranks, until: ExitStack) -> None:
        assert self.lightning_module is not None
        sync = internals.layer_sync(self)
        if isinstance(sync, TorchSyncBatchNorm) and self.root_device.type == "cpu":
            until.callback(batchnorm.desynchronise, batchnorm.synchronise(self.lightning_module, ranks))
        elif sync is not None:
            sync.apply(self.lightning_module)  # `DDPStrategy.teardown` reverts it
