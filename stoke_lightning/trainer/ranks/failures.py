"""Telling the other ranks of a failure, and what a run must not do after one."""

import secrets
import signal
import traceback
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies.launchers import _SubprocessScriptLauncher

from stoke_lightning.distributed.agreement import Agreement
from stoke_lightning.distributed.ranks import Ranks
from stoke_lightning.distributed.watch import Watch
from stoke_lightning.trainer.patches import Patch
from stoke_lightning.trainer.plain_calls import hook_called_by


class Failures:
    def __init__(self, trainer: Trainer, ranks: Ranks, one_machine: bool, until: ExitStack) -> None:
        assert ranks.agreement is not None
        self._trainer, self._ranks = trainer, ranks
        self._together: bool | None = None
        launcher = trainer.strategy.launcher
        kill = partial(launcher.kill, signal.SIGKILL) if isinstance(launcher, _SubprocessScriptLauncher) else None
        run = ranks.agreement.agree_on("the start of a run", secrets.randbits(62))[0]
        # Between machines, a broken connection to the store need not mean that a rank is gone.
        self.watch: Watch | None = Watch(
            run, ranks.device, one_machine, lambda: trainer.interrupted, self.all_failed, kill
        )
        until.callback(self._close)
        for callback in trainer.checkpoint_callbacks:
            if isinstance(callback, ModelCheckpoint) and callback.save_on_exception:
                Patch.SAVE_ON_EXCEPTION.on(callback, self._save_if_together, until)

    def _close(self) -> None:
        watch, self.watch = self.watch, None
        if watch is not None:
            watch.close()

    def all_failed(self) -> bool:
        """After an exception: whether every rank had one, so that more collectives are safe."""
        if self._together is None:
            self._together = self._trainer.received_sigterm or self._ranks.all_failed()
        return self._together

    def report(self, error: BaseException) -> None:
        """Tell the other ranks, and add to the error what one of them has failed with."""
        if self.watch and not self._trainer.received_sigterm and (cause := self.watch.report(error, _place_of(error))):
            getattr(error, "add_note", warnings.warn)(cause)

    def _save_if_together(self, original: Callable[..., None], *args: Any) -> None:
        """A save needs all ranks, and Lightning starts it on whichever has failed."""
        if self.all_failed():
            original(*args)
        else:
            warnings.warn("save_on_exception saves nothing, since the ranks did not fail together.", stacklevel=2)


def _place_of(error: BaseException) -> str:
    """The innermost of Lightning's hooks that the error came through, or the rank agreement that it came from."""
    found = "a collective"
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if called := hook_called_by(frame):
            found = f"`{called[0]}`"
        elif frame.f_globals.get("__name__") == Agreement.__module__ and "call" in frame.f_locals:
            found = frame.f_locals["call"]
    return found
