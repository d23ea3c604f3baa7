"""The module with its whole weights, in the middle of a run."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor, nn

from stoke_lightning.callbacks.compression.weight_compression import uncompressed
from stoke_lightning.callbacks.training.weight_ema import WeightEMA
from stoke_lightning.distributed.ranks import Ranks
from stoke_lightning.engines.base import Engine, engine_running
from stoke_lightning.engines.full_weights import substituting, whole_weights
from stoke_lightning.lightnings.classes import is_instance
from stoke_lightning.modules.names import uncompiled
from stoke_lightning.modules.quantized import is_packed
from stoke_lightning.optim import norms
from stoke_lightning.strategies.base import StokeStrategy
from stoke_lightning.trainer import internals
from stoke_lightning.utils.settings import norm_order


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
    module, engine = _find("full_weights", module)
    root = module if engine is None else engine.module
    averages = _averages(root) if ema else None
    with ExitStack() as stack:
        stack.enter_context(uncompressed(_callbacks(root)))
        if engine is not None:
            stack.enter_context(whole_weights(engine, averages, torch.device(device or engine.ranks.device)))
            _report_the_masters_type(engine, stack)
        elif averages is not None:
            values = {
                param: value.to(device or param.device, param.dtype, copy=True) for param, value in averages.items()
            }
            stack.enter_context(substituting(root, values))
        yield


def weight_norm(module: nn.Module, norm_type: float = 2.0) -> Tensor:
    """The norm of all master weights of a module, with tied ones once. During a sharded run every rank must call it.

    Args:
        module: The `LightningModule`, or any module inside it.
        norm_type: The order of the norm; may be `inf`.
    """
    order = norm_order("norm_type", norm_type)
    module, engine = _find("weight_norm", module)
    with uncompressed(_callbacks(module if engine is None else engine.module)):
        params = [p for p in module.parameters() if (p.is_floating_point() or p.is_complex()) and not is_packed(p)]
        if engine is None or engine.has_full_weights:
            engine = Engine(Ranks(params[0].device if params else torch.device("cpu")))
            engine.describe(module)
        each = norms.weight_norms(engine.view, [engine.view[param] for param in params], order)
    return torch.linalg.vector_norm(each, order) if params else each.sum()


def _trainer_of(module: Any) -> Trainer | None:
    return internals.trainer_of(module) if is_instance(module, LightningModule) else None


def _find(call: str, module: nn.Module) -> tuple[nn.Module, Engine | None]:
    """The module and the engine that runs it. If that is sharded, check that all ranks are in this call."""
    if not isinstance(module, nn.Module):
        raise TypeError(f"`{call}` takes a module, and was given a {type(module).__name__}.")
    module = uncompiled(module)
    engine = engine_running(module)
    if engine is not None and engine.view.sharded and not engine.has_full_weights:
        trainer = _trainer_of(engine.module)
        if trainer is not None and isinstance(trainer.strategy, StokeStrategy):
            trainer.strategy.agree_on(f"`{call}`")
    return module, engine


def _callbacks(module: nn.Module) -> list[Callback]:
    trainer = _trainer_of(module)
    return [] if trainer is None else internals.callbacks_of(trainer)


def _averages(module: nn.Module) -> dict[Tensor, Tensor]:
    for callback in _callbacks(module):
        if isinstance(callback, WeightEMA):
            return callback._averages()
    raise ValueError(
        "ema=True needs a `LightningModule` whose Trainer has the WeightEMA callback, and "
        f"{type(module).__name__} has none."
    )


def _report_the_masters_type(engine: Engine, until: ExitStack) -> None:
    if engine.casting.weights is not None and is_instance(engine.module, LightningModule):
        until.callback(internals.set_dtype, engine.module, engine.module.dtype)  # type: ignore[arg-type]
        internals.set_dtype(engine.module, next((shard.dtype for shard in engine.view), torch.float32))
