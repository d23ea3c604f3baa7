"""Logging a module's torchmetrics without any logging code in the module."""

import warnings
from collections.abc import Iterator

from lightning.pytorch import Callback, LightningModule, Trainer
from torch import nn
from torchmetrics import Metric, MetricCollection

from stoke_lightning.callbacks.common import agreed_ranks
from stoke_lightning.distributed.statistics import named_tensors
from stoke_lightning.lightnings.classes import EitherLightning
from stoke_lightning.modules.names import plain_name
from stoke_lightning.utils.settings import checked

_MOST_ELEMENTS = 100


class ModelEvalMetrics(Callback, EitherLightning):
    """After a validation or a test, logs and resets each torchmetrics metric of the module that its steps updated.

    The keys are `val/<attribute>` and `test/<attribute>`.
    """

    @checked
    def __init__(self) -> None:
        self._counts: dict[str, list[int]] = {}
        self._updated: list[str] = []

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._counts, self._updated = {}, []

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not dict(_metrics(pl_module)):
            raise ValueError(f"ModelEvalMetrics finds no torchmetrics metric in {type(pl_module).__name__}.")

    def on_validation_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: object, **__: object) -> None:
        """Note the update counts here, since the module may reset its metrics as the epoch starts."""
        self._counts = self._counts or {name: _update_counts(metric) for name, metric in _metrics(pl_module)}

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        metrics, before, self._counts = dict(_metrics(pl_module)), self._counts, {}
        own = [name in before and _update_counts(metric) != before[name] for name, metric in metrics.items()]
        anywhere = agreed_ranks(trainer, "ModelEvalMetrics").any(own)
        self._updated = [name for name, updated in zip(metrics, anywhere, strict=True) if updated]
        stage = "test" if trainer.testing else "val"
        for name in () if trainer.sanity_checking else self._updated:
            for key, value in named_tensors(f"{stage}/{name}", metrics[name].compute(), "/"):
                if value.numel() > _MOST_ELEMENTS:
                    warnings.warn(f"{key!r} has over {_MOST_ELEMENTS} values, and is not logged.", stacklevel=2)
                    continue
                for index, element in enumerate(value.reshape(-1)):
                    element = element if element.is_floating_point() else element.float()
                    pl_module.log(key if value.dim() == 0 else f"{key}/{index}", element, sync_dist=True)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Reset only here, since the module and Lightning may compute the metrics too."""
        metrics = dict(_metrics(pl_module))
        while self._updated:
            metrics[self._updated.pop()].reset()

    on_test_start = on_validation_start
    on_test_batch_start = on_validation_batch_start
    on_test_epoch_end = on_validation_epoch_end
    on_test_end = on_validation_end


def _metrics(root: nn.Module) -> Iterator[tuple[str, Metric | MetricCollection]]:
    """The outermost ones: a collection or a wrapper looks after those inside it."""
    inner: set[nn.Module] = set()
    for name, module in root.named_modules():
        if isinstance(module, (Metric, MetricCollection)) and module not in inner:
            inner.update(module.modules())
            yield plain_name(name), module


def _update_counts(metric: nn.Module) -> list[int]:
    return [inner.update_count for inner in metric.modules() if isinstance(inner, Metric)]
