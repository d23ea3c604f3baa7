"""Activations, written to NumPy files."""

from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from stoke_lightning.callbacks.periodic import Periodic
from stoke_lightning.callbacks.reporting.activation_hooks import Activations, leaves, modules_by_name
from stoke_lightning.callbacks.reporting.run_folder import artifact_dir, local_path
from stoke_lightning.distributed.statistics import dense
from stoke_lightning.trainer import internals
from stoke_lightning.utils.overrides import overriding
from stoke_lightning.utils.patterns import Patterns
from stoke_lightning.utils.settings import checked, integer


class DumpActivations(Periodic):
    """Writes what modules return in training to `.npz` files, one series for each rank, as `step<n>/<name>`.

    Args:
        modules: Patterns of module names. By default all innermost modules.
        outdir: By default `activations` in the run folder, or else under the Trainer's log folder.
        every_n_steps: Which steps are kept.
        buffer_steps: How many kept steps go into one file. The rest is written when training ends or fails.
    """

    worker_results = ()
    # These exist while training runs.
    _activations: Activations
    _folder: Path

    @checked
    def __init__(
        self,
        modules: str | Sequence[str] | None = None,
        outdir: str | Path | None = None,
        *,
        every_n_steps: int = 1,
        buffer_steps: int = 10,
    ) -> None:
        super().__init__(integer("every_n_steps", every_n_steps, 1))
        self.modules = None if modules is None else Patterns("modules", modules)
        self.outdir = None if outdir is None else local_path("outdir", outdir)
        self.buffer_steps = integer("buffer_steps", buffer_steps, 1)
        self._arrays: dict[str, np.ndarray] = {}
        self._calls: Counter[str] = Counter()
        self._steps: list[int] = []

    def on_enter_train(self, trainer: Trainer, pl_module: LightningModule, stack: ExitStack) -> None:
        modules = modules_by_name(pl_module)
        chosen = leaves(modules) if self.modules is None else self.modules.select(modules)
        folder = self.outdir or artifact_dir(trainer) / "activations"
        folder.mkdir(parents=True, exist_ok=True)
        activations = Activations({name: modules[name] for name in chosen}, partial(self._keep, trainer), stack)
        stack.enter_context(overriding(self, _activations=activations, _folder=folder))
        stack.callback(self._flush, trainer.global_rank)

    def _before_callbacks(self, trainer: Trainer, pl_module: LightningModule, hook: str) -> None:
        if hasattr(self, "_activations"):
            self._activations.follow(hook, self._due(trainer))

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if len(self._steps) >= self.buffer_steps and internals.ends_window(trainer):
            self._flush(trainer.global_rank)

    def _keep(self, trainer: Trainer, name: str, tensor: Tensor) -> None:
        step = internals.logging_step(trainer)
        if step not in self._steps:
            self._steps.append(step)
        key = f"step{step}/{name}"
        earlier, self._calls[key] = self._calls[key], self._calls[key] + 1
        values = dense(tensor)
        # NumPy has no bf16 or fp8.
        known = not values.is_floating_point() or values.dtype in (torch.float16, torch.float32, torch.float64)
        array = values.to("cpu", values.dtype if known else torch.float32, copy=True).numpy()
        self._arrays[f"{key}#{earlier}" if earlier else key] = array

    def _flush(self, rank: int) -> None:
        arrays: dict[str, Any] = self._arrays
        steps, self._arrays, self._calls, self._steps = self._steps, {}, Counter(), []
        if not arrays:
            return
        stem = f"rank{rank}_steps{steps[0]}-{steps[-1]}"
        paths = (self._folder / f"{stem}{f'-v{version}' if version else ''}.npz" for version in count())
        with next(path for path in paths if not path.exists()).open("xb") as file:
            np.savez(file, **arrays)
