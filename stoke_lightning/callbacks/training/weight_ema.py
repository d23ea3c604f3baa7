"""A moving average of the weights, sharded as the masters are."""

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from stoke_lightning.callbacks.common import SavesToSection, engine_of, step_of
from stoke_lightning.checkpoint.deferred import copy_part, copy_shard
from stoke_lightning.checkpoint.exchange import for_checkpoint
from stoke_lightning.checkpoint.section import section_to_read, section_to_write
from stoke_lightning.checkpoint.weights import gather_weights, keys_of
from stoke_lightning.engines.base import Engine
from stoke_lightning.modules.names import plain_name, plain_parameters, uncompiled
from stoke_lightning.modules.staging import page_out
from stoke_lightning.sharding.shards import Shard
from stoke_lightning.utils.settings import checked, choice, integer, number, strings


class WeightEMA(SavesToSection):
    """Averages the trained parameters after each step that is not skipped. Buffers stay live.

    Args:
        decay: The share of the old average. The first update copies the weights.
        warmup_steps: The decay rises linearly from 0 to `decay` over this many updates.
        start_step: The first optimizer step, counted from 1, that enters the average.
        use_for: Which of "validate", "test" and "predict" run on the average, once there is one.
    """

    worker_results = ("_updates", "_whole")

    @checked
    def __init__(
        self,
        decay: float = 0.999,
        *,
        warmup_steps: int = 0,
        start_step: int = 0,
        use_for: str | Sequence[str] = "validate",
    ) -> None:
        self.decay = number("decay", decay, "a number from 0 to below 1", lambda x: 0 <= x < 1)
        self.warmup_steps = integer("warmup_steps", warmup_steps, 0)
        self.start_step = integer("start_step", start_step, 0)
        stages = strings("use_for", use_for)
        self.use_for = {choice("use_for", stage, ("validate", "test", "predict")) for stage in stages}
        # A 0-d tensor that may be on the device, since only the device may know whether a step was skipped.
        self._updates = torch.zeros((), dtype=torch.int64)
        # The average is in `_parts`, sharded, while training. Otherwise it is in `_whole`, on the host, by name.
        self._parts: dict[Shard, Tensor | None] = {}
        self._whole: dict[str, Tensor] = {}
        self._engine: Engine | None = None
        # The module whose weights the average follows. Any other is evaluated as it is.
        self._module: LightningModule | None = None
        self._was_loaded = False
        # Host copies of this rank's masters and weights, while the average stands in for them.
        self._live: dict[Tensor, Tensor] = {}
        self._step = 0

    @property
    def updates(self) -> int:
        """How many steps are in the average."""
        return int(self._updates)

    def averaged_state_dict(self, module: LightningModule) -> dict[str, Any]:
        """The module's state dict with the averaged weights. While a sharded fit runs, every rank must call it."""
        if not self.updates:
            raise RuntimeError(f"WeightEMA has no average yet: it starts at step {max(self.start_step, 1)}.")
        module = uncompiled(module)
        engine = self._engine
        running = engine is not None and engine.module is module
        state = gather_weights(engine, everywhere=True) if engine is not None and running else module.state_dict()
        _put(state, module, self._gather() or self._whole)
        return copy.deepcopy(state)

    def _averages(self) -> dict[Tensor, Tensor]:
        """The whole average of each trained parameter, on the host. While a fit runs, every rank must call it."""
        if not self.updates or self._module is None:
            raise RuntimeError(f"WeightEMA has no average yet: it starts at step {max(self.start_step, 1)}.")
        whole = self._gather() or self._whole
        return {param: whole[name] for name, param in plain_parameters(self._module).items() if name in whole}

    # Updating

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._was_loaded = False
        self._finish()  # an earlier run may have ended in an exception

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._follows(trainer):
            self._whole, self._updates = {}, torch.zeros((), dtype=torch.int64)
            self._module = pl_module
        self._start(trainer)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._step = trainer.global_step

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._step = trainer.global_step

    @torch.no_grad()
    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        before, self._step = self._step, trainer.global_step  # a batch that is None has no start hook
        if trainer.global_step == before or trainer.global_step < self.start_step:
            return
        view = self._start(trainer).view
        view.take_edits()
        for shard in view:
            if shard.param.requires_grad and shard not in self._parts:
                view.read_weights([shard])
                self._parts[shard] = _part(shard, shard.master)
        pairs = [(part, s.master) for s, part in self._parts.items() if part is not None and s.master is not None]

        step = step_of(trainer)
        taken = torch.ones((), dtype=torch.bool) if step is None else ~step.last_skipped
        ramp = (self._updates.float() / max(self.warmup_steps, 1)).clamp(max=1)
        share = ((1 - ramp) + ramp * (1 - self.decay)) * taken
        self._updates = self._updates + taken
        if pairs:
            near = cache(share.to)  # once for each device, since a copy makes two devices wait for each other
            shares: Any = float(share) if share.is_cpu else [near(part.device, part.dtype) for part, _ in pairs]
            torch._foreach_lerp_([part for part, _ in pairs], [master.to(part) for part, master in pairs], shares)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._finish()

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._finish()

    def _follows(self, trainer: Trainer) -> bool:
        # Loading a weights-only checkpoint replaces the module's weights, and Lightning tells no callback.
        if trainer.ckpt_path and not self._was_loaded and self._module is trainer.lightning_module:
            self._module = None
        self._was_loaded = True
        return self._module is trainer.lightning_module

    def _start(self, trainer: Trainer) -> Engine:
        """Shard the whole average, if there is one, as this run's masters are."""
        if self._engine is None:
            self._engine = engine_of(trainer, self)
        if self._whole:
            shards = {shard.name: shard for shard in self._engine.view}
            strange = [n for n, value in self._whole.items() if n not in shards or value.shape != shards[n].shape]
            if strange:
                raise ValueError(f"The weight average is of another model: this one has no parameters like {strange}.")
            for name, value in self._whole.items():
                shard = shards[name]
                self._parts[shard] = _part(shard, value, is_whole=True)
                page_out(value)
            self._whole = {}
        return self._engine

    def _finish(self) -> None:
        """Gather the average, so that one rank can export it and any strategy can continue from it."""
        if self._parts:
            self._whole = self._gather()
        self._parts, self._engine, self._updates = {}, None, self._updates.cpu()

    def _gather(self) -> dict[str, Tensor]:
        whole = {}
        for shard, part in self._parts.items():
            assert self._engine is not None
            value = self._engine.view.gather(shard, part, _average_type(shard))
            whole[shard.name] = self._engine.host_tensor(value).copy_(value)
            page_out(whole[shard.name])
        return whole

    def _to_save(
        self, parts: Mapping[Shard, Tensor | None], dtype: Callable[[Shard], torch.dtype]
    ) -> dict[str, Tensor]:
        assert self._engine is not None
        saved = {
            shard.name: for_checkpoint(self._engine.view, shard, part, dtype(shard)) for shard, part in parts.items()
        }
        return {name: value for name, value in saved.items() if value is not None}

    # Evaluating on the average

    def _swap_in(self, trainer: Trainer, stage: str) -> None:
        if not self._follows(trainer) or stage not in self.use_for or not self.updates:
            return
        # Lightning may evaluate in inference mode, whose tensors training could not update.
        with torch.inference_mode(False), torch.no_grad():
            engine = self._start(trainer)
            with engine.view.writing("the start of an evaluation on the weight average"):
                engine.view.read_weights(self._parts)
                pairs = ((s.master, s.weight if s.is_sharded else s.param) for s in self._parts)
                tensors = {tensor for pair in pairs for tensor in pair if tensor is not None}
                self._live = {tensor: tensor.detach().to("cpu", copy=True) for tensor in tensors}
                for shard, part in self._parts.items():
                    if shard.master is not None and part is not None:
                        shard.master.copy_(part)
                engine.sync_weights(list(self._parts))

    @torch.no_grad()
    def _swap_out(self) -> None:
        """Needs no collective, so it also serves after an exception."""
        for tensor, value in self._live.items():
            tensor.copy_(value)
        self._live = {}

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._swap_in(trainer, "validate")

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._swap_in(trainer, "test")

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._swap_in(trainer, "predict")

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._live and self._engine is not None:
            with self._engine.view.writing("the end of an evaluation on the weight average"):
                self._swap_out()

    on_test_end = on_predict_end = on_validation_end

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._swap_out()

    # Checkpoints

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self.updates and self._module is pl_module:
            weights = self._to_save(self._parts, _average_type) if self._parts else self._whole
            keys = {name: [*map(plain_name, its)] for name, its in _keys(pl_module, weights).items()}
            section_to_write(checkpoint)["weight_ema"] = {"updates": self.updates, "weights": weights, "keys": keys}
        if self._live:
            # In the middle of an evaluation the state dict holds the average, which training must not resume from.
            masters = {shard: None if shard.master is None else self._live[shard.master] for shard in self._parts}
            _put(checkpoint["state_dict"], pl_module, self._to_save(masters, lambda shard: shard.dtype))

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        saved = section_to_read(checkpoint).get("weight_ema", {"updates": 0, "weights": {}})
        self._parts, self._whole = {}, dict(saved["weights"])
        self._updates = torch.tensor(saved["updates"])
        self._module, self._was_loaded = pl_module, True


def _average_type(shard: Shard) -> torch.dtype:
    """At least fp32: a half-precision average would stop moving at the usual decays."""
    return torch.promote_types(shard.dtype, torch.float32)


def _part(shard: Shard, values: Tensor | None, is_whole: bool = False) -> Tensor | None:
    if shard.master is None or values is None:
        return None
    part = torch.empty_like(shard.master, dtype=_average_type(shard), device=shard.state_device)
    return copy_shard(part, values, shard.layout) if is_whole else copy_part(part, values, 0)


def _keys(module: LightningModule, weights: Mapping[str, Tensor]) -> dict[str, list[str]]:
    """For each named parameter, its keys in the module's state dict."""
    params = plain_parameters(module)
    if missing := [name for name in weights if name not in params]:
        raise ValueError(f"The weight average is of another module: {type(module).__name__} has no {missing[0]!r}.")
    keys = keys_of(module.state_dict(), params.values())
    return {name: keys[params[name]] for name in weights}


def _put(state: dict[str, Any], module: LightningModule, weights: Mapping[str, Tensor]) -> None:
    """Replace the named parameters in one of the module's state dicts, under all their keys."""
    for name, keys in _keys(module, weights).items():
        if found := [key for key in (*keys, *map(plain_name, keys)) if key in state]:
            value, dtype = weights[name], state[found[0]].dtype
            state.update(dict.fromkeys(found, value if value.dtype == dtype else value.to(dtype)))
