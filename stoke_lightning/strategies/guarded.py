"""The guards against hangs, which every strategy on several ranks has. docs/promise.md gives their rules."""

import secrets
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch.distributed as dist
from lightning.pytorch import Trainer
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from stoke_lightning.distributed.agreement import LAST_TURN, Agreement, Request, RequestKind
from stoke_lightning.distributed.watch import Watch
from stoke_lightning.precision.base import ranks_of
from stoke_lightning.strategies.base import StokeStrategy
from stoke_lightning.trainer import internals
from stoke_lightning.trainer.evaluation import PADDING_ADVICE, allow_uneven_evaluation
from stoke_lightning.trainer.failures import hook_of, save_on_exception_only, start_watch
from stoke_lightning.trainer.launcher import ReturnsWorkerResults
from stoke_lightning.trainer.lockstep import Lockstep, skipped_batch_error
from stoke_lightning.trainer.logs import Logs
from stoke_lightning.trainer.metrics import guard_metrics
from stoke_lightning.trainer.stops import Stops
from stoke_lightning.utils.overrides import overriding

T = TypeVar("T")


class GuardedStrategy(StokeStrategy, ReturnsWorkerResults):  # type: ignore[misc]
    allow_skipped_batches = False
    # These three exist during a run on several ranks.
    _agreement: Agreement | None = None
    _lockstep: Lockstep | None = None
    _watch: Watch | None = None
    # After an exception, whether every rank had one. None until that is asked.
    _failed_together: bool | None = None
    # Whether this training step has yet to reach a BatchNorm layer that all ranks take part in.
    _norm_awaited = False

    @property
    def on_one_machine(self) -> bool:
        return self.num_nodes == 1 and self.world_size == self.num_processes

    @property
    def _trainer(self) -> Trainer | None:
        return None if self.lightning_module is None else internals.trainer_of(self.lightning_module)

    def start_run(self, trainer: Trainer) -> None:
        super().start_run(trainer)
        self._failed_together = None
        if (agreement := self.agreement()) is None:
            return
        until = self.until_teardown
        until.callback(agreement.handlers.clear)
        run = agreement.agree_on("the start of a run", secrets.randbits(62))[0]
        watch = start_watch(trainer, run, self.on_one_machine, self._all_failed, until)
        stops = Stops(trainer, agreement, until)
        lockstep = Lockstep(trainer, agreement, stops, self._empty_batches, self.allow_skipped_batches, until)
        until.enter_context(overriding(self, _agreement=agreement, _watch=watch, _lockstep=lockstep))
        Logs(trainer, agreement, ranks_of(self), until)
        guard_metrics(agreement, self.agree_on, until)
        allow_uneven_evaluation(trainer, agreement, stops, until)
        agreement.handlers[RequestKind.EVALUATION_STEP] = self._serve_all_gathers
        save_on_exception_only(self._all_failed, trainer, until)

    # Collectives

    def agree_on(self, call: str, *values: int, detail: str = "") -> list[int] | None:
        if self._lockstep is not None and self._lockstep.in_step:  # the batch's own rank agreement has to do
            return None
        agreement, trainer = self._agreement or self.agreement(), self._trainer
        if agreement is None:
            return None
        if trainer is not None and trainer.interrupted and not self._all_failed():
            raise RuntimeError(f"{call} needs all ranks, and they did not fail together. Resume from a checkpoint.")
        evaluating = trainer is not None and (trainer.evaluating or trainer.sanity_checking or trainer.predicting)
        advice = PADDING_ADVICE if evaluating and not self.pad_evaluation else ""
        return agreement.agree_on(call, *values, detail=detail, advice=advice)

    def barrier(self, name: str | None = None) -> None:
        met = self.agree_on("`barrier`", detail=f" ({name})" if name else "")
        if met is None or self.root_device.type != "cpu":
            super().barrier(name)

    def broadcast(self, obj: T, src: int = 0) -> T:
        # Lightning's timers broadcast a bool for each batch, which the rank agreement can carry.
        is_flag = self.global_rank == src and isinstance(obj, bool)
        met: Any = self.agree_on("`broadcast`", is_flag, is_flag and bool(obj))
        return met[1] == 1 if met and met[0] else super().broadcast(obj, src)

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        met = self.agree_on("a callback's decision", bool(decision), not decision)
        if met is None:
            return super().reduce_boolean_decision(decision, all)
        return not met[1] if all else bool(met[0])

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Tensor:
        if group is None and isinstance(tensor, Tensor):
            self.agree_on(f"`reduce` of {_outline(tensor)}")
        return super().reduce(tensor, group, reduce_op)

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        if group in (None, dist.group.WORLD):
            self.agree_on(f"`all_gather` of {_outline(tensor)}")
        return super().all_gather(tensor, group, sync_grads)

    # Steps that ranks do not take alike

    def setup(self, trainer: Trainer) -> None:
        super().setup(trainer)
        if self.allow_skipped_batches and internals.layer_sync(self) is not None and trainer.training:
            for layer in self._norms():
                self.until_teardown.enter_context(layer.register_forward_pre_hook(self._reach_norm))

    def _norms(self) -> list[_BatchNorm]:
        return [layer for layer in self.engine.module.modules() if isinstance(layer, _BatchNorm)]

    def _reach_norm(self, *_: Any) -> None:
        self._norm_awaited = False

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        self._norm_awaited = self.allow_skipped_batches and internals.layer_sync(self) is not None

    def keeps_batch(self, has_loss: bool) -> bool:
        if self._agreement is None:
            return has_loss
        if not self.allow_skipped_batches:
            if not has_loss:
                raise skipped_batch_error(f"`training_step` returned None on rank {self.global_rank}")
            return True
        if not has_loss and (
            self.engine.awaits_forward or (self._norm_awaited and any(layer.training for layer in self._norms()))
        ):
            raise RuntimeError(
                f"`training_step` returned None on rank {self.global_rank} before it called the model, in which the "
                "other ranks wait for this one. With sharded weights, or with sync_batchnorm, "
                "allow_skipped_batches=True needs the forward pass: run it, and then return None."
            )
        return not self._agreement.agree_on("the end of `training_step`", not has_loss)[0]

    @contextmanager
    def evaluation_step(self) -> Iterator[None]:
        if self._agreement is not None and self.engine.evaluates_together:
            self._agreement.request(RequestKind.EVALUATION_STEP, LAST_TURN)
        with super().evaluation_step():
            yield

    def _serve_all_gathers(self, request: Request) -> None:
        if not request.mine:  # this rank is out of batches
            with self.engine.evaluation_step():
                pass

    def on_train_end(self) -> None:
        self.agree_on("the end of training")
        super().on_train_end()

    # Failures

    def _all_failed(self) -> bool:
        assert self._trainer is not None
        if self._failed_together is None:
            self._failed_together = self._trainer.received_sigterm or ranks_of(self).all_failed()
        return self._failed_together

    def on_exception(self, exception: BaseException) -> None:
        """Not `DDPStrategy`'s, which would rewrite some errors to recommend its own settings."""
        if self._watch is None or self._trainer is None or self._trainer.received_sigterm:
            return
        if cause := self._watch.report(exception, hook_of(exception)):
            getattr(exception, "add_note", warnings.warn)(cause)


def _outline(tensor: Tensor) -> str:
    return f"a {tensor.dtype} tensor of shape {tuple(tensor.shape)}"
