"""The base of the callbacks that train only a part of chosen weights."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer

from stoke_lightning.callbacks.base import StokeCallback
from stoke_lightning.callbacks.common import SavesToSection, engine_of, prepare_gradients, weight_matrices
from stoke_lightning.callbacks.compression.masks import LocalMask, pack, unpack
from stoke_lightning.checkpoint.section import section_to_read, section_to_write
from stoke_lightning.engines.base import Engine
from stoke_lightning.sharding.shards import Shard
from stoke_lightning.trainer import internals
from stoke_lightning.trainer.callbacks import has_step_hooks, refuse_plain_steps
from stoke_lightning.utils.overrides import overriding
from stoke_lightning.utils.patterns import Patterns
from stoke_lightning.utils.settings import integer


class Masked(StokeCallback, SavesToSection):
    """Every rank keeps all masks on the host, as bits, so that saving and exporting them needs no other rank."""

    # Its key under `masks` in a checkpoint.
    kind: str
    worker_results = ("_saved",)
    # These exist while training runs.
    _engine: Engine
    _local: dict[Shard, LocalMask]
    # For each hooked optimizer, the masks of its next step. Found beforehand: in the step, its groups hold masters.
    _stepping: dict[Optimizer, list[LocalMask]]
    _until_training_ends: ExitStack

    def __init__(self, params: Any, seed: Any) -> None:
        self.params = None if params is None else Patterns("params", params)
        self.seed = integer("seed", seed, 0)
        # By parameter name: the `bits` and `shape` of its mask, and the `step` after which that was made.
        self._saved: dict[str, dict[str, Any]] = {}
        # The module that the masks were made for.
        self._module: LightningModule | None = None

    @property
    def masks(self) -> dict[str, Tensor]:
        """By parameter name, a bool tensor of its whole shape that is True where it trains."""
        return {name: self._mask(name) for name in self._saved}

    @property
    def state_key(self) -> str:
        return type(self).__name__ + ("" if self.params is None else str(self.params.patterns))

    # What a subclass supplies

    def _first_mask(self, trainer: Trainer, shard: Shard, earlier: Tensor | None) -> None:
        """Call `_set_mask`. `earlier` comes from a checkpoint or from the last fit of this module."""
        raise NotImplementedError

    def _before_update(self, trainer: Trainer, local: LocalMask) -> None:
        """The shard's gradient is reduced, and not masked yet. May be called several times for one step."""

    def _after_update(self, trainer: Trainer, optimizer: Optimizer, local: LocalMask) -> None:
        """The shard's master is updated, and not yet copied to the weights."""
        raise NotImplementedError

    # Masks

    def _shards(self, engine: Engine) -> list[Shard]:
        return weight_matrices(engine, self, self.params)

    def _mask(self, name: str) -> Tensor:
        return unpack(self._saved[name]["bits"], torch.Size(self._saved[name]["shape"]))

    def _set_mask(self, shard: Shard, on: Tensor, step: int) -> LocalMask:
        self._saved[shard.name] = {"bits": pack(on), "shape": list(shard.shape), "step": step}
        self._local[shard] = LocalMask(self._engine.view, shard, on)
        return self._local[shard]

    def _whole(self, shard: Shard) -> Tensor:
        return self._engine.view.gather(shard, shard.master, shard.dtype).to(self._engine.ranks.device)

    # Training

    def on_enter_train(self, trainer: Trainer, pl_module: LightningModule, stack: ExitStack) -> None:
        state = {"_engine": engine_of(trainer, self), "_local": {}, "_stepping": {}, "_until_training_ends": stack}
        stack.enter_context(overriding(self, **state))

    def _before_callbacks(self, trainer: Trainer, pl_module: LightningModule, hook: str) -> None:
        if hook == "on_train_start":
            self._start(trainer)

    @torch.no_grad()
    def _start(self, trainer: Trainer) -> None:
        shards = self._shards(self._engine)
        for other in internals.callbacks_of(trainer):
            if isinstance(other, Masked) and other is not self:
                theirs = set(other._shards(self._engine))
                if both := [shard.name for shard in shards if shard in theirs]:
                    names = f"{type(self).__name__} and {type(other).__name__}"
                    raise ValueError(f"{names} both have a mask for {both}. Give them other `params`.")
        earlier = self._saved if self._module is trainer.lightning_module else {}
        self._saved = {shard.name: earlier[shard.name] for shard in shards if shard.name in earlier}
        self._module = trainer.lightning_module
        self._engine.view.read_weights(shards)
        with self._engine.view.writing("the choice of masks"):
            self._set_first_masks(trainer, shards)
        self._engine.weights_changed()
        refuse_plain_steps(trainer, self, [shard.param for shard in shards], self._until_training_ends)

    def _set_first_masks(self, trainer: Trainer, shards: list[Shard]) -> None:
        for shard in shards:
            mask = self._mask(shard.name).to(self._engine.ranks.device) if shard.name in self._saved else None
            if mask is not None and mask.shape != shard.shape:
                raise ValueError(
                    f"The saved mask of {shard.name!r} has the shape {tuple(mask.shape)} of another model."
                )
            self._first_mask(trainer, shard, mask)
            for optimizer in trainer.optimizers:
                self._local[shard].clear_state(optimizer)

    def _of(self, optimizer: Optimizer) -> list[LocalMask]:
        return [self._local[s] for s in self._engine.view.of(optimizer) if s in self._local and s.param.requires_grad]

    @torch.no_grad()
    def _edit_gradients(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        # Optimizers may be replaced in the middle of a run.
        if optimizer not in self._stepping and has_step_hooks(optimizer):
            # In that hook the masters are updated, and the engine has yet to copy them to the weights.
            self._until_training_ends.enter_context(optimizer.register_step_post_hook(partial(self._stepped, trainer)))
        prepare_gradients(trainer, optimizer)
        self._stepping[optimizer] = self._of(optimizer)
        with self._engine.view.writing("the masking of gradients"):
            for local in self._stepping[optimizer]:
                self._before_update(trainer, local)
                local.clear(local.shard.grad)

    @torch.no_grad()
    def _stepped(self, trainer: Trainer, optimizer: Optimizer, *_: Any) -> None:
        masks, self._stepping[optimizer] = self._stepping[optimizer], []
        for local in masks:
            self._after_update(trainer, optimizer, local)

    def _edit_update(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer, skipped: Tensor) -> None:
        """torch runs no hook for a class that leaves out `Optimizer.__init__`, as wrappers such as Lookahead do."""
        if (masks := self._stepping.get(optimizer)) and not skipped:
            with self._engine.view.writing("the masking of weights"):
                self._stepped(trainer, optimizer)
                self._engine.sync_weights([local.shard for local in masks])

    # Checkpoints

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self._module is pl_module and self._saved:
            saved = section_to_write(checkpoint).setdefault("masks", {}).setdefault(self.kind, {})
            saved.update({name: dict(entry) for name, entry in self._saved.items()})

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        saved = section_to_read(checkpoint).get("masks", {}).get(self.kind, {})
        # Copies, since the file may be mapped, and may be replaced.
        self._saved = {name: {**entry, "bits": entry["bits"].cpu().clone()} for name, entry in saved.items()}
        self._module = pl_module
