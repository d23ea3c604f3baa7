"""One training step on tensors that have no memory, noting when each would be made and freed."""

import weakref
from bisect import bisect_right
from collections.abc import Callable, Collection
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor, unset_fake_temporarily
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from stoke_lightning.engines.mesh.plan import Plan
from stoke_lightning.engines.units.recomputing import checkpointed
from stoke_lightning.utils.overrides import overriding

# Where a tensor is made: what no mesh splits, what the context splits, and what the tensor ranks split too.
OUTSIDE, BLOCK, SLICED = "outside", "block", "sliced"
GRADIENT, CAST = "gradient", "cast"
_CHEAP_BYTES = 2**26


@dataclass
class Allocation:
    nbytes: int
    kind: str
    # Of a gradient, or of autocast's copy of a weight.
    param: Tensor | None = None


@dataclass
class Trace:
    # Each allocation with +1 and, if it is freed, with -1.
    events: list[tuple[Allocation, int]] = field(default_factory=list)
    # The bytes of each block's input, and of the tensors that tensor and context ranks would exchange in forward.
    inputs: list[int] = field(default_factory=list)
    reduced: int = 0
    attended: int = 0
    # The heads of each attention.
    heads: set[int] = field(default_factory=set)


def _with_values_if_cheap(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Integers and masks that come from the batch alone keep their values, since a model may branch on its padding."""
    if any(isinstance(each, FakeTensor) for each in tree_leaves((args, kwargs))):
        return op(*args, **kwargs)
    if not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*op.tags}:
        fake = op(*args, **kwargs)
        tensors = (each for each in tree_leaves(fake) if isinstance(each, Tensor))
        if any(each.is_floating_point() or each.nbytes > _CHEAP_BYTES for each in tensors):
            return fake
    with unset_fake_temporarily():
        return op(*args, **kwargs)


class _Tracer(TorchDispatchMode):
    def __init__(self, params: Collection[Tensor]) -> None:
        super().__init__()
        self.trace, self._params = Trace(), params
        self.live: dict[int, Allocation] = {}
        # From which autograd node on each kind holds, so that backward's tensors get that of their forward.
        self._numbers, self._kinds = [0], [OUTSIDE]

    @property
    def in_forward(self) -> bool:
        return torch._C._current_autograd_node() is None

    def enter(self, kind: str) -> None:
        self._numbers.append(torch._C._autograd._get_sequence_nr())
        self._kinds.append(kind)

    def _kind(self) -> str:
        if self.in_forward or torch.is_grad_enabled():  # the second is a checkpoint's
            return self._kinds[-1]
        return self._kinds[bisect_right(self._numbers, torch._C._current_autograd_node()._sequence_nr()) - 1]

    def _free(self, key: int) -> None:
        self.trace.events.append((self.live.pop(key), -1))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = _with_values_if_cheap(op, args, kwargs or {})
        given = {each.untyped_storage()._cdata for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)}
        for storage in (each.untyped_storage() for each in tree_leaves(result) if isinstance(each, Tensor)):
            if (key := storage._cdata) not in given and key not in self.live:
                is_cast = op is torch.ops.aten._to_copy.default and args[0] in self._params
                self.live[key] = Allocation(int(storage.nbytes()), *((CAST, args[0]) if is_cast else (self._kind(),)))
                self.trace.events.append((self.live[key], 1))
                weakref.finalize(storage, self._free, key)
        if "scaled_dot_product" in op.__name__ and self.in_forward:
            self.trace.attended += sum(each.nbytes for each in (args[0], *args[:3]))  # the result is as the queries
            self.trace.heads.add(args[0].shape[1])
        return result


def trace_step(module: nn.Module, loss_of: Callable[[], Tensor], plan: Plan, recomputes: bool) -> Trace:
    tracer = _Tracer(set(module.parameters()))

    def in_block(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if tracer.in_forward:
            tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
            tracer.trace.inputs.append(tensors[0].nbytes if tensors else 0)
        tracer.enter(BLOCK)
        try:
            return forward(*args, **kwargs)
        finally:
            tracer.enter(OUTSIDE)

    def in_layer(forward: Callable[..., Any], is_column: bool, is_closed: bool, input: Tensor) -> Tensor:
        tracer.enter(SLICED if is_column and not is_closed else BLOCK)
        output: Tensor = forward(input)
        tracer.trace.reduced += output.nbytes if tracer.in_forward and (is_closed or not is_column) else 0
        return output

    with ExitStack() as until:
        for layer, style in plan.styles.items():
            until.enter_context(overriding(layer, forward=partial(in_layer, layer.forward, *style[:2])))
        for block in plan.blocks:
            forward = partial(in_block, block.forward)
            forward = partial(checkpointed, forward) if recomputes else forward
            until.enter_context(overriding(block, forward=forward))
        with tracer:
            loss_of().backward()
    trace = replace(tracer.trace, events=[*tracer.trace.events])
    for param in (param for param in module.parameters() if param.grad is not None):
        if allocation := tracer.live.get(param.grad.untyped_storage()._cdata):  # type: ignore[union-attr]
            allocation.kind, allocation.param = GRADIENT, param
    return trace
