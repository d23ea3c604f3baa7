"""Keeping all ranks at the same training batch, and stopping them together, with one rank agreement for each batch."""

import logging
import signal
import time
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from enum import Enum, auto
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from stoke_lightning.distributed.agreement import LAST_TURN, Agreement, RequestKind
from stoke_lightning.engines.base import Engine
from stoke_lightning.engines.buffers import digest_of
from stoke_lightning.trainer.checkpoint_io import saving_at_once
from stoke_lightning.trainer.patches import Patch

PADDING_ADVICE = (
    " Evaluation counts each sample once, so ranks may differ in their numbers of batches and rows. To repeat samples "
    "until they are equal, pass pad_evaluation=True to the strategy's class."
)

_log = logging.getLogger("lightning.pytorch.stoke")


class Next(Enum):
    """What the training loop does with its batch."""

    TRAIN = auto()
    # The loader gave None.
    SKIP = auto()
    # `on_train_batch_start` returned -1.
    END_EPOCH = auto()
    # The loader has no batch left.
    STOP = auto()


class Lockstep:
    """One rank, which agrees with itself."""

    # Whether forward, backward or the optimizer's step is running, for which the batch's own agreement has to do.
    in_step = False
    # Whether this epoch ends because some rank ran out of batches while another had one.
    ran_out_early = False
    # With `val_check_interval` as a time: whether that has passed on some rank.
    validation_is_due: bool | None = None

    def agree_on_length(self, loader: Any) -> None:
        """Before Lightning derives the epoch's length, and with it schedules and the time of validation."""

    def agree_on_batch(self, own: Next, engine: Engine) -> Next:
        """Just before the step, or where a rank learns that it has none."""
        return own

    @contextmanager
    def stepping(self) -> Iterator[None]:
        self.in_step = True
        try:
            yield
        finally:
            self.in_step = False

    def keeps_batch(self, has_loss: bool, engine: Engine) -> bool:
        """After `training_step`: whether backward follows."""
        return has_loss

    def watch_batchnorm(self, module: nn.Module, until: ExitStack) -> None:
        """Its layers are synchronised, so a rank cannot skip them."""

    def agree(self, call: str, *values: int, advice: str = "") -> list[int]:
        """The largest of each value. All take over `should_stop`, and after a SIGTERM all raise."""
        return list(values)

    def settle_stop(self, place: str) -> None:
        """Before the loops read `should_stop`. It costs nothing until that is set."""


class RankLockstep(Lockstep):
    def __init__(self, trainer: Trainer, agreement: Agreement, allow_skips: bool, until: ExitStack) -> None:
        self._trainer: Any = trainer
        self.agreement, self._allow_skips, self._warned = agreement, allow_skips, False
        self.validation_is_due = None if vars(trainer)["_val_check_time_interval"] is None else False
        self._signalled = self._requeue = self._stop_wanted = self._stop_agreed = False
        # The synchronised BatchNorm layers, and whether this training step has yet to reach one.
        self._norms: list[_BatchNorm] = []
        self._norm_awaited = False
        # Lightning's signal handlers run collectives wherever the signal finds a rank. Ours only set a flag.
        self._save_and_requeue = trainer._signal_connector._slurm_sigusr_handler_fn
        Patch.SIGTERM.on(trainer._signal_connector, self._on_sigterm, until)
        Patch.REQUEUE.on(trainer._signal_connector, self._on_requeue, until)
        # If a hook starts another run, Lightning would keep this one's handlers, and later runs would call them.
        until.callback(trainer._signal_connector.teardown)
        agreement.handlers[RequestKind.SIGNALS] = self._compare_signals

    # Batches

    def agree_on_length(self, loader: Any) -> None:
        self.agreement.agree_on("the making of the training loaders")
        limits = self.agreement.gather(loader.limits)
        if any(its != limits[0] for its in limits):
            self._warn_uneven()
            loader.limits = [min(column) for column in zip(*limits, strict=True)]

    def agree_on_batch(self, own: Next, engine: Engine) -> Next:
        trainer, progress = self._trainer, self._trainer.fit_loop.epoch_loop.batch_progress
        last, interval = progress.is_last_batch, trainer._val_check_time_interval
        due = interval is not None and time.monotonic() - trainer._last_val_time >= interval
        self.ran_out_early, self._norm_awaited = False, True
        shapes = digest_of(engine.buffers_to_sync())
        *flags, most, least = self.agree(
            "a training batch", *(own is its for its in Next), last, not last, due, shapes, -shapes
        )
        *some, any_last, any_more, due = map(bool, flags)
        self.validation_is_due = None if interval is None else due
        wanted = {its for its, is_wanted in zip(Next, some, strict=True) if is_wanted}
        is_uneven = Next.STOP in wanted and len(wanted) > 1
        if (is_uneven or (any_last and any_more)) and Next.END_EPOCH not in wanted:
            self._warn_uneven()
        if Next.STOP in wanted:
            self.ran_out_early = is_uneven and progress.current.completed > 0
            return Next.STOP
        progress.is_last_batch = any_last
        if wanted == {Next.TRAIN, Next.SKIP} and not self._allow_skips:
            raise _skipped_batch_error("A rank's loader gave None for a batch")
        engine.buffers_are_alike = wanted == {Next.TRAIN} and most == -least
        return next(its for its in (Next.END_EPOCH, Next.SKIP, Next.TRAIN) if its in wanted)

    def _warn_uneven(self) -> None:
        if self.agreement.rank == 0 and not self._warned:
            warnings.warn("Ranks have different numbers of batches. An epoch ends with the shortest.", stacklevel=2)
        self._warned = True

    def keeps_batch(self, has_loss: bool, engine: Engine) -> bool:
        rank = self.agreement.rank
        if not self._allow_skips:
            if not has_loss:
                raise _skipped_batch_error(f"`training_step` returned None on rank {rank}")
            return True
        if not has_loss and (engine.awaits_forward or (self._norm_awaited and any(n.training for n in self._norms))):
            raise RuntimeError(
                f"`training_step` returned None on rank {rank} before it called the model, in which the other ranks "
                "wait for this one. With sharded weights, or with sync_batchnorm, allow_skipped_batches=True needs "
                "the forward pass: run it, and then return None."
            )
        return not self.agreement.agree_on("the end of `training_step`", not has_loss)[0]

    def watch_batchnorm(self, module: nn.Module, until: ExitStack) -> None:
        self._norms = [layer for layer in module.modules() if isinstance(layer, _BatchNorm) and self._allow_skips]
        for layer in self._norms:
            until.enter_context(layer.register_forward_pre_hook(self._reach_norm))

    def _reach_norm(self, *_: Any) -> None:
        self._norm_awaited = False

    # Stops

    def _on_sigterm(self, *_: Any) -> None:
        _log.info(f"Rank {self.agreement.rank} got SIGTERM. All ranks will stop together.")
        self._signalled = True

    def _on_requeue(self, *_: Any) -> None:
        self._requeue = True

    def agree(self, call: str, *values: int, advice: str = "") -> list[int]:
        trainer = self._trainer
        own = self._signalled, self._requeue, trainer.should_stop or self._stop_wanted
        signalled, requeue, stop, *agreed = self.agreement.agree_on(call, *own, *values, advice=advice)
        trainer.should_stop = self._stop_agreed = bool(stop)
        self._stop_wanted = False
        if requeue:
            self._requeue = False
            cluster = trainer._accelerator_connector.cluster_environment
            number = getattr(cluster, "requeue_signal", signal.SIGUSR1)
            with saving_at_once(trainer.strategy.checkpoint_io):  # SLURM ends the job soon after
                self._save_and_requeue(number, None)  # type: ignore[arg-type]
        self._stop_if(signalled)
        return agreed

    def check_signals(self) -> None:
        """From a loop in which the other ranks may be at any batch."""
        self.agreement.request(RequestKind.SIGNALS, LAST_TURN)

    def _compare_signals(self, _: object) -> None:
        self._stop_if(self.agreement.agree_on("a check for signals", self._signalled)[0])

    def _stop_if(self, signalled: int) -> None:
        if signalled:
            self._trainer._signal_connector.received_sigterm = True
            raise SIGTERMException

    def settle_stop(self, place: str) -> None:
        """If only some ranks set it, the others have gone on already, so the stop waits for the next `agree`."""
        trainer = self._trainer
        if trainer.should_stop and not self._stop_agreed:
            together = self.agreement.request(RequestKind.STOP, LAST_TURN, (place, trainer.fit_loop.total_batch_idx))
            trainer.should_stop, self._stop_wanted = together, not together
        self._stop_agreed = trainer.should_stop


def _skipped_batch_error(what: str) -> RuntimeError:
    return RuntimeError(
        f"{what}, and the other ranks would wait for its gradients. Pass allow_skipped_batches=True to the strategy's "
        "class, so that all ranks drop such a batch, or return loss_weight=0 for it."
    )
