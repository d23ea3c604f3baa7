"""Reducing what `self.log` was given by key. Lightning does it by the order of the calls, and waits for each.

Every rank keeps its own values, and an exchange sets only the results. So a key may be exchanged again, once a rank
that was late has logged it too.
"""

from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import fields
from functools import partial
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.trainer.connectors.logger_connector.result import _Metadata, _ResultMetric, _Sync
from torch import Tensor
from torchmetrics import Metric

from stoke_lightning.distributed.agreement import Agreement, Request, RequestKind
from stoke_lightning.distributed.ranks import Ranks
from stoke_lightning.trainer.internals import callbacks_of
from stoke_lightning.trainer.patches import Patch
from stoke_lightning.trainer.ranks.groups import repeats_its_leader

# The number of a loop's collection of results, and the key in it.
Key = tuple[int, str]


class _Offer(NamedTuple):
    """What one rank has for a key. `value` is None for a torchmetrics object, which reduces itself."""

    settings: dict[str, Any]
    value: Tensor | None
    rows: float


def settings_of(meta: _Metadata) -> dict[str, Any]:
    """The arguments of `self.log`, as plain data."""
    settings = {field.name: getattr(meta, field.name) for field in fields(meta) if field.name != "_sync"}
    sync = {"sync_dist": meta.sync.should, "is_local": meta.sync.rank_zero_only or meta.sync.group is not None}
    return settings | sync | {"reduce_fx": meta.reduce_fx.__name__}


def describes_own_data(settings: Mapping[str, Any]) -> bool:
    """Whether the ranks' values for an epoch are parts of one. Other values may be those of all ranks already."""
    from_batches = not settings["fx"].endswith(("_epoch_start", "_epoch_end", "on_train_start"))
    return settings["on_epoch"] and not settings["is_local"] and (from_batches or settings["sync_dist"])


def new_result(trainer: Trainer, settings: Mapping[str, Any], is_tensor: bool) -> _ResultMetric:
    """For a key that this process has not logged."""
    meta = _Metadata(**{name: value for name, value in settings.items() if name not in ("sync_dist", "is_local")})
    meta.sync = _Sync(trainer.strategy.reduce, settings["sync_dist"], rank_zero_only=settings["is_local"])
    meta.sync._fn = meta.sync.no_op
    result = _ResultMetric(meta, is_tensor).to(trainer.strategy.root_device)
    if not is_tensor:
        result.value = trainer.lightning_module.get_submodule(str(meta.metric_attribute))
    return result


class Logs:
    """What the loops tell. One rank has nothing to exchange."""

    def start_batch(self) -> None:
        """From here to `end_step`, logged values wait for one exchange."""

    def end_step(self) -> None:
        """Before the hooks at the batch's end."""

    def end_batch(self) -> None:
        """Before Lightning reads the batch's values."""

    def reduce_epoch(self) -> None:
        """A rank that has logged less than the others must not decide on the values that it has so far."""

    def end_loader(self) -> None:
        """Before Lightning reads the epoch's values."""

    def note_restored(self, name: str) -> None:
        """A resume has brought back this training key."""


class RankLogs(Logs):
    def __init__(self, trainer: Trainer, agreement: Agreement, ranks: Ranks, until: ExitStack) -> None:
        self._trainer, self._agreement, self._ranks = trainer, agreement, ranks
        training = trainer.fit_loop.epoch_loop
        loops: list[Any] = [training, training.val_loop, trainer.validate_loop, trainer.test_loop]
        self._results = [loop._results for loop in loops]
        # Batches since the ranks last met at the end of a loader, and whether one is short of the end of its step.
        self._batch, self._in_step = 0, False
        # This rank's latest value of each step, with its batch, and the keys whose values for the epoch are reduced.
        self._steps: dict[Key, tuple[int, Tensor]] = {}
        self._epochs: set[Key] = set()
        # The keys that were logged since their last exchange.
        self._new_steps: set[Key] = set()
        self._new_epochs: set[Key] = set()
        # Whether ranks have logged differently in this batch, so that another one may yet add to a value.
        self._uneven = False

        agreement.handlers.update(
            {RequestKind.STEP_LOGS: self._exchange_steps, RequestKind.EPOCH_LOGS: self._exchange_epochs}
        )
        for number, results in enumerate(self._results):
            Patch.UPDATE_LOGS.on(results, partial(self._log, number), until)
            Patch.READ_LOGS.on(results, self._read, until)
        for callback in callbacks_of(trainer):
            if isinstance(callback, ModelCheckpoint) and callback.monitor and callback._every_n_train_steps:
                Patch.MONITOR_STEP.on(callback, partial(self._before_step_monitor, callback), until)

    # When values are exchanged

    def _log(self, number: int, original: Callable[..., None], name: str, value: Any, batch_size: int) -> None:
        key, result = (number, name), self._results[number][name]
        meta, sync = result.meta, result.meta.sync
        if sync.group is not None or sync.rank_zero_only or not (result.is_tensor or value.sync_on_compute):
            original(name, value, batch_size)
            return
        sync._fn = sync.no_op
        repeats = result.is_tensor and repeats_its_leader(self._trainer)
        before = {name: getattr(result, name).clone() for name in result._defaults} if repeats else {}
        original(name, value, batch_size)
        if meta.on_step and sync.should and result.is_tensor:
            own = result._forward_cache.detach()
            self._steps[key] = self._batch, torch.zeros_like(own) if repeats and meta.is_sum_reduction else own
            self._new_steps.add(key)
            if not self._in_step:
                self._ask_for_steps()
        # What is collected from batches describes one rank's data. Other values may be those of all ranks already.
        from_batches = self._trainer._logger_connector._first_loop_iter is not None
        if meta.on_epoch and (from_batches or sync.should or not result.is_tensor):
            vars(result).update(before)
            self._epochs.add(key)
            self._new_epochs.add(key)

    def note_restored(self, name: str) -> None:
        result = self._results[0][name]
        is_synced_metric = not result.is_tensor and result.meta.on_epoch and result.value.sync_on_compute
        if is_synced_metric or (result.is_tensor and describes_own_data(settings_of(result.meta))):
            self._epochs.add((0, name))
            self._new_epochs.add((0, name))

    def _read(self, original: Callable[[bool], Any], on_step: bool) -> Any:
        if not on_step and not self._trainer.interrupted and (keys := self._due_epochs()):
            self._agreement.request(RequestKind.EPOCH_LOGS, variant=keys)
        return original(on_step)

    def start_batch(self) -> None:
        self._batch, self._in_step = self._batch + 1, True

    def end_step(self) -> None:
        self._in_step = False
        if self._new_steps:
            self._ask_for_steps()

    def _ask_for_steps(self) -> None:
        kinds = [(key, self._steps[key][1].dtype) for key in sorted(self._new_steps)]
        self._uneven |= not self._agreement.request(RequestKind.STEP_LOGS, self._batch, kinds)

    def end_batch(self) -> None:
        if self._uneven:
            self._uneven = False
            self._agreement.request(RequestKind.LATE_LOGS, self._batch)

    def reduce_epoch(self) -> None:
        if self._agreement.agree_on("the end of an epoch's logs", bool(self._due_epochs()))[0]:
            self._exchange_epochs(Request(0, mine=True, unanimous=False))

    def _before_step_monitor(self, callback: ModelCheckpoint, original: Callable[..., None], *args: Any) -> None:
        if self._trainer.global_step % callback._every_n_train_steps == 0:
            self._agreement.agree_on("ModelCheckpoint's look at a step")
        original(*args)

    def end_loader(self) -> None:
        self.reduce_epoch()
        self._batch, self._in_step, self._steps, self._new_steps = 0, False, {}, set()

    def _due_epochs(self) -> list[Key]:
        return sorted(key for key in self._new_epochs if self._results[key[0]] is self._trainer._results)

    # The exchanges

    def _exchange_steps(self, request: Request) -> None:
        keys = sorted(self._new_steps) if request.mine else []
        self._new_steps.difference_update(keys)
        if request.unanimous:  # on the device, in one collective
            own = [self._steps[key][1] for key in keys]
            table = self._ranks.all_gather(torch.stack([value.to(self._ranks.device) for value in own]))
            for key, value, column in zip(keys, own, table.view(-1, len(keys)).T, strict=True):
                result = self._results[key[0]][key[1]]
                result._forward_cache = _reduce(result.meta, column).to(value)
            return
        keys = self._union(keys)
        logged = {key: self._steps[key][1] for key in keys if self._steps.get(key, (None,))[0] == request.turn}
        for key, offers in self._gather({key: self._offer(key, value, 1) for key, value in logged.items()}):
            result = self._result(key, offers[0])
            if self._steps.get(key, (0,))[0] <= request.turn:
                result._forward_cache = self._combine(result, offers)

    def _exchange_epochs(self, request: Request) -> None:
        keys = self._due_epochs() if request.mine else []
        keys = keys if request.unanimous else self._union(keys)
        self._new_epochs.difference_update(keys)
        own = {}
        for key in self._epochs.intersection(keys):
            result = self._results[key[0]][key[1]]
            if not result.has_reset:
                value = result.value if result.is_tensor else None
                own[key] = self._offer(key, value, float(getattr(result, "cumulated_batch_size", 1)))
        for key, offers in self._gather(own):
            result = self._result(key, offers[0])
            if result.is_tensor:
                result._computed = self._combine(result, offers)
                continue
            for metric in result.value.modules():
                if isinstance(metric, Metric):
                    metric._computed = None  # a rank that returned its last result would leave the others waiting
            result._computed = result.value.compute()

    def _union(self, keys: list[Key]) -> list[Key]:
        return sorted(set().union(*self._agreement.gather(keys)))

    def _offer(self, key: Key, value: Tensor | None, rows: float) -> _Offer:
        meta = self._results[key[0]][key[1]].meta
        return _Offer(settings_of(meta), None if value is None else value.detach().cpu(), rows)

    def _gather(self, own: dict[Key, _Offer]) -> Iterable[tuple[Key, list[_Offer]]]:
        offers: dict[Key, list[_Offer]] = {}
        for of_a_rank in self._agreement.gather(own):
            for key, offer in of_a_rank.items():
                offers.setdefault(key, []).append(offer)
        return sorted(offers.items(), key=lambda item: item[0])

    def _result(self, key: Key, offer: _Offer) -> Any:
        """Ranks that did not log a key get it too, so that their callbacks take the same decisions."""
        results, name = self._results[key[0]], key[1]
        if name not in results:
            results[name] = new_result(self._trainer, offer.settings, is_tensor=offer.value is not None)
        results[name].has_reset = False
        return results[name]

    def _combine(self, result: Any, offers: list[_Offer]) -> Tensor:
        values = torch.stack([offer.value for offer in offers if offer.value is not None])
        if result.meta.is_mean_reduction:
            return (values.sum() / sum(offer.rows for offer in offers)).to(self._ranks.device)
        return _reduce(result.meta, values).to(self._ranks.device)


def _reduce(meta: Any, values: Tensor) -> Tensor:
    return getattr(values, meta.reduce_fx.__name__)()
