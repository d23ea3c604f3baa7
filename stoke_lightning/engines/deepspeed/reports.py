"""The parts of a DeepSpeed config that watch the user's module, at any stage."""

import logging
from typing import Any, ClassVar

import deepspeed
from deepspeed.profiling.flops_profiler import FlopsProfiler

from stoke_lightning.engines.base import Engine
from stoke_lightning.engines.deepspeed.library import starting

_log = logging.getLogger("lightning.pytorch.stoke")


class Configured(Engine):
    wrap_order: ClassVar[tuple[str, ...]] = ("optimizer", "engine")

    def __init__(self, *args: Any, config: dict[str, Any], **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.config = config
        # DeepSpeed's engines, by the type of their parameters.
        self.engines: dict[Any, Any] = {}
        self.until_release.callback(self.engines.clear)
        self._steps = 0
        profile = config.get("flops_profiler", {})
        self._profile = profile if profile.get("enabled") and self.ranks.rank == 0 else None
        self._profiler: Any = None

    def wrap_optimizer(self) -> None:
        if given := self.config.get("activation_checkpointing"):  # for models that call `deepspeed.checkpointing`
            names = {
                "cpu_checkpointing": "checkpoint_in_cpu",
                "contiguous_memory_optimization": "contiguous_checkpointing",
                "number_checkpoints": "num_checkpoints",
                "synchronize_checkpoint_boundary": "synchronize",
            }
            with starting(self.ranks.device):
                deepspeed.checkpointing.configure(None, **{names.get(key, key): value for key, value in given.items()})

    def before_forward(self) -> None:
        if self._profile is not None and self._steps == self._profile.get("profile_step", 1):
            self._profiler = FlopsProfiler(self.module)
            self.until_release.callback(self._profiler.end_profile)
            self._profiler.start_profile()
        super().before_forward()

    def after_forward(self, backward_follows: bool) -> None:
        super().after_forward(backward_follows)
        if self._profiler is not None and self._profile is not None:
            self._profiler.stop_profile()
            self._profiler.print_model_profile(**{k: v for k, v in self._profile.items() if k != "enabled"})
            self._profiler.end_profile()
            self._profiler = self._profile = None

    def after_step(self) -> None:
        super().after_step()
        self._steps += 1
        if self.ranks.rank == 0 and self._steps % self.config.get("steps_per_print", self._steps + 1) == 0:
            rates = [group.get("lr") for optimizer in self.optimizers for group in optimizer.param_groups]
            _log.info("step=%d, lr=%s", self._steps, rates)
