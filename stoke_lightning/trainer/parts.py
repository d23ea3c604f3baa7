"""A step that runs once for each part of its batch logs, and updates metrics, as if it had run once."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from lightning.fabric.utilities import move_data_to_device
from lightning.pytorch import LightningModule
from lightning.pytorch.trainer.connectors.logger_connector.result import _Metadata
from torch import Tensor
from torchmetrics import MeanMetric, Metric

from stoke_lightning.distributed.weighting import weighted_mean
from stoke_lightning.trainer.patches import Patch
from stoke_lightning.utils.overrides import wrap


class _Logged(NamedTuple):
    rows: int
    value: Any
    options: dict[str, Any]


class PartReports:
    """What the parts of one batch report."""

    def __init__(self, module: LightningModule, rows: int) -> None:
        self._results, self._device, self._rows = module.trainer._results, module.device, rows
        self._metrics = [inner for inner in module.modules() if isinstance(inner, Metric)]
        # By hook, name, and how often the part had logged that name before.
        self._logged: dict[tuple[str, str, int], list[_Logged]] = {}
        # The arguments of each part's latest call. Metrics are keyed by id, since `==` on them builds another metric.
        self._calls: dict[int, dict[int, tuple[Any, Any]]] = {}

    @contextmanager
    def of_part(self, index: int, rows: int, device: torch.device) -> Iterator[None]:
        """Hold back what is logged, and lead the inputs of metrics to the one copy of their state."""
        earlier: Counter[str] = Counter()

        @torch.compiler.disable
        def log(_: object, fx: str, name: str, value: Any, **options: Any) -> None:
            self._logged.setdefault((fx, name, earlier[name]), []).append(_Logged(rows, value, options))
            earlier[name] += 1

        def update(original: Callable[..., None], metric: Metric, /, *args: Any, **kwargs: Any) -> None:
            args, kwargs = self._inputs(metric, rows, args, kwargs)
            original(*args, **kwargs)

        def forward(original: Callable[..., Any], metric: Metric, /, *args: Any, **kwargs: Any) -> Any:
            args, kwargs = self._calls.setdefault(id(metric), {})[index] = self._inputs(metric, rows, args, kwargs)
            return move_data_to_device(original(*args, **kwargs), device)

        with ExitStack() as stack:
            if self._results is not None:  # prediction has none
                Patch.LOG.on(self._results, log, stack)
            for metric in self._metrics:
                wrap(stack, metric, update=_of(metric, update), forward=_of(metric, forward))
            yield

    def _inputs(self, metric: Metric, rows: int, args: Any, kwargs: Any) -> tuple[Any, Any]:
        if type(metric) is MeanMetric and len(args) + len(kwargs) == 1:
            value = args[0] if args else kwargs.get("value")
            if not getattr(value, "ndim", 0):  # a mean over the part, where one process gives one over the batch
                kwargs = {**kwargs, "weight": torch.full((), rows / self._rows, device=self._device)}
        return move_data_to_device((args, kwargs), self._device)

    def log(self) -> None:
        """Hand Lightning one value for each call."""
        for (fx, name, _), parts in self._logged.items():
            assert self._results is not None
            value, options = parts[0].value, dict(parts[0].options)
            sizes = [part.options["batch_size"] for part in parts]
            given = all(size is not None for size in sizes)
            options["batch_size"] = sum(move_data_to_device(sizes, self._device)) if given else None
            if isinstance(value, Tensor):
                meta = _Metadata(fx, name, reduce_fx=options["reduce_fx"])
                values = [part.value.to(self._device) for part in parts]
                value = _reduce(meta, values, sizes if given else [part.rows for part in parts])
            elif options["on_step"]:
                self._cache_the_batch_value(value)
            self._results.log(fx, name, value, **options)

    def _cache_the_batch_value(self, metric: Metric) -> None:
        """Lightning logs the result of the metric's latest call, which saw the last part alone."""
        calls = self._calls.pop(id(metric), {})
        if len(calls) > 1:
            with _afresh(metric), torch.no_grad():
                for args, kwargs in calls.values():
                    metric.update(*args, **kwargs)
                value = metric.compute()
            metric._forward_cache = value


@contextmanager
def _afresh(metric: Metric) -> Iterator[None]:
    """Set its state aside for a while. A clone would copy every sample that it has kept."""
    with ExitStack() as stack:
        for inner in (inner for inner in metric.modules() if isinstance(inner, Metric)):
            stack.callback(vars(inner).update, dict(vars(inner)))
            # `reset` empties lists in place.
            vars(inner).update({name: [] for name in inner._defaults if isinstance(getattr(inner, name), list)})
        metric.reset()
        yield


def _of(metric: Metric, wrapper: Callable[..., Any]) -> Callable[..., Any]:
    return lambda original, /, *args, **kwargs: wrapper(original, metric, *args, **kwargs)


def _reduce(meta: _Metadata, values: list[Tensor], weights: Sequence[Any]) -> Tensor:
    if meta.is_mean_reduction:
        return weighted_mean(values, weights, values[0].device)
    stacked = torch.stack(values)
    return meta.reduce_fx(stacked.float() if stacked.dtype.itemsize < 4 else stacked)
