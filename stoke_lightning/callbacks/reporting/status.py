"""How the run is set up, and how far it has come."""

from collections.abc import Sequence
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.data import extract_batch_size
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from torch import Tensor

from stoke_lightning.callbacks.common import Printer, step_of
from stoke_lightning.data.order import batch_size_of
from stoke_lightning.lightnings.classes import EitherLightning
from stoke_lightning.precision.base import StokePrecision
from stoke_lightning.trainer import internals
from stoke_lightning.trainer.ranks.groups import data_place
from stoke_lightning.utils.settings import checked


class StatusReport(Callback, EitherLightning):
    """Prints and logs the set-up at the first batch, and the step counts when training ends.

    Args:
        ranks: Where to print: a rank, a list of ranks (which may be empty) or "all".
    """

    worker_results = ("status",)

    @checked
    def __init__(self, *, ranks: int | Sequence[int] | str = 0) -> None:
        # All that was reported, by name.
        self.status: dict[str, Any] = {}
        self._print = Printer(ranks)
        self._backward_steps = 0

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._print.check(trainer)
        self.status = {}
        # Only used under Lightning's own precisions.
        self._backward_steps = internals.batch_index(trainer, in_epoch=False) + 1

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if self.status:
            return
        strategy, precision = trainer.strategy, trainer.precision_plugin
        size = _batch_size(trainer, batch)
        windows = data_place(trainer)[1] * trainer.accumulate_grad_batches
        status = {
            "strategy": getattr(strategy, "strategy_name", type(strategy).__name__),
            "backend": getattr(strategy, "process_group_backend", None),
            "device": strategy.root_device.type,
            "precision": getattr(precision, "name", precision.precision),
            "wrap_order": getattr(strategy, "wrap_order", None),
            "world_size": trainer.world_size,
            "batch_size": size,
            "accumulation": trainer.accumulate_grad_batches,
            "effective_batch_size": None if size is None else size * windows,
            "clipping": _clipping(trainer),
        }
        self._report(trainer, "Run status", status, after_step=False)

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Tensor) -> None:
        self._backward_steps += 1

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        precision = trainer.precision_plugin
        if isinstance(precision, StokePrecision):
            counts = precision.run.counts()
        else:
            counts = {"backward_steps": self._backward_steps, "optimizer_steps": trainer.global_step}
        self._report(trainer, "Training ended", counts, after_step=True)

    def _report(self, trainer: Trainer, title: str, status: dict[str, Any], after_step: bool) -> None:
        self.status.update(status)
        shown = {k: ", ".join(v) if isinstance(v, tuple) else "none" if v is None else v for k, v in status.items()}
        self._print(trainer, [title, *(f"  {key.replace('_', ' '):<22}{value}" for key, value in shown.items())])
        numbers = {f"status/{key}": value for key, value in status.items() if isinstance(value, int)}
        internals.log_metrics(trainer, numbers, after_step=after_step)


def _batch_size(trainer: Trainer, batch: Any) -> int | None:
    if size := batch_size_of(trainer.train_dataloader):
        return size
    try:
        return extract_batch_size(batch)
    except MisconfigurationException:  # the batch holds no tensor
        return None


def _clipping(trainer: Trainer) -> str | None:
    if not trainer.gradient_clip_val:
        return None
    if trainer.gradient_clip_algorithm == "value":
        return f"value at {trainer.gradient_clip_val:g}"
    step = step_of(trainer)
    return f"{2 if step is None else step.options.clip_norm_type:g}-norm at {trainer.gradient_clip_val:g}"
