"""Handing the `loss_weight` in a result of `training_step` to the step."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from lightning.pytorch import Trainer

from stoke_lightning.distributed.weighting import KEY
from stoke_lightning.optim.step import OptimizerStep
from stoke_lightning.utils.overrides import overriding, wrap


def follow_loss_weights(trainer: Trainer, step: OptimizerStep, until: ExitStack) -> None:
    epoch = trainer.fit_loop.epoch_loop
    automatic = epoch.automatic_optimization

    class Result(automatic.output_result_cls):  # type: ignore[name-defined]
        @classmethod
        def from_training_step_output(cls, output: Any, normalize: int = 1) -> Any:
            """Callbacks go on seeing the loss over the window's length, as they do without weights."""
            result = super().from_training_step_output(output, normalize)
            if epoch.batch_idx % normalize == 0:
                step.start_window()
            if result.closure_loss is not None and not automatic._skip_backward:
                step.weighting.expect(KEY in result.extra)
                if KEY in result.extra:
                    result.closure_loss = step.weighting.weigh(output["loss"], output[KEY], normalize)
            return result

    def manual(original: Callable[[Any], dict[str, Any]], kwargs: Any) -> dict[str, Any]:
        output = original(kwargs)
        if output and KEY in output:
            raise ValueError(
                f"{KEY} has no effect under manual optimization, where backward has run before `training_step` "
                "returns. Scale the loss yourself, and leave that key out."
            )
        return output

    until.enter_context(overriding(automatic, output_result_cls=Result))
    wrap(until, epoch.manual_optimization, run=manual)
