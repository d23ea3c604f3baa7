"""The launcher of ranks that are spawned or forked."""

import os
import signal
import sys
import tempfile
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.strategies.launchers import _MultiProcessingLauncher
from lightning.pytorch.trainer.call import _interrupt
from lightning.pytorch.utilities.exceptions import SIGTERMException
from typing_extensions import override

from stoke_lightning.checkpoint.base_weights import AS_BUILT
from stoke_lightning.modules.quantized import loading_quantized
from stoke_lightning.trainer.internals import callbacks_of
from stoke_lightning.trainer.patches import checked_subclass, setting


@checked_subclass
class _ReturningLauncher(_MultiProcessingLauncher):
    """Brings the attributes that a callback lists in `worker_results` from rank 0 back to the parent process."""

    @override
    def _wrapping_function(self, process_idx: int, trainer: Any, *args: Any, **kwargs: Any) -> None:
        """Lightning calls `on_exception` in the parent alone, and that waits for ever for ranks that exit with 0."""
        try:
            super()._wrapping_function(process_idx, trainer, *args, **kwargs)
        except BaseException as error:
            _interrupt(trainer, error)
            if isinstance(error, SIGTERMException):
                sys.exit(128 + signal.SIGTERM)
            raise

    # The weights go to the parent as a bare state dict, which is no checkpoint.

    @override
    def _collect_rank_zero_results(self, trainer: Trainer, results: Any) -> Any:
        with setting(self._strategy, _checkpoint_io=TorchCheckpointIO()):
            return super()._collect_rank_zero_results(trainer, results)

    @override
    def _recover_results_in_main_process(self, worker_output: Any, trainer: Trainer) -> None:
        with setting(self._strategy, _checkpoint_io=TorchCheckpointIO()), loading_quantized(trainer.lightning_module):
            super()._recover_results_in_main_process(worker_output, trainer)

    @override
    def get_extra_results(self, trainer: Trainer) -> dict[str, Any]:
        results = {}
        for key, callback in _returning_callbacks(trainer).items():
            links = [name for name, value in vars(callback).items() if value is trainer.lightning_module]
            results[key] = {name: getattr(callback, name) for name in callback.worker_results}, links
        # Through a file, like the weights: the parent empties the queue only after the worker has ended.
        with tempfile.NamedTemporaryFile(suffix=".pt", delete=False) as file:
            torch.save(results, file)
        base = vars(trainer.lightning_module).get(AS_BUILT)
        return {**super().get_extra_results(trainer), "worker_results": file.name, AS_BUILT: base}

    @override
    def update_main_process_results(self, trainer: Trainer, extra: dict[str, Any]) -> None:
        super().update_main_process_results(trainer, extra)
        if extra[AS_BUILT] is not None:
            vars(trainer.lightning_module)[AS_BUILT] = extra[AS_BUILT]
        results = torch.load(extra["worker_results"], map_location="cpu", weights_only=True)
        os.remove(extra["worker_results"])
        for key, callback in _returning_callbacks(trainer).items():
            values, links = results.get(key, ({}, []))
            vars(callback).update(values, **dict.fromkeys(links, trainer.lightning_module))


def _returning_callbacks(trainer: Trainer) -> dict[tuple[str, int], Any]:
    """By class and position within it, since `configure_callbacks` adds callbacks in the worker alone."""
    found: dict[tuple[str, int], Any] = {}
    for callback in callbacks_of(trainer):
        if hasattr(callback, "worker_results"):
            name = type(callback).__qualname__
            found[name, sum(other == name for other, _ in found)] = callback
    return found


def return_worker_results(strategy: DDPStrategy) -> None:
    """After the strategy has chosen its launcher."""
    if isinstance(strategy.launcher, _MultiProcessingLauncher):
        strategy._launcher = _ReturningLauncher(strategy, strategy.launcher._start_method)
