"""Our subclasses of Lightning's loops. `epoch.EpochLoop.advance` is one training batch, from top to bottom."""

from lightning.pytorch import Trainer

from stoke_lightning.trainer.loops.epoch import EpochLoop
from stoke_lightning.trainer.loops.evaluation import EvaluationLoop, UnevenEvaluationLoop, UnevenPredictionLoop
from stoke_lightning.trainer.loops.fit import FitLoop
from stoke_lightning.trainer.patches import specialize
from stoke_lightning.trainer.run import Run


def own_the_loops(trainer: Trainer, run: Run) -> None:
    """Until the run's teardown."""
    until, epoch, several = run.until_teardown, trainer.fit_loop.epoch_loop, trainer.world_size > 1
    specialize(trainer.fit_loop, FitLoop, until)
    specialize(epoch, EpochLoop, until)
    for loop in (epoch.val_loop, trainer.validate_loop, trainer.test_loop):
        specialize(loop, UnevenEvaluationLoop if several else EvaluationLoop, until)
    if several:
        specialize(trainer.predict_loop, UnevenPredictionLoop, until)
