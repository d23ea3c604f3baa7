"""Running an engine and the optimizer step for a user's loop, whose calls may come in any order."""

import atexit
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import ref

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from stoke_lightning.engines.base import engine_running
from stoke_lightning.optim.optimizers import needs_closure
from stoke_lightning.own_loop.configs import ClipGradConfig, ClipGradNormConfig
from stoke_lightning.sharding.shards import Shard, put_grad
from stoke_lightning.strategies.base import StokeStrategy
from stoke_lightning.trainer import internals
from stoke_lightning.trainer.run import ranks_of

# In order of creation, which is the same on all ranks.
_RUNS: list["ref[LoopRun]"] = []


class LoopRun:
    def __init__(
        self, strategy: StokeStrategy, model: Any, make_optimizer: Callable[[], Optimizer], window: int
    ) -> None:
        if engine_running(model) is not None:
            raise RuntimeError(
                "This model is in use by another Stoke object or a Trainer. Call `close()` on that first."
            )
        strategy.check_module(model)
        self.strategy, self.precision, self.window = strategy, strategy.stoke_precision, window
        # The backward passes of the current window.
        self.position = 0
        # From a checkpoint saved within this window: its unscaled gradients, and whether they had overflowed.
        self.carried: dict[Shard, Tensor] = {}
        self.carried_overflow = False
        # Whether a forward pass awaits its backward.
        self._in_step = False
        # Whether the latest one ran in eval mode, and whether a backward has ever followed such a one.
        self._is_evaluating = self._trains_in_eval_mode = False
        self._evaluation: ExitStack | None = None
        self.state = self.precision.new_run(strategy, fitting=True)
        with self.state.until_teardown as until:
            self._start(model, make_optimizer, until)
            self._until_closed = until.pop_all()
        _RUNS.append(ref(self, _RUNS.remove))

    def _start(self, model: Any, make_optimizer: Callable[[], Optimizer], until: ExitStack) -> None:
        strategy, precision, ranks = self.strategy, self.precision, ranks_of(self.strategy)
        strategy.connect(model)
        precision.prepare_module(model, {})
        strategy.model_to_device()
        strategy.prepare_layers(ranks, until)
        if (sync := internals.layer_sync(strategy)) is not None and ranks.device.type != "cpu":
            until.callback(sync.revert, model)
        self.optimizer = make_optimizer()
        if needs_closure(self.optimizer):
            raise ValueError(f"{type(self.optimizer).__name__} needs a closure, which `step` has not. Use a Trainer.")
        strategy.optimizers = [self.optimizer]
        self.engine = engine = strategy.make_engine(ranks, model)
        until.push(lambda failure, *_: engine.unwrap(together=failure is None))
        engine.wrap(model, [self.optimizer], precision.casting_of_run())
        precision.use_device(ranks.device, until)
        self.state.engine = engine
        options = replace(strategy.step_options, by_hand=True)
        self.step = self.state.start_training(precision.scaler, options, continues=False)
        self._per_loss = precision.scaler is not None and precision.scaler.per_loss
        self._has_statistics = any(getattr(inner, "track_running_stats", False) for inner in model.modules())

    def keep_until_closed(self) -> None:
        """Keep a run alive that may have changed process-wide state, such as Horovod's threads or CUDA stand-ins.

        The garbage collector would undo that under a later run, or at exit wait for a thread that has ended.
        """
        atexit.register(self._let_go)
        self._until_closed.callback(atexit.unregister, self._let_go)

    def _let_go(self) -> None:
        self.engine.until_release.close()

    def close(self) -> None:
        if self.engine.wrapped:
            self.rest()
            self.strategy.agree_on("`close`")
            self._until_closed.close()

    def rest(self) -> None:
        """End an evaluation, or a forward pass that has had no backward."""
        self._go_on()
        if self._in_step:
            self._in_step = False
            self.engine.after_forward(backward_follows=False)

    def _go_on(self) -> None:
        if not self.engine.wrapped:
            raise RuntimeError("This Stoke object is closed. Use the model itself, or make a new one.")
        self.leave_evaluation()

    def leave_evaluation(self) -> None:
        if self._evaluation is not None:
            self._evaluation.close()
            self._evaluation = None

    # Forward

    def forward(self, args: Any, kwargs: Any) -> Any:
        args, kwargs = self.precision.convert_input((args, kwargs))
        engine, module = self.engine, self.engine.module
        if engine.has_full_weights or not engine.wrapped:
            return module(*args, **kwargs)
        if not (torch.is_grad_enabled() or module.training):
            with self._evaluation_step(), self.precision.forward_context():
                return module(*args, **kwargs)
        self._go_on()
        self._is_evaluating = not (module.training or self._in_step or self._trains_in_eval_mode)
        if self._is_evaluating:  # with gradients, but no backward is likely to follow, and ranks may differ
            with self.precision.forward_context():
                return module(*args, **kwargs)
        if not self._in_step and torch.is_grad_enabled():
            self._in_step = True
            engine.refresh_wrapper()
            engine.before_forward()
        with self._syncing(not self._per_loss), self.precision.forward_context():
            return (engine.model if torch.is_grad_enabled() else module)(*args, **kwargs)

    def _evaluation_step(self) -> AbstractContextManager[None]:
        """Sharded weights stay gathered until training goes on, so ranks may make different calls."""
        if self._evaluation is None:
            self._evaluation = ExitStack()
            with torch.inference_mode(False):
                self._evaluation.enter_context(self.engine.evaluating(in_steps=False))
        return self.engine.evaluation_step()

    def _syncing(self, last_loss: bool) -> AbstractContextManager[None]:
        return nullcontext() if last_loss and self.position + 1 >= self.window else self.engine.no_sync()

    # Backward and step

    def backward(self, losses: Sequence[Tensor]) -> None:
        self._go_on()
        if self._is_evaluating:
            self._is_evaluating, self._trains_in_eval_mode = False, True
            self.engine.refresh_wrapper()
        passes = losses if self._per_loss or len(losses) == 1 else [sum(losses[1:], losses[0])]
        with self._syncing(True):
            self._in_step = False
            self.engine.after_forward(backward_follows=True)
        for index, loss in enumerate(passes):
            last = index == len(passes) - 1
            with self._syncing(last):
                self.engine.expect_backward(loss)
                self.step.backward(loss, partial(self._run_backward, retain_graph=not last), index)
        self.step.backward_count -= len(passes) - 1
        self.position += 1

    def _run_backward(self, loss: Tensor, retain_graph: bool) -> None:
        run: Callable[[], None] = partial(loss.backward, retain_graph=retain_graph)
        for other in (reference() for reference in [*_RUNS]):
            if other is not None and other is not self and other.engine.wrapped and other.engine.is_needed_by(loss):
                other.leave_evaluation()
                run = partial(other.engine.backward, run)
        run()

    def take_step(self, clip: ClipGradConfig | ClipGradNormConfig | None) -> None:
        def before_update() -> None:
            self._add_carried()
            if isinstance(clip, ClipGradConfig):
                self.step.clip_by_value(self.optimizer, clip.clip_value)
            elif clip is not None:
                self.step.clip_by_norm(self.optimizer, clip.max_norm)

        self.rest()
        if self.carried_overflow:
            self.step.skip(self.optimizer)
        else:
            self.step.step(self.optimizer, lambda: None, before_update)
        if self._has_statistics:  # now, so that one rank alone can evaluate
            self.engine.sync_buffers()

    def _add_carried(self) -> None:
        """Add the checkpoint's gradients to the current ones, which must be reduced and unscaled."""
        view = self.engine.view
        with view.writing("the adding of a checkpoint's gradients") if self.carried else nullcontext():
            while self.carried:
                shard, grad = self.carried.popitem()
                if shard.grad is not None:
                    shard.grad.add_(grad.to(shard.grad))
                elif view.whole_gradients or not shard.spans:
                    put_grad(shard.param, grad)
                elif shard.param.grad is None:
                    shard.put_reduced_grad(view.ledger, grad)

    def clear_gradients(self) -> None:
        self.optimizer.zero_grad(set_to_none=True)
        self.carried, self.carried_overflow = {}, False


def modules_to(device: torch.device, losses: Sequence[Any]) -> None:
    """A loss may hold tensors, such as class weights."""
    for loss in losses:
        if isinstance(loss, nn.Module):
            loss.to(device)
