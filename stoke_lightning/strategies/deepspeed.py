"""`stoke_deepspeed*`: DeepSpeed lays out, reduces and gathers; the shared step updates its partitions.

DeepSpeed's own step is not taken. It decays unused parameters, flattens the optimizer's groups and waits for the
device. This file holds the settings.
"""

import os
from collections.abc import Mapping
from contextlib import ExitStack
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden

from stoke_lightning.data.order import batch_size_of
from stoke_lightning.distributed.ranks import Ranks
from stoke_lightning.engines.base import Engine
from stoke_lightning.engines.deepspeed.config import (
    STAGE_3_SIZES,
    agree,
    check_for_stage,
    offload_device,
    parser_of,
    read_config,
)
from stoke_lightning.precision.base import StokePrecision
from stoke_lightning.precision.deepspeed import StokeDeepSpeedPrecision
from stoke_lightning.strategies.checks import require
from stoke_lightning.strategies.families.sharding import ShardingStrategy
from stoke_lightning.strategies.stock import config_optimizers, keywords
from stoke_lightning.trainer.patches import setting
from stoke_lightning.utils.overrides import overriding
from stoke_lightning.utils.settings import checked, flag, integer, optional_flag

_INSTALL = 'pip install "deepspeed>=0.19.8,<0.20"'
# Lightning's strategy reads it.
_CONFIG_VARIABLE = "PL_DEEPSPEED_CONFIG_PATH"


class StokeDeepSpeedStrategy(ShardingStrategy):
    """DeepSpeed, with ZeRO stage 0 (everything on every rank), 1 (optimizer state), 2 (gradients) or 3 (weights).

    Args:
        stage: By default the config's, else 0. That of Lightning's `DeepSpeedStrategy` is 2.
        config: A DeepSpeed config, as a dict or the path of a JSON file. By default the file that the environment
            variable `PL_DEEPSPEED_CONFIG_PATH` names, if any.
        zero_optimization: True makes 2 the default stage, and False means stage 0.
        offload_optimizer: True or "cpu" keeps masters, gradients and optimizer state in host memory. From stage 1.
        offload_parameters: True or "cpu" keeps the shards of the weights there too. At stage 3.
        pin_memory: Pin the host memory of what is offloaded.
        reduce_bucket_size: How many gradient elements are reduced together.
        prefetch_bucket_size: How many weights are gathered ahead of their use, at stage 3.
        param_persistence_threshold: A parameter of at most this many elements stays gathered for a step, at stage 3.
        max_live_parameters: The most weights that prefetching may leave gathered, at stage 3.
        max_reuse_distance: A weight stays gathered if it is used again within this many others, at stage 3.
        contiguous_gradients: Copy gradients into one buffer as they arrive. From stage 1.
        overlap_comm: Reduce gradients while backward runs. From stage 1.
        reduce_scatter: Send each rank only its part of the gradients. From stage 1.
        loss_scale: As in `StokeDeepSpeedPrecision`, which it needs.
        initial_scale_power: Likewise.
        loss_scale_window: Likewise.
        hysteresis: Likewise.
        min_loss_scale: Likewise.
        partition_activations: The key of the config's `activation_checkpointing`, for `deepspeed.checkpointing`.
        cpu_checkpointing: Likewise.
        contiguous_memory_optimization: Likewise.
        synchronize_checkpoint_boundary: Likewise.
        exclude_frozen_parameters: Save as `StokeCheckpointIO(trainable_only=True)` does.
        flops_profiler: The settings of DeepSpeed's FLOPs profiler, as in its config.
        no_sync: Reduce gradients once in an accumulation window. By default on below stage 2.
    """

    wrap_order = ("optimizer", "engine")
    stock_keywords = keywords.DEEPSPEED

    @checked
    def __init__(
        self,
        *,
        stage: int | None = None,
        config: dict[str, Any] | str | Path | None = None,
        zero_optimization: bool | None = None,
        offload_optimizer: bool | str | None = None,
        offload_parameters: bool | str | None = None,
        pin_memory: bool | None = None,
        reduce_bucket_size: int | float | None = None,
        prefetch_bucket_size: int | float | None = None,
        param_persistence_threshold: int | float | None = None,
        max_live_parameters: int | float | None = None,
        max_reuse_distance: int | float | None = None,
        contiguous_gradients: bool | None = None,
        overlap_comm: bool | None = None,
        reduce_scatter: bool | None = None,
        loss_scale: float | None = None,
        initial_scale_power: int | None = None,
        loss_scale_window: int | None = None,
        hysteresis: int | None = None,
        min_loss_scale: float | None = None,
        partition_activations: bool | None = None,
        cpu_checkpointing: bool | None = None,
        contiguous_memory_optimization: bool | None = None,
        synchronize_checkpoint_boundary: bool | None = None,
        exclude_frozen_parameters: bool = False,
        flops_profiler: dict[str, Any] | None = None,
        no_sync: bool | None = None,
        **kwargs: Any,
    ) -> None:
        require("deepspeed", "stoke_deepspeed", _INSTALL)
        self.config, ignored = read_config((os.environ.get(_CONFIG_VARIABLE) or None) if config is None else config)
        self.stage = self._choose_stage(stage, optional_flag("zero_optimization", zero_optimization))
        super().__init__(no_sync=self.stage < 2 if no_sync is None else no_sync, **kwargs)
        self.strategy_name = f"stoke_deepspeed_zero{self.stage}" if self.stage else "stoke_deepspeed"
        self.shards_weights = self.stage == 3
        self._until_verified = ExitStack()

        self._set("zero_optimization", reduce_bucket_size=reduce_bucket_size)
        self._set(
            "zero_optimization",
            least_stage=1,
            contiguous_gradients=contiguous_gradients,
            overlap_comm=overlap_comm,
            reduce_scatter=reduce_scatter,
        )
        self._set(
            "zero_optimization",
            least_stage=3,
            prefetch_bucket_size=prefetch_bucket_size,
            param_persistence_threshold=param_persistence_threshold,
            max_live_parameters=max_live_parameters,
            max_reuse_distance=max_reuse_distance,
        )
        self._set_offload("offload_optimizer", "offload_optimizer", offload_optimizer, least_stage=1)
        self._set_offload("offload_parameters", "offload_param", offload_parameters, least_stage=3)
        self._set_pinning(optional_flag("pin_memory", pin_memory))
        self._scale_settings = self._set(
            "fp16",
            loss_scale=loss_scale,
            initial_scale_power=initial_scale_power,
            loss_scale_window=loss_scale_window,
            hysteresis=hysteresis,
            min_loss_scale=min_loss_scale,
        )
        StokeDeepSpeedPrecision(**self._scale_settings)  # which refuses a fixed scale beside dynamic settings
        self._set(
            "activation_checkpointing",
            partition_activations=partition_activations,
            cpu_checkpointing=cpu_checkpointing,
            contiguous_memory_optimization=contiguous_memory_optimization,
            synchronize_checkpoint_boundary=synchronize_checkpoint_boundary,
        )
        if flag("exclude_frozen_parameters", exclude_frozen_parameters):
            self.save_with("trainable_only", True, "exclude_frozen_parameters=True")
        for name, value in (("gather_weights", self.gather_weights), ("staging_dir", self.staging.folder)):
            if value is not None:
                self._needs_stage(name, 3)
        if self.units is not None and self.activation_checkpointing is not True and self.compile_arguments is None:
            self._needs_stage("units without activation_checkpointing or compile", 3)
        if flops_profiler is not None:
            given = {"enabled": True, **flops_profiler} if isinstance(flops_profiler, Mapping) else flops_profiler
            profiler = read_config({"flops_profiler": given})[0]["flops_profiler"]
            agree(self.config, "flops_profiler", profiler, f"flops_profiler={flops_profiler!r}")
        check_for_stage(self.config, ignored)

    def _choose_stage(self, given: Any, uses_zero: bool | None) -> int:
        zero = self.config.setdefault("zero_optimization", {})
        if given is not None:
            agree(zero, "stage", integer("stage", given, 0, 3), f"stage={given!r}")
        stage = zero.setdefault("stage", 2 if uses_zero else 0)
        if stage and uses_zero is False:
            raise ValueError(f"zero_optimization=False means stage=0, which conflicts with stage={stage}. Pass one.")
        return stage

    def _set(self, section: str, least_stage: int = 0, **settings: Any) -> dict[str, Any]:
        """Put settings into the config, as the keys of that section. Returns those that were given."""
        given = {name: value for name, value in settings.items() if value is not None}
        for name, value in given.items():
            self._needs_stage(name, least_stage)
            key = f"stage3_{name}" if name in STAGE_3_SIZES else name
            agree(self.config.setdefault(section, {}), key, parser_of(section, key)(name, value), f"{name}={value!r}")
        return given

    def _set_offload(self, name: str, key: str, value: Any, least_stage: int) -> None:
        zero = self.config["zero_optimization"]
        if value is not None:
            agree(zero.setdefault(key, {}), "device", offload_device(name, value), f"{name}={value!r}")
        if zero.get(key, {}).get("device", "none") == "none":
            zero.pop(key, None)
        else:
            self._needs_stage(name, least_stage)

    def _set_pinning(self, pins: bool | None) -> None:
        offloads = [section for key, section in self.config["zero_optimization"].items() if key.startswith("offload_")]
        if pins and not offloads:
            raise ValueError(
                "pin_memory=True has no effect without offloading. Leave it out, or pass offload_optimizer."
            )
        for section in offloads:
            agree(section, "pin_memory", pins, f"pin_memory={pins}")

    def _needs_stage(self, name: str, least: int) -> None:
        if self.stage < least:
            fix = "stage=3" if least == 3 else "stage=2, which is the default of Lightning's DeepSpeedStrategy"
            raise ValueError(f"{name} has no effect at stage={self.stage}. Leave it out, or pass {fix}.")

    def refuses(self, precision: StokePrecision) -> str | None:
        casting = precision.casting
        for key, dtype, name in (("fp16", torch.float16, ""), ("bf16", torch.bfloat16, "_bf16")):
            enabled = self.config.get(key, {}).get("enabled")
            if enabled is not None and enabled != (casting.weights == dtype and casting.masters):
                fix = f"Pass precision='stoke_deepspeed{name}', or write" if enabled else "Write"
                return f'the DeepSpeed config has {key}.enabled={enabled}. {fix} "auto" there.'
        half = casting.weights is not None or precision.name in ("16-true", "bf16-true")
        if (
            "offload_optimizer" in self.config["zero_optimization"]
            and half
            and not (casting.weights and casting.masters)
        ):
            return "offload_optimizer keeps fp32 masters on the host. Pass precision='stoke_deepspeed' or '..._bf16'."
        scale = {key: value for key, value in self.config.get("fp16", {}).items() if key != "enabled"}
        if scale and isinstance(precision, StokeDeepSpeedPrecision):
            precision.take_config(scale)
        elif self._scale_settings:
            return f"the strategy sets {list(self._scale_settings)}. Pass precision='stoke_deepspeed', or remove them."
        elif scale and precision.scaler is not None:
            return f"the DeepSpeed config sets fp16's {list(scale)}. Pass precision='stoke_deepspeed', or remove them."
        return None

    def connect(self, model: LightningModule) -> None:
        super().connect(model)
        if "optimizer" in self.config and not is_overridden("configure_optimizers", model):
            # Lightning would refuse the module before it sets the environment up.
            self._until_verified.enter_context(overriding(model, configure_optimizers=lambda: None))

    def setup_environment(self) -> None:
        self._until_verified.close()
        super().setup_environment()

    def teardown(self) -> None:
        self._until_verified.close()
        super().teardown()

    def setup_optimizers(self, trainer: Trainer) -> None:
        if self.config.keys().isdisjoint(("optimizer", "scheduler")):
            super().setup_optimizers(trainer)
        else:
            config_optimizers.set_up(self, partial(super().setup_optimizers, trainer), self.config)

    def setup(self, trainer: Trainer) -> None:
        if trainer.training:
            config = dict(self.config)
            accumulate = trainer.accumulate_grad_batches
            agree(config, "gradient_accumulation_steps", accumulate, f"Trainer(accumulate_grad_batches={accumulate})")
            by_2_norm = trainer.gradient_clip_algorithm != "value" and self.step_options.clip_norm_type == 2
            takes_clipping = by_2_norm and trainer.lightning_module.automatic_optimization
            if trainer.gradient_clip_val is None and takes_clipping and (limit := config.get("gradient_clipping")):
                self.run.until_teardown.enter_context(setting(trainer, gradient_clip_val=limit))
            clip = trainer.gradient_clip_val
            agree(config, "gradient_clipping", clip if clip and by_2_norm else 0, f"Trainer(gradient_clip_val={clip})")
        super().setup(trainer)

    def on_train_start(self) -> None:
        super().on_train_start()
        assert self.lightning_module is not None
        trainer, config = self.lightning_module.trainer, dict(self.config)
        if rows := batch_size_of(trainer.train_dataloader):
            agree(config, "train_micro_batch_size_per_gpu", rows, f"the data loader's batch_size={rows}")
            total = rows * self.world_size * trainer.accumulate_grad_batches
            agree(config, "train_batch_size", total, f"the {total} rows of an optimizer step")

    def make_engine(self, ranks: Ranks, module: LightningModule) -> Engine:
        from stoke_lightning.engines.deepspeed.library import choose_accelerator

        choose_accelerator(ranks.device)  # before the rest of DeepSpeed is imported
        from stoke_lightning.engines.deepspeed import stage3, stages

        settings = {"config": deepcopy(self.config), **self.window_settings(module)}
        if self.stage == 3:
            return stage3.Stage3Engine(ranks, self.unit_options(module), **settings)
        if self.stage:
            return stages.PartitionedEngine(ranks, **settings)
        return stages.ReplicatedEngine(ranks, **settings)
