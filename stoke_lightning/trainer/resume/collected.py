"""What an epoch has collected so far, which Lightning does not save: logged values, and the state of torchmetrics."""

import warnings
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from functools import reduce
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor
from torchmetrics import Metric, MetricCollection
from torchmetrics.utilities.data import dim_zero_cat, dim_zero_mean

from stoke_lightning.checkpoint.section import find_unsafe
from stoke_lightning.modules.names import plain_name
from stoke_lightning.trainer.patches import Patch
from stoke_lightning.trainer.ranks.logs import Logs, describes_own_data, new_result, settings_of

State = dict[str, Any]
_JOINS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {"max": torch.maximum, "min": torch.minimum}


class Collected:
    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._results = trainer, trainer.fit_loop.epoch_loop._results
        # By name: the tensors of a metric's state when it was last copied, and that copy.
        self._copies: dict[str, tuple[list[Any], State]] = {}
        self.find_modules()

    def find_modules(self) -> None:
        modules = {plain_name(name): module for name, module in self._trainer.lightning_module.named_modules()}
        self._metrics = {name: module for name, module in modules.items() if isinstance(module, Metric)}
        self._collections = [module for module in modules.values() if isinstance(module, MetricCollection)]
        self._statistics = {
            f"{name}.{key}": buffer
            for name, module in modules.items()
            if getattr(module, "track_running_stats", False)
            for key, buffer in module.named_buffers(recurse=False)
        }

    def take(self) -> State:
        """For each window, so it stays on the device and copies only what has changed."""
        logs = {
            key: (
                its.meta,
                its.value if its.is_tensor else None,
                vars(its).get("cumulated_batch_size"),
                its._forward_cache,
            )
            for key, its in self._results.items()
            if not its.has_reset
        }
        # In a collection, only the first metric of each compute group is kept up to date.
        leaders = {
            id(its._modules[name]): its._modules[group[0]]
            for its in self._collections
            for group in its.compute_groups.values()
            for name in group
        }
        sources: dict[str, Any] = {name: leaders.get(id(metric), metric) for name, metric in self._metrics.items()}
        metrics = {name: self._copy(name, source) for name, source in sources.items() if source.update_count}
        return {"logs": logs, "metrics": metrics, "hook": self._trainer._logger_connector._current_fx}

    def _copy(self, name: str, metric: Metric) -> State:
        states = {key: getattr(metric, key) for key in metric._defaults}
        # A reset may bring the count back, but with other tensors. It empties a list in place.
        tensors = [value[-1] if isinstance(value, list) and value else value for value in states.values()]
        before, copy = self._copies.get(name, ([], {}))
        if copy.get("count") != metric.update_count or any(a is not b for a, b in zip(before, tensors, strict=True)):
            kept = {key: [*its] if isinstance(its, list) else its.detach().clone() for key, its in states.items()}
            copy = {"count": metric.update_count, "states": kept}
            self._copies[name] = tensors, copy
        return copy

    def running_statistics(self) -> dict[str, Tensor]:
        """BatchNorm's, for a window whose batches a resume would run again."""
        buffers = [*self._statistics.values()]
        copies = [torch.empty_like(buffer) for buffer in buffers]
        if buffers:
            torch._foreach_copy_(copies, buffers)
        return dict(zip(self._statistics, copies, strict=True))

    def to_save(self, taken: State, about_to_reset: Collection[Any]) -> State:
        """Plain data on the host, without the results that Lightning resets before the next batch."""
        gone = {id(result.value) for result in about_to_reset if not result.has_reset}
        gone |= {id(inner) for result in about_to_reset if not result.is_tensor for inner in result.value.modules()}
        logs = {
            key: {"settings": settings_of(meta), "value": value, "rows": rows, "latest": latest}
            for key, (meta, value, rows, latest) in taken["logs"].items()
            if not any(result is self._results[key] for result in about_to_reset)
        }
        # None stands for a metric that has seen nothing. Its state may be newer in the `state_dict`.
        metrics = {
            name: None if id(metric) in gone else taken["metrics"].get(name)
            for name, metric in self._metrics.items()
            if metric.update_count or name in taken["metrics"]
        }
        state = {**taken, "logs": logs, "metrics": metrics}
        state = apply_to_collection(state, Tensor, lambda tensor: tensor.detach().to("cpu", copy=True))
        for name, saved in state["metrics"].items():
            if problem := find_unsafe(saved, "its state"):
                warnings.warn(f"A resume will start the metric {name!r} anew: {problem}.", stacklevel=2)
                state["metrics"][name] = None
        return state

    def for_this_rank(self, saved: Sequence[State]) -> State:
        """At another world size each saved rank's part goes to one rank, so that sums and means stay what they are."""
        rank, ranks = self._trainer.global_rank, self._trainer.world_size
        if len(saved) == ranks:
            return saved[rank]
        own, logs, metrics = saved[rank::ranks], {}, {}
        for key in dict.fromkeys(key for its in saved for key in its["logs"]):
            first = next(its["logs"][key] for its in saved if key in its["logs"])
            parts = [its["logs"][key] for its in own if key in its["logs"]]
            if first["value"] is None or not describes_own_data(first["settings"]):
                logs[key] = first
            elif parts:
                logs[key] = reduce(_join_logs, parts)
        for name in self._metrics.keys() & {name for its in saved for name in its["metrics"]}:
            every, parts = ([state for its in some if (state := its["metrics"].get(name))] for some in (saved, own))
            metrics[name] = _join_metric(name, self._metrics[name], parts, every) if every else None
        return {**saved[0], "logs": logs, "metrics": metrics}

    def restore(self, state: State, logs: Logs, within_batches: bool, until: ExitStack) -> None:
        """After `on_train_start`, in which modules reset what the sanity check has collected."""
        self.find_modules()
        for name, metric in self._metrics.items():
            if metric.update_count or name in state["metrics"]:
                metric.reset()
            saved = state["metrics"].get(name)
            if saved and saved["states"].keys() == metric._defaults.keys():
                vars(metric).update(_to(saved["states"], metric.device), _update_count=saved["count"])
        for name, value in state.get("statistics", {}).items():
            if name in self._statistics:
                self._statistics[name].copy_(value)
        saved_logs = {
            key: _to(saved, self._trainer.strategy.root_device)
            for key, saved in state["logs"].items()
            if saved["value"] is not None or plain_name(saved["settings"]["metric_attribute"]) in self._metrics
        }
        for key, saved in saved_logs.items():
            self._results[key] = result = new_result(self._trainer, saved["settings"], saved["value"] is not None)
            _fill(result, saved)
            logs.note_restored(key)
        connector = self._trainer._logger_connector
        connector._first_loop_iter, connector._current_fx = False if within_batches else None, state["hook"]
        if saved_logs:
            Patch.LOG.on(self._results, self._adding_to(saved_logs), until)

    def _adding_to(self, saved_logs: State) -> Callable[..., None]:
        """A key's first value makes a new result, since Lightning would compare its arguments with the old one's."""

        @torch.compiler.disable
        def log(original: Callable[..., None], fx: str, name: str, *args: Any, **kwargs: Any) -> None:
            saved = saved_logs.pop(key := f"{fx}.{name}", None)
            is_current = saved is not None and not self._results.pop(key).has_reset
            original(fx, name, *args, **kwargs)
            new = self._results[key]
            settings = settings_of(new.meta) if is_current and new.is_tensor and new.meta.on_epoch else None
            if settings and all(settings[its] == saved["settings"][its] for its in ("reduce_fx", "on_epoch")):
                own = {"value": new.value, "rows": vars(new).get("cumulated_batch_size"), "latest": new._forward_cache}
                _fill(new, _join_logs(saved, {"settings": settings, **own}))

        return log


def _to(state: State, device: torch.device) -> State:
    return apply_to_collection(state, Tensor, lambda tensor: tensor.to(device, copy=True))


def _fill(result: Any, saved: State) -> None:
    result._forward_cache, result._update_count = saved["latest"], 1
    if saved["value"] is not None:
        result.value = saved["value"]
    if saved["rows"] is not None:
        result.cumulated_batch_size = saved["rows"]


def _join_logs(first: State, second: State) -> State:
    value = _JOINS.get(first["settings"]["reduce_fx"], torch.add)(first["value"], second["value"])
    return {**second, "value": value, "rows": None if first["rows"] is None else first["rows"] + second["rows"]}


def _join_metric(name: str, metric: Metric, own: list[State], every: list[State]) -> State | None:
    """By the reductions that torchmetrics would use between those ranks."""
    if every[0]["states"].keys() != metric._defaults.keys():
        return None
    states: State = {}
    for key, default in metric._defaults.items():
        reduction: Any = metric._reductions[key]
        values = [its["states"][key] for its in own]
        if isinstance(default, list):
            states[key] = [item for value in values for item in value]
        elif reduction is dim_zero_mean:
            states[key] = reduction(torch.stack([its["states"][key] for its in every]))
        elif len(values) < 2:
            states[key] = values[0] if values else default
        elif reduction is None:
            warnings.warn(
                f"The metric {name!r} cannot join the states of several ranks, so at this smaller world size it leaves "
                "out some of this epoch's earlier batches.",
                stacklevel=2,
            )
            return own[0]
        else:
            states[key] = reduction(values if reduction is dim_zero_cat else torch.stack(values))
    return {"count": max(its["count"] for its in every), "states": states}
