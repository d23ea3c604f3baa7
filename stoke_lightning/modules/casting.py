"""Running a module on half-precision weights for the length of a run, without losing the originals."""

import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial, update_wrapper
from itertools import chain, pairwise
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.loss import _Loss
from torchmetrics import Metric

from stoke_lightning.modules.quantized import is_quantized_layer
from stoke_lightning.modules.unread import Unread
from stoke_lightning.modules.unrounded import OneType, Unrounded, can_stay_unrounded, mark, plain, unmark

HALF_TYPES = (torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class Casting:
    """What a precision asks of the weights while a run lasts. The default leaves them alone."""

    weights: torch.dtype | None = None
    masters: bool = True
    keep_batchnorm: bool = False
    outputs: torch.dtype | None = None
    # Whether buffers and frozen weights take the weights' type too. Otherwise they keep their own.
    rounds_all: bool = False
    # The type of floating buffers, in place of either.
    buffers: torch.dtype | None = None
    # The weights that arrived in half precision and keep that type, unless `weights` is set. Those that train are fp32.
    arrived: Mapping[Tensor, torch.dtype] = field(default_factory=dict)
    # The weights that no optimizer holds. They count as frozen, also if they require a gradient.
    not_optimized: Collection[Tensor] = frozenset()

    @property
    def rounds(self) -> bool:
        """Whether forward uses a rounded copy of some weight."""
        return self.weights is not None or bool(self.widened(self.arrived))

    def widened(self, params: Iterable[Tensor]) -> dict[Tensor, torch.dtype]:
        """Those that are fp32 since they train, with the type that they arrived in."""
        return {param: self.arrived[param] for param in params if self.arrived.get(param, param.dtype) != param.dtype}


def cast_floats(data: Any, dtype: torch.dtype, only: tuple[torch.dtype, ...] | None = None) -> Any:
    """Cast the floating tensors in any nesting of collections and dataclasses, or those of the types in `only`."""

    def cast(tensor: Tensor) -> Tensor:
        wanted = tensor.is_floating_point() if only is None else tensor.dtype in only
        return plain(tensor).to(dtype) if wanted else tensor

    return apply_to_collection(data, Tensor, cast, allow_frozen=True)


def with_edits(precise: Tensor, rounded: Tensor, rounding: torch.dtype) -> Tensor:
    """`precise`, updated with the elements of its `rounded` copy that were changed since the copy was made.

    Code that clamps, prunes or averages weights in place only reaches the copy that forward uses. Values are compared
    because a write through `.data` leaves no other trace.
    """
    rounded = rounded.detach().to(precise.device)
    return torch.where(precise.to(rounding) == rounded, precise, rounded)


def refuse_overlapping_parameters(module: nn.Module, cause: str) -> None:
    """Parameters that are tied only through their memory are untied when each gets new storage."""
    extents = sorted(
        (str(param.device), param.data_ptr(), param.data_ptr() + param.nbytes, name)
        for name, param in module.named_parameters()
        if type(param) is nn.Parameter and param.layout == torch.strided and param.numel()
    )
    for (device, _, end, first), (next_device, start, _, second) in pairwise(extents):
        if device == next_device and start < end:
            raise ValueError(
                f"{first!r} and {second!r} share memory, and {cause} would untie them. Use one `nn.Parameter` in both "
                "places, or strategy='stoke_ddp' with fp32 weights."
            )


class CastModule:
    """Applies a `Casting` to a module. Parameters stay the same objects, so optimizers keep pointing at them."""

    def __init__(self, module: nn.Module, casting: Casting, *, leave_parameters: bool = False) -> None:
        # The type that each cast parameter takes. An engine that shards parameters casts them itself.
        self.types: dict[Tensor, torch.dtype] = {}
        # The same for the frozen ones that keep their type, and are rounded where forward uses them.
        self.types_in_use: dict[Tensor, torch.dtype] = {}
        # Not so the vectors of the user's own layers, which may be constants such as rotary frequencies. An engine
        # that shards parameters gathers them as they are, and marks each copy for that type.
        self.gathered_unrounded: dict[Tensor, torch.dtype] = {}
        self.has_masters = casting.masters and casting.rounds
        self._root, self._weights, self._leaves_parameters = module, casting.weights, leave_parameters
        self._boundary = _Boundary(casting.weights, casting.outputs)
        # The weights before the cast. The shard view takes them over as masters.
        self.originals: dict[Tensor, Tensor] = {}
        self._buffers: list[tuple[nn.Module, str, Tensor]] = []
        self._unrounded: list[Tensor] = []
        self._forwards: list[tuple[nn.Module, Callable[..., Any] | None]] = []
        # Losses and metrics sum over many elements, which overflows in fp16. They keep their tensors' type.
        self._precise = {inner for m in module.modules() if isinstance(m, (_Loss, Metric)) for inner in m.modules()}
        if casting.rounds:
            refuse_overlapping_parameters(module, "half-precision weights")
        if casting.weights is None:
            self.types = casting.widened(casting.arrived)
        else:
            self._choose_types(casting, casting.weights)
        for param, dtype in () if leave_parameters else self.types.items():
            self.originals[param] = param.data
            param.grad = None
            param.data = param.data.to(dtype)
        self._unrounded += () if leave_parameters else self.types_in_use
        self._mark_unrounded()
        if casting.weights is not None or casting.arrived:
            self._cast_layers()
        if casting.weights is not None or casting.outputs is not None:
            self._cast_calls(casting)

    def _choose_types(self, casting: Casting, weights: torch.dtype) -> None:
        """Also casts the buffers that are to be."""
        cast_buffers: dict[Tensor, Tensor] = {}  # a buffer that two modules share stays shared
        for module in self._root.modules():
            if module in self._precise:
                continue
            if casting.keep_batchnorm and isinstance(module, _BatchNorm):  # its weights go with its statistics
                self.types |= casting.widened(module.parameters())
                continue
            if is_quantized_layer(module):  # it casts its inputs to a type of its own
                continue
            for param in (param for param in module.parameters(recurse=False) if param.is_floating_point()):
                has_trained = param.dtype != casting.arrived.get(param, param.dtype)
                trains = param.requires_grad and param not in casting.not_optimized
                if trains or has_trained or casting.rounds_all:
                    self.types[param] = weights
                elif param.dtype != weights and (can_stay_unrounded(param) or isinstance(param, Unread)):
                    is_constant = self._leaves_parameters and param.ndim <= 1 and not _is_torchs(module)
                    (self.gathered_unrounded if is_constant else self.types_in_use)[param] = weights
            dtype = casting.buffers or (weights if casting.rounds_all or isinstance(module, _BatchNorm) else None)
            for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
                if buffer.is_floating_point() and dtype is None:  # the module itself may replace it with a cast
                    self._buffers.append((module, name, buffer.detach()))
                elif buffer.is_floating_point():
                    self._buffers.append((module, name, buffer.cpu()))
                    setattr(module, name, cast_buffers.setdefault(buffer, buffer.to(dtype)))
                    if not torch.equal(buffer.isfinite(), cast_buffers[buffer].isfinite()):
                        warnings.warn(
                            f"The buffer {name!r} of {type(module).__name__} has values that are infinite in {dtype}. "
                            "If it is not a mask, use precision='stoke_apex_o2', which leaves it in fp32.",
                            stacklevel=2,
                        )
            buffers = module.buffers(recurse=False)
            self._unrounded += [buffer for buffer in buffers if buffer.is_floating_point() and buffer.dtype != weights]

    def _mark_unrounded(self) -> None:
        self._boundary.is_mixed = bool(self._unrounded or self.gathered_unrounded)
        for tensor in self._unrounded:
            assert self._weights is not None
            mark(tensor, self._weights)

    def _unmark(self) -> None:
        """The module may have computed other buffers and attributes from them."""
        self._boundary.is_mixed = False
        modules = self._root.modules() if self._unrounded or self.gathered_unrounded else ()
        kept = [value for m in modules for value in (*m._buffers.values(), *vars(m).values())]
        self._unrounded = [*{tensor: None for tensor in (*self._unrounded, *kept) if isinstance(tensor, Unrounded)}]
        for tensor in self._unrounded:
            unmark(tensor)

    def type_in_forward(self, tensor: Tensor) -> torch.dtype:
        return self.types.get(tensor) or self.types_in_use.get(tensor) or tensor.dtype

    def _replace_forward(self, module: nn.Module, forward: Callable[..., Any]) -> None:
        self._forwards.append((module, vars(module).get("forward")))
        module.forward = forward

    def _cast_layers(self) -> None:
        for module in self._root.modules():
            name, weight = next(module.named_parameters(recurse=False), ("", None))
            if weight is not None and _is_torchs(module) and self.type_in_forward(weight) in HALF_TYPES:
                self._replace_forward(module, _LayerForward(module, name))

    def _cast_calls(self, casting: Casting) -> None:
        unrounded = {*self._unrounded, *self.gathered_unrounded}
        for module in self._root.modules():
            if getattr(module.forward, "__func__", None) is nn.Module.forward:  # a container's could not be unpickled
                continue
            tensors = [t for t in chain(module.parameters(), module.buffers()) if t.is_floating_point()]
            types = {casting.weights if t in unrounded else self.type_in_forward(t) for t in tensors}
            if module in self._precise:
                if types and casting.weights is not None and isinstance(module, _Loss):
                    self._replace_forward(module, partial(_in_full_precision, module.forward))
            elif types if casting.weights is None else casting.weights in types:
                self._replace_forward(module, _CastForward(self._boundary, module.forward))

    def has_masters_of(self, dtype: torch.dtype) -> bool:
        return self.has_masters and dtype in self.types.values()

    def original_buffers(self) -> dict[Tensor, Tensor]:
        """For each cast buffer, what it was before the cast."""
        found = ((getattr(module, name, None), original) for module, name, original in self._buffers)
        return {buffer: original for buffer, original in found if buffer is not None and buffer.dtype != original.dtype}

    def precise_buffers(self) -> dict[Tensor, Tensor]:
        """For each cast buffer, its current value in its original type."""
        return {
            buffer: with_edits(original, plain(buffer), buffer.dtype)
            if buffer.shape == original.shape
            else plain(buffer).to(original)
            for buffer, original in self.original_buffers().items()
        }

    @contextmanager
    def within_a_call(self) -> Iterator[torch.dtype | None]:
        """Around code that lies behind a module's cast, also when backward runs it again without that cast.

        Yields the type for `OneType`, if compiled code needs that.
        """
        boundary = self._boundary
        inside, boundary.inside = boundary.inside, True
        try:
            yield boundary.inputs if boundary.is_mixed else None
        finally:
            boundary.inside = inside

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Temporarily stop casting inputs and outputs, and give the buffers their original types."""
        inside, self._boundary.inside = self._boundary.inside, True
        precise = self.precise_buffers()
        rounded = {buffer: buffer.data for buffer in precise}
        for buffer, value in precise.items():
            buffer.data = value.to(buffer.device)
        self._unmark()
        try:
            yield
        finally:
            self._mark_unrounded()
            self._boundary.inside = inside
            for buffer, place in rounded.items():
                buffer.data = place.copy_(buffer)

    def undo(self) -> None:
        """Restore the buffers and the calls. The weights come back through the shard view."""
        self._unmark()
        precise = {buffer: value.to(buffer.device) for buffer, value in self.precise_buffers().items()}
        for module, name, _ in self._buffers:
            if (buffer := getattr(module, name, None)) in precise:
                setattr(module, name, precise[buffer])
        for module, forward in reversed(self._forwards):
            vars(module).pop("forward", None)
            if forward is not None:
                module.forward = forward
        self._buffers, self._forwards, self._unrounded = [], [], []


def _is_torchs(module: nn.Module) -> bool:
    return getattr(type(module).forward, "__module__", "").startswith("torch.nn.modules.")


def remove_casts(copy: nn.Module) -> None:
    """From the `forward` of a module that was copied during a run. Its children keep theirs."""
    forward = cast = vars(copy).get("forward")
    while (inner := _behind(forward)) is not None:
        forward = inner
    if forward is not cast:
        del copy.forward
        if forward != copy.forward:
            vars(copy)["forward"] = forward


def _behind(forward: Any) -> Any:
    """What one of our wrappers calls, or None. A `Forward` is copied as a `partial` with no arguments."""
    if isinstance(forward, partial) and not forward.keywords:
        return forward.args[0] if forward.func is _in_full_precision else None if forward.args else forward.func
    return forward.forward if isinstance(forward, (_CastForward, _LayerForward)) else None


def _in_full_precision(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    args, kwargs = cast_floats((args, kwargs), torch.float32, only=HALF_TYPES)
    return forward(*args, **kwargs)


@dataclass
class _Boundary:
    inputs: torch.dtype | None
    outputs: torch.dtype | None
    inside: bool = False
    # Whether some tensor keeps another type than the weights have.
    is_mixed: bool = False


class _CastForward:
    """Casts the inputs and outputs of the outermost module call.

    A training step may call `self(x)`, `self.model(x)` or `self.model.encoder(x)`, so every module that holds cast
    tensors can be the way in. The batch itself is left alone, which keeps targets and the loss in full precision.
    """

    def __init__(self, boundary: _Boundary, forward: Callable[..., Any]) -> None:
        update_wrapper(self, forward, updated=())  # some callers inspect the signature of `forward`
        self.boundary = boundary
        self.forward = forward
        self.outermost = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() and self.boundary.is_mixed and self.boundary.inputs is not None:
            with OneType(self.boundary.inputs):
                return self._call(args, kwargs)
        return self._call(args, kwargs)

    def _call(self, args: Any, kwargs: dict[str, Any]) -> Any:
        boundary = self.boundary
        # Activation checkpointing calls inner modules again during backward, and they must cast as they did before.
        if torch.compiler.is_compiling() or torch._C._current_graph_task_id() == -1:
            self.outermost = not boundary.inside
        if boundary.inside or not self.outermost:
            return self.forward(*args, **kwargs)
        if boundary.inputs is not None:
            args, kwargs = cast_floats((args, kwargs), boundary.inputs)
        boundary.inside = True
        try:
            output = self.forward(*args, **kwargs)
        finally:
            boundary.inside = False
        return output if boundary.outputs is None else cast_floats(output, boundary.outputs)


class _LayerForward:
    """Gives one of torch's layers its inputs in the type of its weights, since it would raise on others.

    An activation is wider where the model has computed something in fp32, such as an embedding of positions.
    """

    def __init__(self, layer: nn.Module, weight_name: str) -> None:
        update_wrapper(self, layer.forward, updated=())
        self.layer, self.weight_name, self.forward = layer, weight_name, layer.forward

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        weight = getattr(self.layer, self.weight_name)
        # An RNN compares the types before it calls an operation.
        if isinstance(weight, Unrounded) and not isinstance(self.layer, nn.RNNBase):
            return self.forward(*args, **kwargs)
        fits = len(args) == 1 and not kwargs and isinstance(args[0], Tensor) and args[0].dtype == weight.dtype
        if not fits and not torch.is_autocast_enabled(weight.device.type):
            args, kwargs = cast_floats((args, kwargs), weight.dtype)
        return self.forward(*args, **kwargs)
