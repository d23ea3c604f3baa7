"""The run that `verify` checks: it notes its first weights, its batches and the steps that it skipped."""

import pickle
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from stoke_lightning.callbacks.base import StokeCallback
from stoke_lightning.cli.mistakes import Mistake
from stoke_lightning.cli.trials.trial import Trial
from stoke_lightning.trainer.patches import Patch
from stoke_lightning.trainer.ranks.groups import data_place, ranks_per_batch
from stoke_lightning.whole_model.weights import full_weights


class _Recorder(StokeCallback):
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._batch: bytes | None = None
        self.epochs: dict[int, list[bytes]] = {}
        self.skipped: list[bool] = []

    def on_enter_train(self, trainer: Trainer, pl_module: LightningModule, stack: ExitStack) -> None:
        Patch.FIRST_SIGHT_OF_BATCH.on(trainer.precision_plugin, self._note, stack)

    def _note(self, convert: Any, batch: Any) -> Any:
        """Record the batch as the loader gave it, before the module's hooks change it."""
        self._batch = self._batch or pickle.dumps(batch)
        return convert(batch)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._save(trainer, pl_module, "first")

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if self._batch is None:
            raise Mistake("verify cannot see the batches of a training_step that takes dataloader_iter.")
        self.epochs.setdefault(trainer.current_epoch, []).append(self._batch)
        self._batch = None

    def on_after_optimizer_step(self, trainer: Trainer, pl_module: Any, optimizer: Any, skipped: Tensor) -> None:
        self.skipped.append(bool(skipped))

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._save(trainer, pl_module, "last")

    def _save(self, trainer: Trainer, module: LightningModule, name: str) -> None:
        with full_weights(module, device="cpu"):
            if trainer.is_global_zero:
                named = [*module.named_parameters(), *module.named_buffers()]
                torch.save({key: value.detach().cpu().clone() for key, value in named}, self._folder / name)


def record(folder: Path, trial: Trial) -> dict[str, Any]:
    job = trial.parse()
    job.build()
    recorder = _Recorder(folder)
    trainer = trial.trainer(job, folder, recorder)
    trial.fit(job, trainer)
    if not recorder.epochs:
        raise Mistake("The run took no step: the training loader has no batch.")
    if trainer.global_rank % ranks_per_batch(trainer) == 0:
        (folder / f"batches{data_place(trainer)[0]}").write_bytes(pickle.dumps(list(recorder.epochs.values())))
    return {"skipped": recorder.skipped, "length": trainer.num_training_batches}
