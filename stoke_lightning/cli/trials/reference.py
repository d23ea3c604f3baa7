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
from stoke_lightning.modules.quantized import is_packed
from stoke_lightning.trainer.internals import train_on
from stoke_lightning.trainer.loops.epoch import hold_schedulers
from stoke_lightning.trainer.patches import Patch

# Adam makes a step of rounding noise where the true gradient is 0, as for a bias in front of a softmax or a norm.
_NOISE = 1e-6
# Its first step is the gradient's sign, which half precision may flip within this many roundings of a typical one.
_ROUNDINGS = 8
# Keeps the gradients of the run under fp16 autocast from underflowing. A power of two changes no other value.
_LOSS_SCALE = 1024.0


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
    def __init__(self, first: dict[str, Tensor], skipped: list[bool], half: torch.dtype | None) -> None:
        self._first, self._skipped, self._steps = first, skipped, 0
        self._rounding = _ROUNDINGS * torch.finfo(half).eps if half else 0.0
        self._weights: list[float] = []
        self._skips = False
        self.batches: _Batches
        self.until = ExitStack()
        self._signal: dict[str, Tensor] = {}

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        train_on(trainer, self.batches, self.until)
        Patch.TRAINING_STEP.on(trainer.strategy, self._weigh, self.until)
        Patch.RESTORE_MODEL.once(trainer._checkpoint_connector, partial(self._fill, pl_module))
        hold_schedulers(trainer, lambda: self._skips, self.until)

    def _fill(self, module: LightningModule, restore: Any) -> None:
        Blanks().allocate(module)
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
            typical = size.double().norm() / size.count_nonzero().sqrt()
            # 0: no gradient yet; 1: nothing but noise; 2: a real one; 3: a first one of uncertain sign.
            level = (size > 0).to(torch.uint8) + (size > floor)
            before = self._signal.get(name, torch.zeros_like(level))
            level[(before == 0) & (size > 0) & (size < self._rounding * typical)] = 3
            self._signal[name] = torch.maximum(level, before)

    def counts(self, name: str, param: Tensor) -> Tensor:
        """The elements that rounding noise has not steered."""
        return self._signal.get(name, torch.zeros(param.shape)) % 2 == 0


class _Autocast(Callback):
    """torch's autocast in an fp32 Trainer. A fault in a precision plugin thus cannot widen its own tolerance."""

    def __init__(self, dtype: torch.dtype, until: ExitStack) -> None:
        self._dtype, self._until = dtype, until

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        Patch.TRAINING_STEP.on(trainer.strategy, partial(self._step, pl_module.device.type), self._until)
        if self._dtype == torch.float16:
            Patch.BACKWARD.on(
                trainer.strategy, lambda call, loss, *a, **k: call(loss * _LOSS_SCALE, *a, **k), self._until
            )
            for param in pl_module.parameters():
                if param.requires_grad:
                    param.register_hook(lambda grad: grad / _LOSS_SCALE)

    def _step(self, device: str, training_step: Any, *args: Any) -> Any:
        with torch.autocast(device, self._dtype, cache_enabled=False):  # a manual step changes the weights within it
            return training_step(*args)


def replay(
    folder: Path, trial: Trial, recorded: Path, size: int, notes: dict[str, Any], half: torch.dtype | None
) -> dict[str, Any]:
    """For each parameter: how far it moved, how far from there the recorded run ended, and how large it is.

    After `replay_rounded`, also how far from there that run ended. `half` is the type that the ranks computed in.
    """
    module, callback, splits = _train(folder, trial, recorded, size, notes, half=half)
    files = {"moved": "first", "apart": "last", "rounding": "rounded"}
    others = {
        key: torch.load(path, weights_only=True) for key, name in files.items() if (path := recorded / name).exists()
    }
    distances, noisy = {}, 0
    for name, param in module.named_parameters():
        if is_packed(param):
            continue
        plain = param.detach().cpu().to(torch.promote_types(param.dtype, torch.float64))
        counts = callback.counts(name, param)
        distances[name] = {key: float((plain - other[name])[counts].norm()) for key, other in others.items()}
        distances[name]["size"] = float(plain[counts].norm())
        noisy += int((~counts).sum())
    layers = sorted({type(layer).__name__ for layer in module.modules() if _depends_on_split(layer)})
    return {"distances": distances, "noisy": noisy, "joined": splits == 1, "layers": layers}


def replay_rounded(
    folder: Path, trial: Trial, recorded: Path, size: int, notes: dict[str, Any], autocast: torch.dtype | None
) -> None:
    """The same steps in another precision than `replay`'s, to show how far rounding alone takes the weights."""
    module, *_ = _train(folder, trial, recorded, size, notes, autocast=autocast)
    torch.save({name: param.detach().cpu() for name, param in module.named_parameters()}, recorded / "rounded")


def _train(
    folder: Path,
    trial: Trial,
    recorded: Path,
    size: int,
    notes: dict[str, Any],
    half: torch.dtype | None = None,
    autocast: torch.dtype | None = None,
) -> tuple[LightningModule, _Replay, int]:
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
    callback = _Replay(torch.load(recorded / "first", weights_only=True), notes["skipped"], half)
    trainer = trial.trainer(job, folder, callback, *([_Autocast(autocast, callback.until)] if autocast else []))
    callback.batches = _Batches(trainer, epochs)
    if math.isfinite(notes["length"]):
        callback.batches = sized = _SizedBatches(trainer, epochs)
        sized.length = len(epochs[0]) if len(epochs) > 1 else notes["length"] * splits
    with callback.until:
        trial.fit(job, trainer)
    return job.model, callback, splits


def _depends_on_split(layer: torch.nn.Module) -> bool:
    name = type(layer).__name__
    return "BatchNorm" in name or ("Dropout" in name and getattr(layer, "p", 1) > 0)
