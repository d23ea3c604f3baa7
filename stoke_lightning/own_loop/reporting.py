"""The properties and print methods of the `Stoke` object."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from stoke_lightning.optim.scaler import LossScaler
from stoke_lightning.own_loop.helpers import ParamNormalize, unrolled_print
from stoke_lightning.own_loop.losses import LossTracker
from stoke_lightning.own_loop.run import LoopRun
from stoke_lightning.own_loop.status import StokeStatus
from stoke_lightning.trainer.state import as_stock_scaler
from stoke_lightning.utils.settings import integer

Loss = Tensor | Sequence[Tensor]


def _of_status(name: str) -> Any:
    return property(lambda self: getattr(self.status, name))


def listed_ranks(name: str, ranks: Any) -> list[int]:
    return [] if ranks is None else [integer(name, rank, 0) for rank in as_list(ranks)]


class Reporting:
    _status: StokeStatus
    _run: LoopRun
    _losses: LossTracker
    _loss: Any
    _info_ranks: list[int]

    batch_size, effective_batch_size = _of_status("batch_size"), _of_status("effective_batch_size")
    grad_accum, grad_clip, world_size = _of_status("grad_accum"), _of_status("grad_clip"), _of_status("world_size")
    gpu, cuda, nccl = _of_status("gpu"), _of_status("cuda"), _of_status("nccl")
    fp16, is_amp, is_apex = _of_status("fp16"), _of_status("is_amp"), _of_status("is_apex")
    distributed, is_ddp = _of_status("distributed"), _of_status("is_ddp")
    is_horovod, is_deepspeed = _of_status("is_horovod"), _of_status("is_deepspeed")
    oss, sharded, fully_sharded = _of_status("oss"), _of_status("sharded"), _of_status("fully_sharded")
    amp_config, apex_config, ddp_config = _of_status("amp_config"), _of_status("apex_config"), _of_status("ddp_config")
    oss_config, sddp_config, fsdp_config = (
        _of_status("oss_config"),
        _of_status("sddp_config"),
        _of_status("fsdp_config"),
    )
    deepspeed_config, horovod_config = _of_status("deepspeed_config"), _of_status("horovod_config")

    @property
    def status(self) -> StokeStatus:
        """The validated flags and configs that this object runs with."""
        return self._status

    @property
    def rank(self) -> int:
        """The global rank of this process; 0 if it is the only one."""
        return self._run.engine.ranks.rank

    @property
    def model_access(self) -> nn.Module:
        """The module that was passed as `model`. Its parameters act as whole tensors, even if sharded."""
        return self._run.engine.module

    @property
    def loss_access(self) -> Any:
        """The function or functions that were passed as `loss`."""
        return self._loss

    @property
    def optimizer(self) -> Optimizer:
        """The optimizer, for schedulers: an ordinary one under every backend. Only `step` may step it."""
        return self._run.optimizer

    @property
    def scaler(self) -> LossScaler | None:
        """The loss scaler, or None without loss scaling. It has `get_scale`, but is not a `GradScaler`."""
        return self._run.precision.scaler

    @property
    def fp16_state_dict(self) -> dict[str, Any] | None:
        """The loss scaler's state, or None: in APEX's format under an APEX level, else in `GradScaler`'s."""
        if self.scaler is None:
            return None
        scales = self.scaler.state_dict() or [{"scale": self.scaler.get_scale(), "clean_steps": 0}]
        if not self.is_apex:
            return as_stock_scaler(self.scaler, scales[0])
        return {
            f"loss_scaler{i}": {"loss_scale": s["scale"], "unskipped": s["clean_steps"]} for i, s in enumerate(scales)
        }

    @property
    def num_model_parameters(self) -> int:
        """The number of trainable parameters in the whole model. Tied weights count once."""
        return sum(shard.shape.numel() for shard in self._run.engine.view if shard.param.requires_grad)

    # Losses

    @property
    def step_loss(self) -> Any:
        """The latest loss, undivided and averaged over ranks. After an evaluation loss, every rank must read it."""
        return shaped_like(self._loss, self._losses.latest(self._mean_over_ranks))

    @property
    def ema_loss(self) -> Any:
        """The running average of the training losses, over all ranks."""
        return shaped_like(self._loss, self._losses.read().average)

    def detach_and_sync_loss(self, loss: Loss, device: Any = None) -> Any:
        """The mean over ranks, as a number or a list of them. Every rank must call it.

        Args:
            loss: A tensor, or a list or tuple of them.
            device: Where the ranks add it up. It can only be this rank's own device, which is the default.
        """
        own = self._run.engine.ranks.device
        if device is not None and str(device) not in (str(own), own.type, str(self.rank), str(own.index)):
            raise ValueError(f"device={device!r} is not this rank's, which is {own}. Leave it out.")
        return shaped_like(loss, self._mean_over_ranks(self._losses.stack(as_list(loss))))

    def _mean_over_ranks(self, values: Tensor) -> list[float]:
        ranks = self._run.engine.ranks
        self._run.strategy.agree_on(f"the mean of {len(values)} losses over ranks")
        return (ranks.all_reduce(values.clone()) / ranks.size).tolist()

    # Printing

    def print(self, msg: str | Sequence[str], single_line: bool = False) -> None:
        """Print on the ranks in `info_rank`."""
        if self.rank in self._info_ranks:
            unrolled_print(msg, single_line)

    def print_on_devices(self, msg: str | Sequence[str], rank: int | Sequence[int] | None = 0) -> None:
        """Print on the given rank or ranks, whatever `info_rank` is."""
        if self.rank in listed_ranks("rank", rank):
            unrolled_print(msg)

    def print_synced_loss(
        self, loss: Loss, prepend_msg: str = "Step Synced Loss", device: Any = None, single_line: bool = False
    ) -> None:
        """Print a result of `loss`, averaged over ranks and not divided for accumulation. Every rank must call it."""
        factor = self.grad_accum if self.model_access.training else 1
        values = [value * factor for value in as_list(self.detach_and_sync_loss(loss, device))]
        self._print_losses(prepend_msg, shaped_like(loss, values), single_line)

    def print_ema_loss(self, prepend_msg: str = "Current EMA Loss", single_line: bool = False) -> None:
        """Print `ema_loss` on the ranks in `info_rank`."""
        if self.rank in self._info_ranks:
            self._print_losses(prepend_msg, self.ema_loss, single_line)

    def print_mean_accumulated_synced_loss(
        self, prepend_msg: str = "Mean Accumulated & Synced Loss", pre_backwards: bool = True, single_line: bool = False
    ) -> None:
        """Print the accumulation window's mean loss over all ranks. It prints only in the window's last batch.

        `pre_backwards` says whether you call it before that batch's `backward`.
        """
        count = self._losses.in_window
        if self.rank in self._info_ranks and count and self._run.position + bool(pre_backwards) == self.grad_accum:
            means = [total / count for total in self._losses.read().window_sum]
            self._print_losses(prepend_msg, shaped_like(self._loss, means), single_line)

    def _print_losses(self, label: str, values: Any, single_line: bool) -> None:
        several = isinstance(values, (list, tuple))
        labels = [f"{label} {index}" for index in range(len(values))] if several else [label]
        self.print([f"{name}: {value:.3f}" for name, value in zip(labels, as_list(values), strict=True)], single_line)

    def print_num_model_parameters(self, normalize: ParamNormalize = ParamNormalize.MILLION) -> None:
        """Print `num_model_parameters`, in the unit `normalize`."""
        count = self.num_model_parameters / normalize.value
        self.print(f"Total Trainable Model Parameters: {count:.3f} {normalize.name}")

    def dump_model_parameter_info(self) -> None:
        """Print the name, whole shape, device and type of each trainable parameter."""
        shards = [shard for shard in self._run.engine.view if shard.param.requires_grad]
        self.print(
            [f"Name: {s.name}, Shape: {s.shape}, Device: {s.weight.device}, dtype: {s.weight.dtype}" for s in shards]
        )


def as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, (list, tuple)) else [value]


def shaped_like(model: Any, values: list[Any]) -> Any:
    return values if isinstance(model, list) else tuple(values) if isinstance(model, tuple) else values[0]
