"""`nn.Embedding(max_norm=...)` rescales the rows that a batch uses, and each rank sees a part of the batch."""

from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from stoke_lightning.modules.hooks import ModuleHook

if TYPE_CHECKING:
    from stoke_lightning.engines.base import Engine


class MaxNorm:
    """In a training step, all ranks rescale the rows that any of them uses.

    Elsewhere ranks may make different calls, so each works on a copy, and the rows wait for the next `settle`.
    """

    def __init__(self, engine: "Engine", layer: nn.Embedding | nn.EmbeddingBag, until: ExitStack) -> None:
        self._engine, self._layer = engine, layer
        self._used = torch.zeros(layer.num_embeddings, dtype=torch.int32, device=engine.ranks.device)
        self._before: dict[str, Any] = {}
        until.enter_context(layer.register_forward_pre_hook(ModuleHook(self._enter), with_kwargs=True))
        until.enter_context(layer.register_forward_hook(ModuleHook(self._leave), prepend=True, always_call=True))

    def _enter(self, layer: Any, args: Any, kwargs: dict[str, Any]) -> None:
        if self._engine.has_full_weights:
            return
        rows: Tensor = args[0] if args else kwargs["input"]
        self._used.index_fill_(0, rows.reshape(-1).long(), 1)
        together = self._engine.in_forward and torch.is_grad_enabled()
        if together:
            self.settle()
        instead = {"max_norm": None} if together else {"weight": _differentiable_copy(layer.weight)}
        self._before = {name: vars(layer).get(name) for name in instead}
        vars(layer).update(instead)

    def _leave(self, layer: nn.Module, *_: Any) -> None:
        while self._before:
            name, value = self._before.popitem()
            vars(layer).pop(name) if value is None else vars(layer).update({name: value})

    @torch.no_grad()
    def settle(self) -> None:
        """Every rank must call it."""
        layer, limit = self._layer, self._layer.max_norm
        self._engine.mark(f"the rescaling of {layer}")
        used = self._engine.ranks.all_reduce(self._used, "max") > 0
        norms = layer.weight.norm(layer.norm_type, dim=1)
        if limit is not None:
            layer.weight.data.mul_(torch.where(used & (norms > limit), limit / (norms + 1e-7), 1)[:, None])
        self._used.zero_()


def _differentiable_copy(weight: Tensor) -> Tensor:
    return weight.repeat(1, 1)  # which is plain, where the clone of a sharded tensor is sharded


def follow_max_norms(engine: "Engine", until: ExitStack) -> list[MaxNorm]:
    layers = [layer for layer in engine.module.modules() if isinstance(layer, (nn.Embedding, nn.EmbeddingBag))]
    return [MaxNorm(engine, layer, until) for layer in layers if layer.max_norm is not None]
