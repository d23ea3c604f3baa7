"""The base of the strategies that run on `torch.distributed`: their settings, their start and their collectives."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

import torch.distributed as dist
import torch.multiprocessing
from lightning.fabric.utilities.seed import reset_seed
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.accelerators import Accelerator
from lightning.pytorch.plugins import CheckpointIO, Precision, TorchSyncBatchNorm
from lightning.pytorch.plugins.environments import ClusterEnvironment
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor

from stoke_lightning.distributed import batchnorm
from stoke_lightning.distributed.agreement import LAST_TURN, Agreement, Request, RequestKind
from stoke_lightning.distributed.ranks import Ranks, TorchRanks
from stoke_lightning.engines.compiling import compile_arguments
from stoke_lightning.strategies.base import StokeStrategy
from stoke_lightning.strategies.checks import parse_step_options, steps_by_hand
from stoke_lightning.strategies.launch.process_group import ProcessGroupSettings
from stoke_lightning.trainer import internals
from stoke_lightning.trainer.ranks.launcher import return_worker_results
from stoke_lightning.trainer.ranks.lockstep import PADDING_ADVICE
from stoke_lightning.trainer.run import ranks_of
from stoke_lightning.utils.settings import checked, choice, flag, optional_flag, optional_instance

T = TypeVar("T")


class DistributedStrategy(StokeStrategy, DDPStrategy):  # type: ignore[misc]
    """Lightning's `DDPStrategy` supplies the launchers and the cluster detection.

    Args:
        clip_norm_type: The order of the norm that `gradient_clip_val` limits; may be `inf`.
        fuse_optimizer: Run Adam and AdamW on torch's fused kernel, unless the optimizer names an implementation.
        compile: Run each block through `torch.compile`. True, or a dict of its arguments.
        find_unused_parameters: Find out which parameters a backward pass has missed before any gradient is sent. That
            is slower, and seldom needed. By default on for manual optimization.
        broadcast_buffers: Give every rank the buffers of rank 0 before each step and each validation, but
            for those whose shapes differ between ranks.
        no_sync: Reduce gradients once in an accumulation window, not after each batch.
        allow_skipped_batches: When `training_step` returns None on some rank, all drop that batch. It costs one more
            small collective for each batch.
        pad_evaluation: Repeat samples so that all ranks get equal evaluation batches, as Lightning does.
        process_group_backend: By default NCCL on CUDA. On CPU it is gloo, beside which the ranks of one Linux machine
            pass weights and gradients through shared memory.
        timeout: How long a collective may wait, in seconds or as a timedelta.
        init_method: A `tcp://` or `file://` URL where the ranks meet.
        main_address: The address of rank 0.
        main_port: The port of rank 0.
        process_group_kwargs: Other arguments of `torch.distributed.init_process_group`.
        start_method: "popen" runs the script again for each rank; "spawn" and "fork" use multiprocessing.
        accelerator: In place of the Trainer's, as in Lightning's strategies.
        parallel_devices: In place of the Trainer's `devices`.
        cluster_environment: In place of one among the Trainer's `plugins`.
        checkpoint_io: In place of one among the Trainer's `plugins`.
        precision_plugin: A Stoke precision, in place of the Trainer's `precision`.
    """

    @checked
    def __init__(
        self,
        *,
        clip_norm_type: float | str = 2.0,
        fuse_optimizer: bool = True,
        compile: bool | dict[str, Any] = False,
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
        accelerator: Accelerator | None = None,
        parallel_devices: list[torch.device] | None = None,
        cluster_environment: ClusterEnvironment | None = None,
        checkpoint_io: CheckpointIO | None = None,
        precision_plugin: Precision | None = None,
    ) -> None:
        self.group_settings = ProcessGroupSettings.parse(
            process_group_backend, timeout, init_method, main_address, main_port, process_group_kwargs
        )
        # Not "forkserver": Lightning would leave all CPU ranks updating the same weights in shared memory.
        methods = [name for name in ("spawn", "fork") if name in torch.multiprocessing.get_all_start_methods()]
        method: Any = choice("start_method", start_method, ["popen", *methods])
        devices = optional_instance("parallel_devices", parallel_devices, list)
        super().__init__(
            start_method=method,
            accelerator=optional_instance("accelerator", accelerator, Accelerator),
            parallel_devices=devices and [optional_instance("parallel_devices", one, torch.device) for one in devices],
            cluster_environment=optional_instance("cluster_environment", cluster_environment, ClusterEnvironment),
            checkpoint_io=optional_instance("checkpoint_io", checkpoint_io, CheckpointIO),
            precision_plugin=optional_instance("precision_plugin", precision_plugin, Precision),
        )
        self.step_options = parse_step_options(clip_norm_type, fuse_optimizer)
        self.compile_arguments = compile_arguments(compile)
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

    def ranks(self) -> Ranks:
        if (agreement := self.agreement()) is None:
            return TorchRanks(self.root_device)
        group = self.group_settings.engine_group(self.root_device, self.on_one_machine)
        return TorchRanks(self.root_device, agreement, group)

    def window_settings(self, module: LightningModule) -> dict[str, Any]:
        """The arguments of a `WindowEngine`."""
        finds_unused = self.finds_unused(module)
        return {"broadcast_buffers": self.broadcast_buffers, "no_sync": self.no_sync, "find_unused": finds_unused}

    def finds_unused(self, module: LightningModule) -> bool:
        """With several optimizers or losses, a backward pass rarely reaches every parameter."""
        return steps_by_hand(module) if self.find_unused_parameters is None else self.find_unused_parameters

    def prepare_layers(self, ranks: Ranks, until: ExitStack) -> None:
        self.synchronise_batchnorm(ranks, until)
        super().prepare_layers(ranks, until)

    def synchronise_batchnorm(self, ranks: Ranks, until: ExitStack) -> None:
        assert self.lightning_module is not None
        sync = internals.layer_sync(self)
        if isinstance(sync, TorchSyncBatchNorm) and self.root_device.type == "cpu":
            until.callback(batchnorm.desynchronise, batchnorm.synchronise(self.lightning_module, ranks))
        elif sync is not None:
            sync.apply(self.lightning_module)  # `DDPStrategy.teardown` reverts it

    # A run

    @property
    def on_one_machine(self) -> bool:
        return self.num_nodes == 1 and self.world_size == self.num_processes

    def _configure_launcher(self) -> None:
        super()._configure_launcher()
        return_worker_results(self)

    def start_run(self, trainer: Trainer) -> None:
        super().start_run(trainer)
        if (agreement := self.agreement()) is not None:
            self.run.join_ranks(trainer, self.on_one_machine, self.allow_skipped_batches)
            agreement.handlers[RequestKind.EVALUATION_STEP] = self._serve_all_gathers

    @contextmanager
    def evaluation_step(self) -> Iterator[None]:
        if self.engine.evaluates_together and (agreement := self.agreement()) is not None:
            agreement.request(RequestKind.EVALUATION_STEP, LAST_TURN)
        with super().evaluation_step():
            yield

    def _serve_all_gathers(self, request: Request) -> None:
        if not request.mine:  # this rank is out of batches
            with self.engine.evaluation_step():
                pass

    def on_train_end(self) -> None:
        self.agree_on("the end of training")
        super().on_train_end()

    def on_exception(self, exception: BaseException) -> None:
        """Not `DDPStrategy`'s, which would rewrite some errors to recommend its own settings."""
        if self.run.failures is not None:
            self.run.failures.report(exception)

    # Collectives. Each first checks that all ranks are in it, so a mismatch is an error and not a hang.

    def agree_on(self, call: str, *values: int, detail: str = "") -> list[int] | None:
        if self.run.lockstep.in_step or (agreement := self.agreement()) is None:
            return None
        module, failures = self.lightning_module, self.run.failures
        trainer = None if module is None else internals.trainer_of(module)
        if trainer is not None and trainer.interrupted and not (failures or ranks_of(self)).all_failed():
            raise RuntimeError(f"{call} needs all ranks, and they did not fail together. Resume from a checkpoint.")
        advice = PADDING_ADVICE if self._is_evaluating and not self.pad_evaluation else ""
        return agreement.agree_on(call, *values, detail=detail, advice=advice)

    @property
    def _is_evaluating(self) -> bool:
        trainer = None if self.lightning_module is None else internals.trainer_of(self.lightning_module)
        return trainer is not None and (trainer.evaluating or trainer.sanity_checking or trainer.predicting)

    def barrier(self, name: str | None = None) -> None:
        met = self.agree_on("`barrier`", detail=f" ({name})" if name else "")
        if met is None or self.root_device.type != "cpu":
            super().barrier(name)

    def broadcast(self, obj: T, src: int = 0) -> T:
        # Lightning's timers broadcast a bool for each batch, which the rank agreement can carry.
        is_flag = self.global_rank == src and isinstance(obj, bool)
        met: Any = self.agree_on("`broadcast`", is_flag, is_flag and bool(obj))
        return met[1] == 1 if met and met[0] else super().broadcast(obj, src)

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        met = self.agree_on("a callback's decision", bool(decision), not decision)
        if met is None:
            return super().reduce_boolean_decision(decision, all)
        return not met[1] if all else bool(met[0])

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Tensor:
        if group is None and isinstance(tensor, Tensor):
            self.agree_on(f"`reduce` of {tensor_outline(tensor)}")
        return super().reduce(tensor, group, reduce_op)

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        if group in (None, dist.group.WORLD):
            if self.run.uneven_gather is not None and self._is_evaluating:
                return self.run.uneven_gather(tensor, partial(super().all_gather, sync_grads=sync_grads))
            self.agree_on(f"`all_gather` of {tensor_outline(tensor)}")
        return super().all_gather(tensor, group, sync_grads)


def tensor_outline(tensor: Tensor) -> str:
    return f"a {tensor.dtype} tensor of shape {tuple(tensor.shape)}"
