"""`stoke_deepspeed*`: DeepSpeed lays out, reduces and gathers; the shared step updates its partitions.

DeepSpeed's own step is not taken. It decays unused parameters, flattens the optimizer's groups and waits for the
device. This file holds the settings.
"""

from collections.abc import Mapping
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer

from stoke_lightning.data.order import batch_size_of
from stoke_lightning.distributed.ranks import Ranks
from stoke_lightning.engines.base import Engine
from stoke_lightning.engines.deepspeed.config import STAGE_3_SIZES, agree, check_for_stage, offload_device, read_config
from stoke_lightning.precision.base import StokePrecision
from stoke_lightning.precision.deepspeed import StokeDeepSpeedPrecision
from stoke_lightning.strategies.checks import require
from stoke_lightning.strategies.sharding import ShardingStrategy
from stoke_lightning.utils.settings import checked, integer

_INSTALL = 'pip install "deepspeed>=0.19.8,<0.20"'


class StokeDeepSpeedStrategy(ShardingStrategy):
    """DeepSpeed, with ZeRO stage 0 (everything on every rank), 1 (optimizer state), 2 (gradients) or 3 (weights).

    Args:
        stage: By default the config's, else 0.
        config: A DeepSpeed config, as a dict or the path of a JSON file.
        offload_optimizer: "cpu" keeps masters, gradients and optimizer state in host memory. From stage 1.
        offload_parameters: "cpu" keeps the shards of the weights there too. At stage 3.
        reduce_bucket_size: How many gradient elements are reduced together.
        prefetch_bucket_size: How many weights are gathered ahead of their use, at stage 3.
        param_persistence_threshold: A parameter of at most this many elements stays gathered for a step, at stage 3.
        max_live_parameters: The most weights that prefetching may leave gathered, at stage 3.
        max_reuse_distance: A weight stays gathered if it is used again within this many others, at stage 3.
        flops_profiler: The settings of DeepSpeed's FLOPs profiler, as in its config.
        no_sync: Reduce gradients once in an accumulation window. By default on below stage 2.
    """

    wrap_order = ("optimizer", "engine")

    @checked
    def __init__(
        self,
        *,
        stage: int | None = None,
        config: dict[str, Any] | str | Path | None = None,
        offload_optimizer: str | None = None,
        offload_parameters: str | None = None,
        reduce_bucket_size: int | float | None = None,
        prefetch_bucket_size: int | float | None = None,
        param_persistence_threshold: int | float | None = None,
        max_live_parameters: int | float | None = None,
        max_reuse_distance: int | float | None = None,
        flops_profiler: dict[str, Any] | None = None,
        no_sync: bool | None = None,
        **kwargs: Any,
    ) -> None:
        require("deepspeed", "stoke_deepspeed", _INSTALL)
        self.config, ignored = read_config(config)
        zero = self.config.setdefault("zero_optimization", {})
        if stage is not None:
            agree(zero, "stage", integer("stage", stage, 0, 3), f"stage={stage!r}")
        self.stage: int = zero.setdefault("stage", 0)
        super().__init__(no_sync=self.stage < 2 if no_sync is None else no_sync, **kwargs)
        self.strategy_name = f"stoke_deepspeed_zero{self.stage}" if self.stage else "stoke_deepspeed"
        self.shards_weights = self.stage == 3

        self._set_size("reduce_bucket_size", reduce_bucket_size, (0, 3))
        self._set_size("prefetch_bucket_size", prefetch_bucket_size, (3, 3))
        self._set_size("param_persistence_threshold", param_persistence_threshold, (3, 3))
        self._set_size("max_live_parameters", max_live_parameters, (3, 3))
        self._set_size("max_reuse_distance", max_reuse_distance, (3, 3))
        self._set_offload("offload_optimizer", "offload_optimizer", offload_optimizer, (1, 3))
        self._set_offload("offload_parameters", "offload_param", offload_parameters, (3, 3))
        for name, value in (("gather_weights", self.gather_weights), ("staging_dir", self.staging.folder)):
            if value is not None:
                self._needs_stage(name, (3, 3))
        if self.units is not None and not self.activation_checkpointing:
            self._needs_stage("units without activation_checkpointing", (3, 3))
        if flops_profiler is not None:
            given = {"enabled": True, **flops_profiler} if isinstance(flops_profiler, Mapping) else flops_profiler
            profiler = read_config({"flops_profiler": given})[0]["flops_profiler"]
            agree(self.config, "flops_profiler", profiler, f"flops_profiler={flops_profiler!r}")
        check_for_stage(self.config, ignored)

    def _set_size(self, name: str, value: Any, stages: tuple[int, int]) -> None:
        if value is not None:
            self._needs_stage(name, stages)
            key, least = (f"stage3_{name}", 0) if name in STAGE_3_SIZES else (name, 1)
            agree(self.config["zero_optimization"], key, integer(name, value, least), f"{name}={value!r}")

    def _set_offload(self, name: str, key: str, value: Any, stages: tuple[int, int]) -> None:
        zero = self.config["zero_optimization"]
        if value is not None:
            agree(zero.setdefault(key, {}), "device", offload_device(name, value), f"{name}={value!r}")
        if zero.get(key, {}).get("device", "none") == "none":
            zero.pop(key, None)
        else:
            self._needs_stage(name, stages)

    def _needs_stage(self, name: str, stages: tuple[int, int]) -> None:
        if not stages[0] <= self.stage <= stages[1]:
            raise ValueError(f"{name} has no effect at stage={self.stage}. Leave it out, or pass stage={stages[1]}.")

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
        elif scale and precision.scaler is not None:
            return f"the DeepSpeed config sets fp16's {list(scale)}. Pass precision='stoke_deepspeed', or remove them."
        return None

    def setup(self, trainer: Trainer) -> None:
        if trainer.training:
            config = dict(self.config)
            accumulate = trainer.accumulate_grad_batches
            agree(config, "gradient_accumulation_steps", accumulate, f"Trainer(accumulate_grad_batches={accumulate})")
            by_2_norm = trainer.gradient_clip_algorithm != "value" and self.step_options.clip_norm_type == 2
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
