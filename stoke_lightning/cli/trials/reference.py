"""What `verify` compares with: Lightning's own single-device step, on the batches of all ranks together."""

import math
import pickle
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from copy import copy
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer

from stoke_lightning.cli.mistakes import Mistake
from stoke_lightning.cli.trials.trial import Trial
from stoke_lightning.modules.meta import Blanks
from stoke_lightning.trainer.internals import train_on
from stoke_lightning.trainer.loops.epoch import hold_schedulers
from stoke_lightning.trainer.patches import Patch

# Adam makes a step of rounding noise where the true gradient is 0, as for a bias in front of a softmax or a norm.
_NOISE = 1e-6


class _Unlike(Exception):
    """The ranks' batches do not join, as when each is padded to its own length."""


def _join(parts: list[Any]) -> Any:
    first = parts[0]
    if len(parts) == 1:
        return first
    if isinstance(first, Tensor):
        if first.ndim == 0 or any(part.shape[1:] != first.shape[1:] for part in parts):
            raise _Unlike
        return torch.cat(parts)
    if isinstance(first, Mapping) and all(part.keys() == first.keys() for part in parts):
        joined: Any = copy(first)
        joined.update({key: _join([part[key] for part in parts]) for key in first})
        return joined
    if isinstance(first, (list, tuple)) and all(isinstance(item, str) for item in first):
        return [item for part in parts for item in part]
    if isinstance(first, (list, tuple)) and all(len(part) == len(first) for part in parts):
        items = [_join(list(column)) for column in zip(*parts, strict=True)]
        return getattr(first, "_make", type(first))(items)
    if isinstance(first, (str, bool, type(None))) and all(part == first for part in parts):
        return first
    raise _Unlike


class _Batches:
    def __init__(self, trainer: Trainer, epochs: list[list[Any]]) -> None:
        self._trainer, self._epochs = trainer, epochs

    def __iter__(self) -> Iterator[Any]:
        if self._trainer.current_epoch >= len(self._epochs):
            raise Mistake("The plain process took fewer steps than the ranks on the same batches.")
        return iter(self._epochs[self._trainer.current_epoch])


class _SizedBatches(_Batches):
    length: int

    def __len__(self) -> int:
        return self.length


class _Replay(Callback):
    def __init__(self, first: dict[str, Tensor], skipped: list[bool]) -> None:
        self._first, self._skipped, self._steps = first, skipped, 0
        self._weights: list[float] = []
        self._skips = False
        self.batches: _Batches
        self.until = ExitStack()
        self.signal: dict[str, Tensor] = {}

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        train_on(trainer, self.batches, self.until)
        Patch.TRAINING_STEP.on(trainer.strategy, self._weigh, self.until)
        Patch.RESTORE_MODEL.once(trainer._checkpoint_connector, partial(self._fill, pl_module))
        hold_schedulers(trainer, lambda: self._skips, self.until)

    def _fill(self, module: LightningModule, restore: Any) -> None:
        Blanks().allocate(module, partial(torch.empty_like, device="cpu"))
        restore()

    @torch.no_grad()
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for name, tensor in (*pl_module.named_parameters(), *pl_module.named_buffers()):
            tensor.copy_(self._first[name])

    def _weigh(self, training_step: Any, *args: Any) -> Any:
        """Lightning does not know `loss_weight`: sum the weighted losses, and divide before the step."""
        output = training_step(*args)
        if not (isinstance(output, Mapping) and "loss_weight" in output):
            return output
        self._weights.append(weight := float(output["loss_weight"]))
        return {**output, "loss": output["loss"] * weight} if weight else None

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        self._skips = any(self._skipped[self._steps : self._steps + 1])
        total, self._weights, self._steps = sum(self._weights), [], self._steps + 1
        if self._skips:
            optimizer.zero_grad()
        grads = {name: param.grad for name, param in pl_module.named_parameters() if param.grad is not None}
        for grad in grads.values() if total else ():
            grad.mul_(trainer.accumulate_grad_batches / total)
        squares = sum(float(grad.to_dense().abs().double().square().sum()) for grad in grads.values())
        floor = _NOISE * math.sqrt(squares / max(sum(grad.numel() for grad in grads.values()), 1))
        for name, grad in grads.items():
            size = grad.to_dense().abs().cpu()
            # 0: no gradient yet; 1: nothing but noise; 2: a real one.
            level = (size > 0).to(torch.uint8) + (size > floor)
            self.signal[name] = torch.maximum(level, self.signal.get(name, level))


def replay(folder: Path, trial: Trial, recorded: Path, size: int, notes: dict[str, Any]) -> dict[str, Any]:
    """For each parameter, the squares of how far it moved and of how far from it the recorded run ended."""
    job = trial.parse()
    job.build()
    by_rank = [pickle.loads((recorded / f"batches{rank}").read_bytes()) for rank in range(size)]
    rounds = [
        [[*map(pickle.loads, parts)] for parts in zip(*epoch, strict=True)] for epoch in zip(*by_rank, strict=True)
    ]
    try:
        epochs, splits = [[_join(parts) for parts in epoch] for epoch in rounds], 1
    except _Unlike:
        if not job.model.automatic_optimization:
            raise Mistake("The ranks' batches differ in shape, so one process cannot take them. Pad alike.") from None
        epochs, splits = [[part for parts in epoch for part in parts] for epoch in rounds], size
    arguments = job.config_init["trainer"]
    arguments["accumulate_grad_batches"] *= splits
    arguments["limit_train_batches"], arguments["overfit_batches"] = None, 0.0
    first, last = (torch.load(recorded / name, weights_only=True) for name in ("first", "last"))
    callback = _Replay(first, notes["skipped"])
    trainer = trial.trainer(job, folder, callback)
    callback.batches = _Batches(trainer, epochs)
    if math.isfinite(notes["length"]):
        callback.batches = sized = _SizedBatches(trainer, epochs)
        sized.length = len(epochs[0]) if len(epochs) > 1 else notes["length"] * splits
    with callback.until:
        trial.fit(job, trainer)
    squares, noisy = {}, 0
    for name, param in job.model.named_parameters():
        plain = param.detach().cpu().to(torch.promote_types(param.dtype, torch.float64))
        counts = callback.signal.get(name, torch.zeros(param.shape)) != 1
        squares[name] = [float((plain - other[name])[counts].abs().square().sum()) for other in (first, last)]
        noisy += int((~counts).sum())
    layers = sorted({type(layer).__name__ for layer in job.model.modules() if _depends_on_split(layer)})
    return {"squares": squares, "noisy": noisy, "joined": splits == 1, "layers": layers}


def _depends_on_split(layer: torch.nn.Module) -> bool:
    name = type(layer).__name__
    return "BatchNorm" in name or ("Dropout" in name and getattr(layer, "p", 1) > 0)
