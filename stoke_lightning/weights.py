"""The module with its whole weights, in the middle of a run."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn

from stoke_lightning import _lightning
from stoke_lightning.callbacks.weight_ema import WeightEMA
from stoke_lightning.core.engine import RUNNING, Engine
from stoke_lightning.core.whole import stand_ins, whole_weights
from stoke_lightning.strategies.base import StokeStrategy


@contextmanager
def full_weights(module: nn.Module, *, ema: bool = False, device: torch.device | str | None = None) -> Iterator[None]:
    """Make the module plain for a while: whole, holding the master weights, and free of collectives.

    Every rank must enter the block. Within it, one rank alone may call `save_pretrained`, `generate` or `state_dict`.

    Args:
        module: The `LightningModule`, or any module inside it. The whole `LightningModule` is gathered.
        ema: Use the average of the Trainer's `WeightEMA` callback, and discard changes to the weights. Otherwise
            changes are kept, so make them on every rank.
        device: Where the weights go; by default the rank's device. Pass "cpu" to save a model that does not fit there.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"`full_weights` takes a module, and was given a {type(module).__name__}.")
    module = getattr(module, "_orig_mod", module)  # as `torch.compile` returned it
    engine = next((engine for engine in RUNNING if any(inner is module for inner in engine.module.modules())), None)
    root = module if engine is None else engine.module
    _meet(engine)
    averages = _averages(root) if ema else None
    with ExitStack() as stack:
        if engine is not None:
            stack.enter_context(whole_weights(engine, averages, torch.device(device or engine.ranks.device)))
            _report_the_masters_type(engine, stack)
        elif averages is not None:
            values = {
                param: value.to(device or param.device, param.dtype, copy=True) for param, value in averages.items()
            }
            stack.enter_context(stand_ins(root, values))
        yield


def _trainer_of(module: nn.Module) -> Trainer | None:
    return _lightning.trainer_of(module) if isinstance(module, LightningModule) else None


def _meet(engine: Engine | None) -> None:
    if engine is not None and engine.view.sharded and not engine.aside:
        trainer = _trainer_of(engine.module)
        if trainer is not None and isinstance(trainer.strategy, StokeStrategy):
            trainer.strategy.meet("`full_weights`")


def _averages(module: nn.Module) -> dict[Tensor, Tensor]:
    trainer = _trainer_of(module)
    for callback in [] if trainer is None else vars(trainer)["callbacks"]:
        if isinstance(callback, WeightEMA):
            return callback._averages()
    raise ValueError(
        "ema=True needs a `LightningModule` whose Trainer has the WeightEMA callback, and "
        f"{type(module).__name__} has none."
    )


def _report_the_masters_type(engine: Engine, until: ExitStack) -> None:
    if engine.casting.weights is not None and isinstance(engine.module, LightningModule):
        until.callback(_lightning.set_dtype, engine.module, engine.module.dtype)  # type: ignore[arg-type]
        _lightning.set_dtype(engine.module, next((shard.dtype for shard in engine.view), torch.float32))
