"""The `Stoke` object."""

import os
import uuid
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from stoke_lightning.checkpoint.section import ADVICE, find_unsafe
from stoke_lightning.checkpoint.storage.atomic import locate
from stoke_lightning.own_loop import backends, launch, saving
from stoke_lightning.own_loop.configs import (
    ClipGradConfig,
    ClipGradNormConfig,
    DistributedOptions,
    FP16Options,
    StokeOptimizer,
)
from stoke_lightning.own_loop.loader import by_name, make_loader
from stoke_lightning.own_loop.losses import LossTracker
from stoke_lightning.own_loop.reporting import Loss, Reporting, as_list, listed_ranks, shaped_like
from stoke_lightning.own_loop.run import LoopRun, modules_to
from stoke_lightning.own_loop.status import StokeStatus
from stoke_lightning.registry import check_pair
from stoke_lightning.utils.settings import flag, number


class Stoke(Reporting):
    """Runs a model and an optimizer on any backend, in a training loop of your own.

    Args:
        model: A plain module.
        optimizer: A `StokeOptimizer`: the dict of an `optimizer` class and its `optimizer_kwargs`.
        loss: A function, or a list or tuple of them that all take the same arguments.
        batch_size_per_device: For `DataLoader`.
        grad_accum_steps: The backward passes in one optimizer step.
        grad_clip: By value or by norm.
        gpu: Whether to run on a GPU. Without it, every other flag runs on CPU ranks.
        fp16: "amp", "apex_O1", "apex_O2", "deepspeed" or "bf16".
        distributed: "ddp", "horovod" or "deepspeed". torchrun, horovodrun or SLURM starts the ranks.
        fairscale_oss: Shard the optimizer state.
        fairscale_sddp: Shard the gradients too.
        fairscale_fsdp: In place of those two, shard the weights too.
        configs: The config objects of backends. Those that the flags do not choose are left unused.
        info_rank: The rank or ranks that print.
        verbose: Print the status at the start, and a line for each save and load.
        ema_weight: The share of each new loss in `ema_loss`.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: StokeOptimizer,
        loss: Callable[..., Tensor] | Sequence[Callable[..., Tensor]],
        batch_size_per_device: int,
        grad_accum_steps: int | None = 1,
        grad_clip: ClipGradConfig | ClipGradNormConfig | None = None,
        gpu: bool = False,
        fp16: FP16Options | str | None = None,
        distributed: DistributedOptions | str | None = None,
        fairscale_oss: bool = False,
        fairscale_sddp: bool = False,
        fairscale_fsdp: bool = False,
        configs: Sequence[Any] | None = None,
        info_rank: int | Sequence[int] | None = 0,
        verbose: bool = True,
        ema_weight: float = 0.1,
    ) -> None:
        _check_types(model, optimizer, loss)
        self._loss = loss
        self._info_ranks, self._verbose = listed_ranks("info_rank", info_rank), flag("verbose", verbose)
        weight = number("ema_weight", ema_weight, "a number above 0, up to 1", lambda x: 0 < x <= 1)
        self._status = status = StokeStatus(
            batch_size=batch_size_per_device,
            grad_accum=grad_accum_steps,
            grad_clip=grad_clip,
            gpu=gpu,
            fp16=fp16,
            distributed=distributed,
            sharding=(fairscale_oss, fairscale_sddp, fairscale_fsdp),
            configs=configs,
        )
        strategy = backends.make_strategy(status)
        strategy.precision_plugin = backends.make_precision(status)
        launch.place(strategy, backends.make_placement(status))
        check_pair(strategy)
        launch.connect(strategy)
        status.world_size = getattr(strategy, "world_size", 1)
        if self._info_ranks and min(self._info_ranks) >= status.world_size:
            raise ValueError(f"info_rank={info_rank} names no rank of this job, which has {status.world_size}.")

        def make_optimizer() -> torch.optim.Optimizer:
            return optimizer["optimizer"](model.parameters(), **(optimizer.get("optimizer_kwargs") or {}))

        self._run = LoopRun(strategy, model, make_optimizer, status.grad_accum)
        ranks = self._run.engine.ranks
        modules_to(ranks.device, as_list(loss))
        self._losses = LossTracker(len(as_list(loss)), weight, ranks.device, strategy.host_group("losses"))
        if status.is_horovod or (not status.gpu and (status.distributed or status.fp16)):
            self._run.keep_until_closed()
        self._tell(f"{strategy.strategy_name} with {strategy.stoke_precision.name} on {ranks.device}: {status}")

    def _tell(self, message: str) -> None:
        if self._verbose:
            self.print(message)

    # The loop

    def DataLoader(self, dataset: Any, *args: Any, **kwargs: Any) -> DataLoader:
        """Make a torch `DataLoader` that uses `batch_size_per_device` and moves its batches to the device."""
        loader = make_loader(dataset, self.status, self._run.engine.ranks.device, by_name(args, kwargs))
        self._run.strategy.process_dataloader(loader)
        return loader

    def model(self, *args: Any, **kwargs: Any) -> Any:
        """Run the model's forward pass. With gradients enabled it is a training call, which every rank must make."""
        return self._run.forward(args, kwargs)

    def loss(self, *args: Any, **kwargs: Any) -> Any:
        """Compute the loss or losses. In training mode the result is divided by `grad_accum_steps`."""
        training = self.model_access.training
        if training and torch.is_grad_enabled():  # an evaluation's copies of the weights would take no gradient
            self._run.leave_evaluation()
        with self._run.precision.forward_context():
            losses = [function(*args, **kwargs) for function in as_list(self._loss)]
        if strange := [type(loss).__name__ for loss in losses if not isinstance(loss, Tensor)]:
            raise TypeError(f"Each loss function must return a tensor, and one returned a {strange[0]}.")
        self._losses.add(losses, training=training and torch.is_grad_enabled())
        if training and self.grad_accum > 1:
            losses = [loss / self.grad_accum for loss in losses]
        return shaped_like(self._loss, losses)

    def backward(self, loss: Loss) -> None:
        """Run backward on a result of `loss`, with any loss scaling. The gradients of several losses are summed."""
        if not as_list(loss) or not all(isinstance(part, Tensor) for part in as_list(loss)):
            raise TypeError(f"`backward` takes a tensor, or a list or tuple of them, and was given {loss!r}.")
        self._losses.send()
        self._run.backward(as_list(loss))

    def step(self) -> None:
        """At the end of an accumulation window: clip, update and clear the gradients. Otherwise it does nothing."""
        if self._run.position >= self.grad_accum:
            self._run.take_step(self.grad_clip)
            self.reset()

    def zero_grads(self) -> None:
        """Clear the gradients, without starting a new accumulation window."""
        self._run.clear_gradients()

    def reset(self) -> None:
        """Start a new accumulation window, and drop the gradients of this one."""
        self.zero_grads()
        self._run.position = self._losses.in_window = 0

    def reset_ema(self) -> None:
        """Restart `ema_loss` from the next training loss."""
        self._losses.averaged = 0

    def reset_tracking(self) -> None:
        """Set the step counts, the place in the window and all losses to 0. The gradients stay."""
        self._run.position = 0
        self._run.state.set_counts({"backward_steps": 0, "optimizer_steps": 0, "skipped_steps": 0})
        self._losses.load_state_dict(None)

    def barrier(self) -> None:
        """Wait until every rank has called it."""
        self._run.strategy.barrier()

    @torch.inference_mode(False)
    def close(self) -> None:
        """Unwrap the model, which is left unsharded and holding the master weights. Every rank must call it."""
        self._losses.read()
        self._run.close()

    # Checkpoints. Every rank must call these. Inference mode is off, since training could not update its tensors.

    @torch.inference_mode(False)
    def save(
        self,
        path: str | os.PathLike[str],
        name: object = None,
        extension: str = "pt",
        create_directory: bool = True,
        extras: dict[str, Any] | None = None,
    ) -> tuple[Any, str]:
        """Write `stoke-<name>-backward-step-<n>.<extension>`, and return the folder and that tag.

        Args:
            path: A folder, or an fsspec URL.
            name: By default a new UUID for each call.
            extension: Of the file.
            create_directory: Whether the folder is made if it is missing.
            extras: Plain data, which `load` gives back. Those of rank 0 are saved.
        """
        self._run.rest()
        self._run.strategy.agree_on("`save`")

        def choose_tag() -> str:
            chosen = uuid.uuid4() if name is None else name
            tag = f"stoke-{chosen}-backward-step-{self._run.step.backward_count}.{extension}"
            if os.path.basename(tag) != tag:
                raise ValueError(
                    f"name={name!r} and extension={extension!r} must not hold a folder. Pass it as `path`."
                )
            filesystem, folder = locate(path)
            if not flag("create_directory", create_directory) and not filesystem.isdir(folder):
                raise FileNotFoundError(f"The folder {path} does not exist, and create_directory is False.")
            return tag

        # Rank 0's extras are the ones that are saved.
        tag, problem = self._run.strategy.peers().first(lambda: (choose_tag(), find_unsafe(extras, "extras")))
        target = os.path.join(path, tag)
        saving.save(self._run, self._losses, target, None if problem else extras)
        if problem:  # raised after the save, so that bad extras do not lose the checkpoint
            raise TypeError(
                f"{problem}, which weights_only=True would not load. {target} is saved without extras. {ADVICE}"
            )
        self._tell(f"Saved {target}")
        return path, tag

    @torch.inference_mode(False)
    def load(self, path: str | os.PathLike[str], tag: str, strict: bool = True, *, weights_only: bool = True) -> Any:
        """Resume from a file of any backend, of a Trainer or of the original Stoke, and return its extras."""
        self._run.rest()
        self._run.strategy.agree_on("`load`")
        source = os.path.join(path, tag)
        extras = saving.load(
            self._run, self._losses, source, flag("strict", strict), flag("weights_only", weights_only)
        )
        self._tell(f"Loaded {source}")
        return extras


def _check_types(model: Any, optimizer: Any, loss: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, and is of type {type(model).__name__}.")
    wanted = "optimizer must be a StokeOptimizer, as in {'optimizer': torch.optim.AdamW, 'optimizer_kwargs': {}}"
    if not isinstance(optimizer, Mapping):
        raise TypeError(f"{wanted}, and is of type {type(optimizer).__name__}.")
    kind, arguments = optimizer.get("optimizer"), optimizer.get("optimizer_kwargs") or {}
    if not (isinstance(kind, type) and issubclass(kind, torch.optim.Optimizer)):
        given = f"the class {kind.__name__}" if isinstance(kind, type) else f"of type {type(kind).__name__}"
        raise TypeError(f"{wanted}. Its 'optimizer' is {given}, and not a class of optimizers.")
    if optimizer.keys() - {"optimizer", "optimizer_kwargs"} or not isinstance(arguments, Mapping):
        raise TypeError(f"{wanted}, and is {optimizer!r}.")
    for function in as_list(loss) or [loss]:
        if not callable(function) or (isinstance(function, type) and issubclass(function, nn.Module)):
            given = f"the class {function.__name__}" if callable(function) else f"of type {type(function).__name__}"
            raise TypeError(f"loss must be a callable, or a list or tuple of them, and one is {given}.")
