"""Stopping all ranks at the same step, whichever of them got a signal or set `should_stop`."""

import logging
import signal
from contextlib import ExitStack
from types import FrameType

from lightning.pytorch import Trainer
from lightning.pytorch.utilities.exceptions import SIGTERMException

from stoke_lightning.distributed.agreement import LAST_TURN, Agreement, RequestKind
from stoke_lightning.utils.overrides import overriding

_log = logging.getLogger("lightning.pytorch.stoke")


class Stops:
    """Lightning's signal handlers run collectives wherever the signal finds a rank. These only set a flag."""

    def __init__(self, trainer: Trainer, agreement: Agreement, until: ExitStack) -> None:
        self._trainer, self._agreement, self._connector = trainer, agreement, trainer._signal_connector
        self._signalled = False
        self._requeue = self._stop_wanted = self._stop_agreed = False
        self._save_and_requeue = self._connector._slurm_sigusr_handler_fn
        handlers = {"_sigterm_notifier_fn": self._on_sigterm, "_slurm_sigusr_handler_fn": self._on_requeue}
        agreement.handlers[RequestKind.SIGNALS] = lambda _: self._stop_if(
            agreement.agree_on("a check for signals", self._signalled)[0]
        )
        until.enter_context(overriding(self._connector, **handlers))
        until.enter_context(overriding(trainer.fit_loop.epoch_loop, _broadcast_sigterm_tensor=lambda: None))

    def _on_sigterm(self, number: int, _: FrameType | None) -> None:
        _log.info(f"Rank {self._agreement.rank} got SIGTERM. All ranks will stop together.")
        self._signalled = True

    def _on_requeue(self, number: int, _: FrameType | None) -> None:
        self._requeue = True

    def agree(self, call: str, *flags: bool, advice: str = "") -> list[bool]:
        """A rank agreement that returns which flags some rank set. After a SIGTERM it raises on all ranks."""
        trainer = self._trainer
        own = self._signalled, self._requeue, trainer.should_stop or self._stop_wanted
        signalled, requeue, stop, *agreed = map(bool, self._agreement.agree_on(call, *own, *flags, advice=advice))
        trainer.should_stop = self._stop_agreed = stop
        self._stop_wanted = False
        if requeue:
            self._requeue = False
            cluster = trainer._accelerator_connector.cluster_environment
            self._save_and_requeue(getattr(cluster, "requeue_signal", signal.SIGUSR1), None)  # type: ignore[arg-type]
        self._stop_if(signalled)
        return agreed

    def _stop_if(self, signalled: int) -> None:
        if signalled:
            self._connector.received_sigterm = True
            raise SIGTERMException

    def settle(self, place: str) -> None:
        """Before the loops read `should_stop`. It costs nothing until that is set.

        If only some ranks set it, the others have gone on already, so the stop waits for the next `agree`.
        """
        trainer = self._trainer
        if trainer.should_stop and not self._stop_agreed:
            together = self._agreement.request(RequestKind.STOP, LAST_TURN, (place, trainer.fit_loop.total_batch_idx))
            trainer.should_stop, self._stop_wanted = together, not together
        self._stop_agreed = trainer.should_stop
