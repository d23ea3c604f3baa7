"""Choosing where an operation on sharded tensors runs. The last resort, which is always right, is to gather them."""

from typing import Any

import torch
from torch import Tensor

from stoke_lightning.sharding.layout import Owned
from stoke_lightning.sharding.ops.calls import Call, map_leaves
from stoke_lightning.sharding.ops.elementwise import base_name, copied_content, is_elementwise, on_shards
from stoke_lightning.sharding.ops.owners import on_owner
from stoke_lightning.sharding.ops.reductions import is_reduction, reduce
from stoke_lightning.sharding.values import Content, Value, digest
from stoke_lightning.sharding.views import View, set_geometry, view_like

_ALIASES = (torch.ops.aten.detach.default, torch.ops.aten.alias.default)
# Operators that use only a tensor's metadata.
_BY_SHAPE = (
    *("new_empty", "new_empty_strided", "new_zeros", "new_ones", "new_full", "rand_like", "randn_like", "randint_like"),
    *("is_same_size", "is_pinned", "record_stream", "_has_same_storage_numel"),
)
_LIKES = {"new_empty": torch.empty_like, "new_zeros": torch.zeros_like, "new_ones": torch.ones_like}


def run(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if op in _ALIASES:
        return view_like(args[0].value, args[0], args[0].device)
    if torch.is_inference_mode_enabled() and (result := op.decompose(*args, **kwargs)) is not NotImplemented:
        return result
    if (op.is_view or torch.Tag.inplace_view in op.tags) and isinstance(args[0], View):
        return _view(op, args, kwargs)
    if torch.Tag.inplace_view in op.tags:  # a plain tensor takes the memory of a sharded one
        return op(*map_leaves(lambda view: view.whole().clone(), View, args), **kwargs)
    call = Call(op, args, kwargs)
    if call.views[0].value.ledger.in_background and base_name(op) not in _BY_SHAPE:
        if any(value.layout.spans for value in call.written_values):
            raise RuntimeError("Only the thread that trains may write to a sharded tensor. Write to a clone of it.")
        return call.run(lambda tensor: tensor.whole() if isinstance(tensor, View) else tensor)
    if base_name(op) in _BY_SHAPE:
        return _by_shape(call)
    if op.__name__.startswith(("_foreach_", "_fused_adam", "_fused_sgd")):
        return _for_each(call)
    return _run(call)


def _run(call: Call) -> Any:
    if not call.views:
        return call.run(lambda tensor: tensor)
    if base_name(call.op) == "lerp":  # a frozen weight may follow a rounded one, and torch wants a single type
        start, end = (operand[0] if isinstance(operand, list) else operand for operand in call.args[:2])
        if end.dtype != start.dtype:
            end = _run(Call(torch.ops.aten._to_copy.default, [end], {"dtype": start.dtype}))
            operands = [call.args[0], [end] if isinstance(call.args[1], list) else end, *call.args[2:]]
            return _run(Call(call.op, operands, call.kwargs))
    ledger = call.views[0].value.ledger
    if ledger.lockstep:
        ledger.trace.note((digest(call.op.name()), *(view.value.parameter for view in call.views)))
    for value in call.written_values:
        # Autograd is adding a local gradient to a reduced shard. Make it whole, and the step will average it again.
        if value.layout.spans and type(torch._C._current_autograd_node()).__name__ == "AccumulateGrad":
            ledger.make_whole(value, ledger.read(value).clone())
    if any(not view.value.layout.spans for view in call.views):
        return _without_whole_values(call)
    result = NotImplemented
    if all(view.value.ledger is ledger and view.value.whole_here() is None for view in call.views):
        has_owner = ledger.lockstep and any(isinstance(view.value.layout, Owned) for view in call.views)
        is_mixed = has_owner and len({view.value.layout.spans for view in call.views}) > 1
        if is_elementwise(call.op) and not is_mixed:
            result = on_shards(call)
        elif is_reduction(call.op) and not has_owner:
            result = reduce(call)
        if result is NotImplemented and ledger.lockstep:
            result = on_owner(call)
    return _on_whole_tensors(call) if result is NotImplemented else result


def _view(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    view = args[0]
    if base_name(op) in ("set", "resize", "resize_as"):
        if op is not torch.ops.aten.set_.source_Tensor:
            raise RuntimeError(
                f"`{op.overloadpacket.__name__}` cannot give a sharded tensor other memory. Use `copy_`."
            )
        view.data = args[1]
        return view
    result = op(view.outline(), *args[1:], **kwargs)
    if isinstance(result, Tensor) and (result.is_conj() or result.is_neg()):
        return op(view.whole(), *args[1:], **kwargs).clone()
    result = map_leaves(lambda outline: view_like(view.value, outline, view.device), Tensor, result)
    if op.is_view:
        return result
    set_geometry(view, result)
    return view


def _by_shape(call: Call) -> Any:
    first, name = call.args[0], base_name(call.op)
    if name in _LIKES and first.value.ledger.lockstep and tuple(call.args[1]) == first.shape:  # an optimizer's state
        return _LIKES[name](first, **call.kwargs)

    def stand_in(tensor: Tensor) -> Tensor:
        if not isinstance(tensor, View):
            return tensor
        return torch.empty((), dtype=tensor.dtype, device=tensor.device).expand(tensor.shape)

    return call.run(stand_in)


def _for_each(call: Call) -> Any:
    """One tensor at a time, so that no more than one is gathered. Norms share a collective."""
    if is_reduction(call.op) and all(view.value.whole_here() is None for view in call.views):
        result = reduce(call)
        if result is not NotImplemented:
            return result
    results: list[Tensor] = []
    for index in range(len(call.args[0])):

        def item(argument: Any, index: int = index) -> Any:
            is_listed = isinstance(argument, list) or (isinstance(argument, Tensor) and argument.ndim == 1)
            return argument[index : index + 1] if is_listed and len(argument) == len(call.args[0]) else argument

        results += _run(Call(call.op, [*map(item, call.args)], call.kwargs)) or []
    return results or None


def _without_whole_values(call: Call) -> Any:
    """Run the call again, with plain tensors in place of the operands that are no longer sharded."""

    def plain(tensor: Tensor) -> Tensor:
        return tensor.whole() if isinstance(tensor, View) and not tensor.value.layout.spans else tensor

    return call.run(plain)


def _on_whole_tensors(call: Call) -> Any:
    written = call.written_values
    for value in written:
        if value.shared:
            value.ledger.before_overwriting(value)
    key, source = (call.key(), copied_content(call)) if written else (0, None)
    wholes = {value: value.ledger.read(value) for value in dict.fromkeys(view.value for view in call.views)}
    in_place = {value for value in written if value.whole_here() is not None}
    with torch.inference_mode(False):
        wholes |= {value: wholes[value].clone() for value in written if value not in in_place}
    memory = {whole.untyped_storage()._cdata for whole in wholes.values()}

    def own(result: Tensor) -> Tensor:
        """Copy a result that aliases an operand: a few operators return a view without declaring it."""
        return (
            result.clone() if result.layout == torch.strided and result.untyped_storage()._cdata in memory else result
        )

    result = call.run(lambda tensor: tensor.within(wholes[tensor.value]) if isinstance(tensor, View) else tensor, own)
    for index, value in enumerate(value for value in written if value.layout.spans):
        if value.shared:
            _store(value, wholes[value], key + index, source, in_copy=value in in_place and value.pinned is None)
        else:
            value.ledger.make_whole(value, wholes[value])
    return result


def write_back(value: Value, whole: Tensor) -> None:
    """Write the user's edit of a gathered weight back to this rank's shard."""
    value.ledger.before_overwriting(value)
    _store(value, whole, hash(value.name), None, in_copy=True)


def _store(value: Value, whole: Tensor, key: int, source: Content | None, in_copy: bool) -> None:
    value.local.copy_(value.layout.take(whole))
    if value.pinned is not None:
        value.pinned.copy_(whole)
    value.ledger.overwrite(value, key, source=source)
    if value.copy is not None:
        value.copy.note_write(in_copy=in_copy)
