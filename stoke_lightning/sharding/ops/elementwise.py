"""Operations that run on each rank's shards, with no communication."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from stoke_lightning.sharding.ops.calls import Call, is_number
from stoke_lightning.sharding.values import Content
from stoke_lightning.sharding.views import View, make_view

_COPIES = ("clone", "_to_copy", "copy")
# torch does not tag these as pointwise.
_UNTAGGED = (
    *_COPIES,
    *("fill", "zero", "masked_fill", "rsub", "empty_like", "zeros_like", "ones_like", "full_like"),
    *("_fused_adam", "_fused_adamw", "_fused_sgd"),
)
_ALLOWED_OPTIONS = {
    "memory_format": (None, torch.preserve_format, torch.contiguous_format),
    "layout": (None, torch.strided),
    "pin_memory": (None, False),
}


@cache
def base_name(op: Any) -> str:
    """The same for the in-place and `_foreach` forms of an operator."""
    name: str = op.overloadpacket.__name__
    return name.removeprefix("_foreach_").removesuffix("_")


@cache
def is_elementwise(op: Any) -> bool:
    if op.namespace != "aten" or torch.Tag.nondeterministic_seeded in op.tags or len(op._schema.returns) > 1:
        return False
    packet = getattr(torch.ops.aten, base_name(op), None)
    forms = [] if packet is None else [getattr(packet, overload) for overload in packet.overloads()]
    # `max` and `min` have pointwise forms too.
    tagged = [op] if base_name(op) in ("max", "min", "where") else [op, *forms]
    return base_name(op) in _UNTAGGED or any(torch.Tag.pointwise in form.tags for form in tagged)


def on_shards(call: Call) -> Any:
    """NotImplemented where the result could not be sharded, or could not be trusted to be the same on all ranks."""
    first = call.written[0] if call.written else call.views[0]
    if not isinstance(first, View):
        return NotImplemented
    ledger, layout, device = first.value.ledger, first.value.layout, call.kwargs.get("device") or first.device

    def lines_up(tensor: Tensor) -> bool:
        if not isinstance(tensor, View) or tensor.value.lost is not None:
            return False
        return tensor.value.layout == layout and tensor.shape == first.shape and tensor.covers

    others = [tensor for tensor in call.tensors if not (lines_up(tensor) or is_number(tensor))]
    if (
        not all(map(lines_up, call.written or call.views))
        or not all(_broadcasts(tensor.shape, first.shape) for tensor in others)
        or any(call.kwargs.get(name) not in allowed for name, allowed in _ALLOWED_OPTIONS.items())
        or (device != first.device and not ledger.closed)
        or not (ledger.lockstep or ledger.closed or _can_be_named(call, first, others))
    ):
        return NotImplemented
    home = device if ledger.closed else first.value.local.device

    def shard_of(tensor: Tensor) -> Tensor:
        if lines_up(tensor):
            return tensor.value.local.to(home)  # type: ignore[attr-defined]
        whole = tensor.whole() if isinstance(tensor, View) else tensor
        if whole.ndim:
            whole = layout.take(whole.expand(first.shape)) if whole.numel() > 1 else whole.reshape(1)
        return whole if is_number(whole) else whole.to(home)

    call.kwargs = {name: value for name, value in call.kwargs.items() if name not in (*_ALLOWED_OPTIONS, "device")}
    shards = {id(tensor): shard_of(tensor) for tensor in others}  # first, as it may communicate

    def operand(tensor: Tensor) -> Tensor:
        return shards[id(tensor)] if id(tensor) in shards else shard_of(tensor)

    if call.written:
        return _write(call, operand, others)

    def sharded(local: Tensor) -> View:
        content = first.value.content
        if not (ledger.lockstep or (base_name(call.op) in _COPIES and local.dtype == first.dtype)):
            content = Content((call.key(), 0), layout, local.dtype, call.recipe())
        value = ledger.derive(local, content)
        value.depth = 1 + max(view.value.depth for view in call.views)
        value.owner, value.parameter = first.value.owner, first.value.parameter
        result = make_view(value, first.shape, device)
        result.show(value)
        return result

    return call.run(operand, sharded)


def _broadcasts(shape: torch.Size, to: torch.Size) -> bool:
    return len(shape) <= len(to) and all(size in (1, its) for size, its in zip(shape[::-1], to[::-1], strict=False))


def _can_be_named(call: Call, first: View, others: list[Tensor]) -> bool:
    """Whether the result can have one name on all ranks. Plain operands may differ by rank, except in a write."""
    if call.written:
        return all(value.shared for value in call.written_values) or (not others and len(call.written) == 1)
    # A result within backward, or one that may be a loss, differs between ranks.
    is_loss = first.numel() == 1 and torch.is_grad_enabled() and any(tensor.requires_grad for tensor in call.tensors)
    return not others and not is_loss and torch._C._current_graph_task_id() == -1


def copied_content(call: Call) -> Content | None:
    """The source's content, if the call copies one sharded tensor exactly into another."""
    if base_name(call.op) != "copy" or len(call.views) != 2 or not all(view.covers for view in call.views):
        return None
    target, source = ((view.shape, view.dtype, view.value.layout) for view in call.views)
    return call.views[1].value.content if target == source and source[2].spans else None


def _write(call: Call, shard_of: Any, others: list[Tensor]) -> Any:
    values = call.written_values
    ledger, layout = values[0].ledger, values[0].layout
    for value in values:
        ledger.before_overwriting(value)
    if any(view.value.layout != layout for view in call.views if not any(view is other for other in others)):
        return NotImplemented  # a rank agreement has just unsharded an operand that only some ranks have
    key, recipe, source = 0, None, None
    if not ledger.lockstep:
        key, recipe, source = call.key(), None if values[0].shared else call.recipe(), copied_content(call)
    result = call.run(shard_of)
    depth = 1 + max(view.value.depth for view in call.views)
    for index, value in enumerate(values):
        ledger.overwrite(value, key + index, recipe, source=source)
        value.depth = depth if value.recipe is not None else 0
        if value.copy is not None:
            value.copy.note_write(in_copy=False)
    return result
