"""What Lightning's loops can tell about a failure, and what they must not do after one."""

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

from stoke_lightning.distributed.watch import Watch
from stoke_lightning.utils.overrides import wrap


def start_watch(
    trainer: Trainer, run: int, one_machine: bool, all_failed: Callable[[], bool], until: ExitStack
) -> Watch:
    launcher = trainer.strategy.launcher
    kill = partial(launcher.kill, signal.SIGKILL) if isinstance(launcher, _SubprocessScriptLauncher) else None
    # Between machines, a broken connection to the store need not mean that a rank is gone.
    watch = Watch(run, trainer.strategy.root_device, one_machine, lambda: trainer.interrupted, all_failed, kill)
    until.callback(watch.close)

    def end(original: Callable[[], Any]) -> Any:
        watch.needs_store = False  # from here on rank 0 may finish first
        return original()

    for loop in (trainer.fit_loop, trainer.validate_loop, trainer.test_loop, trainer.predict_loop):
        wrap(until, loop, on_run_end=end)
    return watch


def hook_of(error: BaseException) -> str:
    """The innermost of Lightning's hooks that the error came through, or the rank agreement that it came from."""
    found = "a collective"
    for frame, _ in traceback.walk_tb(error.__traceback__):
        module = frame.f_globals.get("__name__")
        if module == "lightning.pytorch.trainer.call" and "hook_name" in frame.f_locals:
            found = f"`{frame.f_locals['hook_name']}`"
        elif module == "stoke_lightning.distributed.agreement" and "call" in frame.f_locals:
            found = frame.f_locals["call"]
    return found


def save_on_exception_only(together: Callable[[], bool], trainer: Trainer, until: ExitStack) -> None:
    """A save needs all ranks, and Lightning starts it on whichever has failed."""

    def on_exception(original: Callable[..., None], *args: Any) -> None:
        if together():
            original(*args)
        else:
            warnings.warn("save_on_exception saves nothing, since the ranks did not fail together.", stacklevel=2)

    for callback in trainer.checkpoint_callbacks:
        if isinstance(callback, ModelCheckpoint) and callback.save_on_exception:
            wrap(until, callback, on_exception=on_exception)
