"""Running the parts of a batch on replicas, and bringing their gradients home.

One thread starts the parts in turn, forward and backward, and the devices work side by side on what it has queued. So
autocast, grad mode and the order of random numbers need no carrying over, and activation checkpointing finds the right
replica in place. A copy between devices waits for both, so all copies are made before the first part or after the last.
"""

import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics import Metric, MetricCollection

from stoke_lightning.distributed.ranks import Ranks
from stoke_lightning.distributed.weighting import KEY, checked_weight, muted_unless, weighted_mean
from stoke_lightning.engines.base import Engine
from stoke_lightning.engines.dp.batches import join, split
from stoke_lightning.engines.dp.replica import Replica


@dataclass
class Part:
    rows: int
    replica: Replica
    output: Any


class DataParallelEngine(Engine):
    wrap_order = ("cast", "model", "optimizer")

    def __init__(self, ranks: Ranks, devices: Sequence[torch.device]) -> None:
        super().__init__(ranks)
        self.devices = devices
        self._warned_of: set[str] = set()

    def wrap_model(self) -> None:
        for name, module in self.module.named_modules() if len(self.devices) > 1 else ():
            if isinstance(module, torch.jit.ScriptModule) and module.state_dict():
                raise ValueError(
                    f"strategy='stoke_dp' cannot replicate {name!r}, whose weights TorchScript holds. Use the module "
                    "that it was made from, or strategy='stoke_ddp'."
                )

    def _replicated(self) -> list[nn.Module]:
        """All parts update the same metrics."""
        modules = list(self.module.modules())
        whole = (Metric, MetricCollection, torch.jit.ScriptModule)
        shared = {id(inner) for module in modules if isinstance(module, whole) for inner in module.modules()}
        return [module for module in modules if id(module) not in shared]

    def run(
        self,
        step: Callable[[Any], Any],
        batch: Any,
        sizes: Sequence[int],
        around: Callable[[int, int, torch.device], AbstractContextManager[None]],
    ) -> list[Part]:
        """Call `step` with each part of the batch. The first runs on the module itself."""
        home, modules = self.devices[0], self._replicated()
        batches = split(batch, sizes, self.devices)
        # Anew for each batch, since a write to the weights through `.data` leaves no trace.
        replicas = [Replica(modules if index else [], home, self.devices[index]) for index in range(len(sizes))]
        parts = []
        for index, (rows, replica) in enumerate(zip(sizes, replicas, strict=True)):
            with replica.in_place(), around(index, rows, replica.device):
                parts.append(Part(rows, replica, step(batches[index])))
        if lost := {name for replica in replicas for name in replica.lost_attributes()} - self._warned_of:
            self._warned_of |= lost
            warnings.warn(
                f"The step sets the attributes {sorted(lost)}, and strategy='stoke_dp' keeps only the values from the "
                "first part of each batch. To collect over all parts, use a list or a torchmetrics metric.",
                stacklevel=2,
            )
        return parts

    def join(self, parts: Sequence[Part], step: str) -> Any:
        sizes = [part.rows for part in parts]
        return join([part.output for part in parts], sizes, sizes, self.devices[0], f"{step}(...)")

    def join_training(self, parts: Sequence[Part]) -> Any:
        """The result of a training step for the whole batch. Backward on its loss reaches every part."""
        results = [dict(p.output) if isinstance(p.output, Mapping) else {"loss": p.output} for p in parts]
        if not all(isinstance(result.get("loss"), Tensor) for result in results):
            return self.join(parts, "training_step")  # Lightning says what it expects
        if len({KEY in result for result in results}) > 1:
            raise ValueError(f"`training_step` must return {KEY} for every part of a batch, or never.")
        home, sizes, weighted = self.devices[0], [part.rows for part in parts], KEY in results[0]
        losses = [result.pop("loss") for result in results]
        if shapes := [tuple(loss.shape) for loss in losses if loss.numel() != 1]:
            raise ValueError(f"`training_step` must return one number as its loss, and gave the shape {shapes[0]}.")
        weights = [result.pop(KEY) for result in results] if weighted else sizes
        # A part of weight 0 may have a loss of 0 / 0, whose backward gives NaN.
        counts = [
            checked_weight(weight, part.replica.device, torch.float32) > 0 if _may_be_zero(weight) else None
            for weight, part in zip(weights, parts, strict=True)
        ]
        anchor = torch.empty(0, device=home, requires_grad=any(loss.requires_grad for loss in losses))
        linked = _Losses.apply(anchor, self.module, [part.replica for part in parts], losses, counts)
        loss = weighted_mean(linked, weights, home)
        if not isinstance(parts[0].output, Mapping):
            return loss
        joined = {"loss": loss, **join(results, sizes, weights, home, "training_step(...)")}
        if weighted:
            joined[KEY] = sum(w.to(home) if isinstance(w, Tensor) and not w.is_cpu else w for w in weights)
        return joined


def _may_be_zero(weight: Any) -> bool:
    return isinstance(weight, Tensor) or weight == 0


class _Losses(torch.autograd.Function):
    """The parts' losses on the first device. Its backward runs that of each part, with the part's replica in place."""

    @staticmethod
    def forward(
        ctx: Any, anchor: Tensor, module: nn.Module, replicas: list[Replica], losses: list[Tensor], counts: list[Any]
    ) -> tuple[Tensor, ...]:
        ctx.module, ctx.parts = module, list(zip(replicas, losses, counts, strict=True))
        return tuple(loss.detach().reshape(()).to(anchor.device, copy=True) for loss in losses)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("strategy='stoke_dp' cannot run `backward(create_graph=True)`. Use 'stoke_single'.")
        parts, keep = ctx.parts, torch._C._autograd._get_current_graph_task_keep_graph()
        if not keep:
            del ctx.parts  # the loss outlives the step, and must not hold the replicas
        near = [grad.to(loss.device).view_as(loss) for grad, (_, loss, _) in zip(grads, parts, strict=True)]
        for grad, (replica, loss, counts) in zip(near, parts, strict=True):
            if loss.requires_grad:
                with replica.in_place(), muted_unless(counts, ctx.module.parameters()):
                    loss.backward(grad, retain_graph=keep)
        for replica, _, _ in parts:
            replica.hand_over_gradients()
            if not keep:
                replica.free_weights()
        return (None,) * 5
