"""The user's own data in a checkpoint."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from stoke_lightning.callbacks.common import SavesToSection
from stoke_lightning.checkpoint.section import ADVICE, find_unsafe, section_to_read, section_to_write
from stoke_lightning.utils.settings import checked


class CheckpointExtras(SavesToSection):
    """Saves a dict in each checkpoint, and gives it back as `loaded` when one is loaded.

    Args:
        extras: A dict, read at each save, or a function without arguments that returns one. That of rank 0 is saved.
        on_load: Called with the saved dict, on every rank.
    """

    worker_results = ("loaded",)

    @checked
    def __init__(
        self,
        extras: dict[str, Any] | Callable[[], dict[str, Any]],
        *,
        on_load: Callable[[dict[str, Any]], Any] | None = None,
    ) -> None:
        if not callable(extras):
            _refuse_unsafe(extras)
        if on_load is not None and not callable(on_load):
            raise TypeError(f"on_load={on_load!r} is not valid: pass a function that takes the saved dict.")
        self.extras = extras
        self.on_load = on_load
        self.loaded: dict[str, Any] | None = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Try the function now, and not first at a save that may be hours away."""
        try:
            extras = self._current()
        except Exception:  # it may read what only training will produce
            return
        _refuse_unsafe(extras)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        # Whatever is wrong with the extras by now, it must not cost the checkpoint.
        saved = section_to_write(checkpoint)["extras"] = {}
        try:
            extras = dict(self._current())
        except Exception as error:
            warnings.warn(f"This checkpoint is saved without extras, as reading them raised {error!r}.", stacklevel=2)
            return
        for key, value in extras.items():
            if problem := find_unsafe({key: value}, "extras"):
                warnings.warn(f"This checkpoint is saved without the extra {key!r}: {problem}. {ADVICE}", stacklevel=2)
            else:
                saved[key] = value

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self.loaded = section_to_read(checkpoint).get("extras")
        if self.loaded is not None and self.on_load is not None:
            self.on_load(self.loaded)

    def _current(self) -> Any:
        return self.extras() if callable(self.extras) else self.extras


def _refuse_unsafe(extras: Any) -> None:
    if not isinstance(extras, Mapping):
        raise TypeError(f"CheckpointExtras needs a dict, or a function that returns one, and got {extras!r}.")
    if problem := find_unsafe(dict(extras), "extras"):
        raise TypeError(f"{problem}, so the checkpoint would not load with weights_only=True. {ADVICE}")
