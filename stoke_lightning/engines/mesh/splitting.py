"""Splitting the blocks of a running module: when a call is split, and the errors for one that cannot be."""

from collections.abc import Callable, Collection
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn

from stoke_lightning.distributed.mesh import Mesh
from stoke_lightning.engines.mesh.attention import is_split_call
from stoke_lightning.engines.mesh.block import SplitBlock
from stoke_lightning.engines.mesh.collectives import Exchange, Share, Split, depends_on_a_part
from stoke_lightning.engines.mesh.plan import Plan
from stoke_lightning.engines.mesh.randomness import generator_digest
from stoke_lightning.engines.mesh.sequence import Arguments, Cuts, positional_names
from stoke_lightning.engines.mesh.trial import Trial, Verdict
from stoke_lightning.engines.units.recomputing import is_cache
from stoke_lightning.engines.units.unit import Unit
from stoke_lightning.modules.forwards import replace_forward

_TENSOR_ADVICE = (
    " With tensor_plan, 'column' layers must lead to 'row' layers, and the code between must work on any number of "
    "heads or features, as `view(batch, length, -1, head_dim)` does. Fused projections of one size are 'column:3'. "
    "'column_gather' and 'row_split' are right with any code."
)
_CONTEXT_ADVICE = (
    " With context_parallel, positions may meet only in `scaled_dot_product_attention` or `nn.MultiheadAttention`. A "
    "block must take rotary tables as arguments of the sequence's length, and a mask under a name with 'mask' in it."
)


@dataclass(frozen=True)
class Splitting:
    mesh: Mesh
    plan: Plan
    # The blocks whose activations are computed again in backward.
    recomputed: Collection[nn.Module] = ()


class SplitCalls:
    """Of one block."""

    def __init__(self, block: nn.Module, unit: Unit, splitting: Splitting, device: torch.device) -> None:
        self._block, self._unit, self._splitting, self._device = block, unit, splitting, device
        self._split = SplitBlock(splitting.mesh, device, unit.slices, recomputes=block in splitting.recomputed)
        self._positional = positional_names(block)
        self._verdicts: dict[tuple[Any, ...], Verdict] = {}
        # The caches in which it has left only this rank's keys and values.
        self._filled: WeakSet[Any] = WeakSet()
        # A digest of the random states from which it has drawn.
        self.drawn_from = 0

    def install(self, until: ExitStack) -> None:
        styles = self._splitting.plan.styles
        self._split.slice_layers({layer: styles[layer] for layer in self._block.modules() if layer in styles}, until)
        replace_forward(self._block, self._forward, until)

    @property
    def has_attention(self) -> bool | None:
        """None before its first split call."""
        return any(verdict.cuts for verdict in self._verdicts.values()) if self._verdicts else None

    def _forward(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        unit, is_first_pass = self._unit, torch._C._current_graph_task_id() == -1
        caches = [value for value in (*args, *kwargs.values()) if is_cache(value)] if is_first_pass else []
        if any(cache in self._filled for cache in caches):
            raise RuntimeError(
                f"The block {unit.name!r} got a cache from a call with gradients, in which each rank kept only its "
                "part of the keys and values. Fill the cache under `torch.no_grad()`, and use it there."
            )
        if not (unit.is_open and is_split_call()):
            return self._split.on_parts(original, None)(*args, **kwargs)
        self._filled.update(caches)
        arguments = Arguments(self._positional, args, kwargs)
        cuts, before = self._cuts_for(arguments), generator_digest(self._device)
        output = self._split.call(original, arguments, cuts)
        self._note_draws(before)
        return output

    @torch.compiler.disable
    def _note_draws(self, before: int) -> None:
        if generator_digest(self._device) != before:
            self.drawn_from = hash((self.drawn_from, before))

    @torch.compiler.disable
    def _cuts_for(self, arguments: Arguments) -> Cuts | None:
        verdict, mesh = self._verdicts.get(kind := (self._block.training, *arguments.kind)), self._splitting.mesh
        if verdict is None or not verdict.is_final:
            try:
                verdict = Trial(self._block, self._splitting.plan, mesh, self._device).run(arguments)
            except Exception as error:  # the block's own code may raise anything on a part
                advice = _TENSOR_ADVICE * (mesh.tensor.size > 1) + _CONTEXT_ADVICE * (mesh.context.size > 1)
                raise ValueError(
                    f"The block {self._unit.name!r} cannot be split with tensor_parallel={mesh.tensor.size} and "
                    f"context_parallel={mesh.context.size}. {str(error).rstrip('.')}.{advice}"
                ) from error
            self._verdicts[kind] = verdict
            assert self._unit.split is not None
            self._unit.split.partial |= verdict.partial
        return verdict.cuts


def refuse_idle_context(calls: Collection[SplitCalls], size: int) -> None:
    """Once the first forward pass is over."""
    if size > 1 and {each.has_attention for each in calls} - {None} == {False}:
        raise ValueError(
            f"context_parallel={size} would split nothing: no block calls `scaled_dot_product_attention` or "
            "`nn.MultiheadAttention`. Give a transformers model attn_implementation='sdpa'."
        )


def refuse_partial_loss(loss: Tensor, mesh: Mesh) -> None:
    """The trial sees only what a block returns. A hook or an attribute may hand out more."""
    # On the context's axis `Share` also gives a block its whole arguments, which it may return.
    for setting, parts, axis, starts, opaque in (
        ("context_parallel", "positions", mesh.context, (Split, Exchange), ()),
        (
            "tensor_parallel",
            "features",
            mesh.tensor,
            (Split, Share),
            ("CompiledFunctionBackward", "CheckpointFunctionBackward"),
        ),
    ):
        if axis.size > 1 and depends_on_a_part(loss, axis, starts, opaque):
            raise ValueError(
                f"The loss uses a tensor from within a block, of which {setting}={axis.size} gives each rank only some "
                f"{parts}. Have the block return the activations, and compute that term from them, or train without "
                f"{setting}. The experts of a transformers model hand out such tensors with output_router_logits=True."
            )
