"""From the result of `training_step` to backward. These run wherever our precisions do, under any strategy."""

from collections import OrderedDict
from contextlib import ExitStack
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.loops.optimization import _AutomaticOptimization, _ManualOptimization
from lightning.pytorch.loops.optimization.automatic import ClosureResult
from lightning.pytorch.trainer import call
from typing_extensions import override

from stoke_lightning.distributed.weighting import KEY
from stoke_lightning.trainer.loops.base import InRun
from stoke_lightning.trainer.patches import checked_subclass, specialize


def own_the_optimization(trainer: Trainer, until: ExitStack) -> None:
    specialize(trainer.fit_loop.epoch_loop.automatic_optimization, AutomaticOptimization, until)
    specialize(trainer.fit_loop.epoch_loop.manual_optimization, ManualOptimization, until)


@checked_subclass
class AutomaticOptimization(InRun, _AutomaticOptimization):
    @override
    def _training_step(self, kwargs: OrderedDict) -> ClosureResult:
        """Without arguments there is no batch, and the window goes on with no loss."""
        trainer, step, window = self.trainer, self._run.step, self.trainer.accumulate_grad_batches
        assert step is not None
        output = None
        if kwargs:
            output = call._call_strategy_hook(trainer, "training_step", *kwargs.values())
            trainer.strategy.post_training_step()
            # Our strategies return None only if all ranks do.
            if output is None and trainer.world_size > 1 and step.engine.ranks.agreement is None:
                raise RuntimeError(
                    "`training_step` returned None, and the other ranks would wait for its gradients. Return "
                    "loss_weight=0 for that batch, or pass strategy=StokeDDPStrategy(allow_skipped_batches=True)."
                )
        result = self.output_result_cls.from_training_step_output(output, window)
        if trainer.fit_loop.batch_idx % window == 0:
            step.start_window()
        if output is not None and not self._skip_backward:
            step.weighting.expect(KEY in result.extra)
            if KEY in result.extra:  # callbacks go on seeing `result.loss`, as they do without weights
                result.closure_loss = step.weighting.weigh(output["loss"], output[KEY], window)
        return result


@checked_subclass
class ManualOptimization(_ManualOptimization):
    @override
    def run(self, kwargs: OrderedDict) -> dict[str, Any]:
        output = super().run(kwargs)
        if output and KEY in output:
            raise ValueError(
                f"{KEY} has no effect under manual optimization, where backward has run before `training_step` "
                "returns. Scale the loss yourself, and leave that key out."
            )
        return output
