"""`stoke_dp`: one process splits each batch, and runs the step once for each device."""

from collections.abc import Callable
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature

from stoke_lightning.distributed.ranks import Ranks
from stoke_lightning.engines.base import Engine
from stoke_lightning.engines.dp.batches import part_sizes
from stoke_lightning.engines.dp.engine import DataParallelEngine
from stoke_lightning.strategies.families.one_process import OneProcessStrategy
from stoke_lightning.trainer import internals
from stoke_lightning.trainer.parts import PartReports
from stoke_lightning.utils.settings import checked, flag

_STEPS = {
    TrainerFn.FITTING: ("training_step", "validation_step"),
    TrainerFn.VALIDATING: ("validation_step",),
    TrainerFn.TESTING: ("test_step",),
    TrainerFn.PREDICTING: ("predict_step",),
}


class StokeDPStrategy(OneProcessStrategy):
    """Data parallelism in one process: each device takes a part of every batch.

    Args:
        allow_skipped_batches: When `training_step` returns None for some parts of a batch, drop the whole batch.
    """

    strategy_name = "stoke_dp"
    runs_4bit_layers = False
    wrap_order = DataParallelEngine.wrap_order

    @checked
    def __init__(self, *, allow_skipped_batches: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.allow_skipped_batches = flag("allow_skipped_batches", allow_skipped_batches)

    def check_devices(self) -> None:
        super().check_devices()
        if internals.layer_sync(self) is not None and len(self.parallel_devices) > 1:
            raise ValueError(
                "strategy='stoke_dp' cannot run with sync_batchnorm=True: it starts the parts of a batch one after "
                "another. Use strategy='stoke_ddp'."
            )

    def start_run(self, trainer: Trainer) -> None:
        module = trainer.lightning_module
        assert trainer.state.fn is not None
        for step in _STEPS[trainer.state.fn] if len(self.parallel_devices) > 1 else ():
            if step == "training_step" and not module.automatic_optimization:
                raise ValueError(
                    "strategy='stoke_dp' cannot run manual optimization: `training_step` runs once for each part of a "
                    "batch, and would step the optimizers each time. Use strategy='stoke_ddp'."
                )
            if is_param_in_hook_signature(getattr(module, step), "dataloader_iter", explicit=True):
                raise ValueError(
                    f"strategy='stoke_dp' cannot split the batches that `{step}` takes from `dataloader_iter`. Let it "
                    "take `batch`, or use strategy='stoke_ddp'."
                )
        super().start_run(trainer)

    def make_engine(self, ranks: Ranks, module: LightningModule) -> Engine:
        return DataParallelEngine(ranks, self.parallel_devices)

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._in_parts(super().training_step, *args, **kwargs)

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._in_parts(super().validation_step, *args, **kwargs)

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._in_parts(super().test_step, *args, **kwargs)

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._in_parts(super().predict_step, *args, **kwargs)

    def _in_parts(self, step: Callable[..., Any], batch: Any, /, *args: Any, **kwargs: Any) -> Any:
        engine, devices = self.engine, len(self.parallel_devices)
        assert isinstance(engine, DataParallelEngine) and self.lightning_module is not None
        sizes = part_sizes(batch, devices) if devices > 1 and batch is not None else []
        if len(sizes) < 2:
            return step(batch, *args, **kwargs)
        reports = PartReports(self.lightning_module, sum(sizes))
        parts = engine.run(lambda part: step(part, *args, **kwargs), batch, sizes, reports.of_part)
        reports.log()
        if step.__name__ != "training_step":
            return engine.join(parts, step.__name__)
        skipped = [part.output is None for part in parts]
        if any(skipped) and not all(skipped) and not self.allow_skipped_batches:
            raise RuntimeError(
                "`training_step` returned None for some parts of a batch. To drop such a batch, pass "
                "StokeDPStrategy(allow_skipped_batches=True)."
            )
        return None if any(skipped) else engine.join_training(parts)
