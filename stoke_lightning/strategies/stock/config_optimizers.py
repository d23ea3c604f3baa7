"""Bringing the `optimizer` and `scheduler` sections of a DeepSpeed config together with `configure_optimizers`."""

from collections.abc import Callable
from typing import Any

from lightning.pytorch import LightningModule
from lightning.pytorch.strategies import Strategy
from lightning.pytorch.utilities.model_helpers import is_overridden
from lightning.pytorch.utilities.types import LRSchedulerConfig

from stoke_lightning.engines.deepspeed import optimizers
from stoke_lightning.engines.deepspeed.sections import Section
from stoke_lightning.utils.overrides import overriding


def set_up(strategy: Strategy, ask_module: Callable[[], None], config: dict[str, Any]) -> None:
    """`ask_module` gives the strategy what `configure_optimizers` returns."""
    module = strategy.lightning_module
    assert module is not None
    section, made = config.get("optimizer"), []
    own = module.configure_optimizers if is_overridden("configure_optimizers", module) else lambda: None

    def configure_optimizers() -> Any:
        if (given := own()) is not None or section is None:
            return given
        made.append(optimizers.make_optimizer(section, [p for p in module.parameters() if p.requires_grad]))
        return made

    with overriding(module, configure_optimizers=configure_optimizers):
        ask_module()
    if section is not None and not made:
        for optimizer in strategy.optimizers:
            optimizers.check_optimizer(section, optimizer, is_scheduled=bool(strategy.lr_scheduler_configs))
    if "scheduler" in config:
        _schedule(strategy, module, config["scheduler"], from_module=not made)


def _schedule(strategy: Strategy, module: LightningModule, section: Section, from_module: bool) -> None:
    if strategy.lr_scheduler_configs:
        optimizers.check_schedulers(section, [config.scheduler for config in strategy.lr_scheduler_configs])
        return
    only_warms_up = section.type == "WarmupLR" and "warmup_num_steps" in section.deferred
    if from_module and only_warms_up and optimizers.leaves_all_open(section):
        return  # the module has no warm-up, and after one the rate is constant
    if not module.automatic_optimization:
        raise ValueError(
            "The DeepSpeed config has a scheduler, which nothing would step under manual optimization. Remove that "
            "section, return the scheduler from `configure_optimizers`, and step it in `training_step`."
        )
    scheduler = optimizers.make_scheduler(
        section, strategy.optimizers[0], lambda: module.trainer.estimated_stepping_batches, strategy.root_device
    )
    strategy.lr_scheduler_configs = [LRSchedulerConfig(scheduler, interval="step")]
