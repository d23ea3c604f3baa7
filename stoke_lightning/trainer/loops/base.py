"""What our loops have in common."""

from lightning.pytorch import Trainer
from lightning.pytorch.trainer import call

from stoke_lightning.trainer.resume.position import Position
from stoke_lightning.trainer.run import Run


class InRun:
    """A loop keeps only Lightning's state, which checkpoints hold. Ours is in the run."""

    trainer: Trainer

    @property
    def _run(self) -> Run:
        return self.trainer.precision_plugin.run  # type: ignore[attr-defined]

    @property
    def _position(self) -> Position:
        assert self._run.position is not None
        return self._run.position

    def _call_hooks(self, name: str, *args: object) -> object:
        """The callbacks', then the module's, whose result it returns."""
        call._call_callback_hooks(self.trainer, name, *args)
        return call._call_lightning_module_hook(self.trainer, name, *args)

    def _to_device(self, batch: object, loader: int) -> object:
        trainer = self.trainer
        batch = trainer.precision_plugin.convert_input(batch)
        batch = trainer.lightning_module._on_before_batch_transfer(batch, dataloader_idx=loader)
        return call._call_strategy_hook(trainer, "batch_to_device", batch, dataloader_idx=loader)
