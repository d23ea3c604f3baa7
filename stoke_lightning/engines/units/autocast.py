"""The weights of blocks under autocast, whose half-precision copies autograd would keep from forward to backward.

A block sees each fp32 matrix as an `AutocastWeight`, which notices what is done with it. The copy that autocast makes
is freed and refilled with the block. A matrix that has only ever been cast is then gathered in half precision, and
needs no copy. If something asks for its fp32 values after all, they are fetched, so the numbers are plain autocast's.
"""

import weakref
from collections.abc import Callable, Container, Iterable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import UnsupportedOperatorException
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_map_only

from stoke_lightning.distributed.ranks import Ranks
from stoke_lightning.engines.units.gathered import outside_the_compiler
from stoke_lightning.modules.casting import HALF_TYPES
from stoke_lightning.sharding.shards import Shard

# Thinner weights save little, and tables of biases go to `flex_attention`, which takes no tensor subclass.
_LEAST_THICKNESS = 64
_BASE: Any = torch._C.TensorBase
_OF_THE_PARAMETER = ("data", "grad", "requires_grad")


@dataclass
class Role:
    """What compiled code does with the matrices of one name in blocks of one class. They share their graphs.

    It is the metadata of an `AutocastWeight`, which `torch.compile` copies, compares and pickles. All roles are equal.
    """

    cast: bool = field(default=False, compare=False, repr=False)
    read_in_fp32: bool = field(default=False, compare=False, repr=False)

    def __deepcopy__(self, memo: Any) -> "Role":
        return self

    def __reduce__(self) -> Any:
        return Role, ()


@dataclass(eq=False)
class Use:
    """What the run has done with one matrix."""

    shard: Shard
    role: Role
    cast: bool = False
    read_in_fp32: bool = False
    written: bool = False
    watched: bool = True
    # The matrix as it was last gathered, and its values in the other types that were asked for.
    gathered: Tensor | None = None
    others: dict[torch.dtype, Tensor] = field(default_factory=dict)
    before_write: Tensor | None = None

    def values(self, view: Tensor, dtype: torch.dtype) -> Tensor:
        """A view of the gathered matrix, in any type. The result has a version counter of its own."""
        assert self.gathered is not None
        self.cast |= dtype != torch.float32
        self.read_in_fp32 |= dtype == torch.float32
        if self.written and dtype != torch.float32:  # backward could not make this copy again
            return self.values(view, torch.float32).to(dtype)
        if view.dtype == dtype:
            return view.data
        offset = view.storage_offset() - self.gathered.storage_offset()
        return self._filled(dtype).as_strided(view.shape, view.stride(), offset).data

    def _filled(self, dtype: torch.dtype) -> Tensor:
        assert self.gathered is not None
        if dtype not in self.others:
            with torch.inference_mode(False):
                self.others[dtype] = torch.empty_like(self.gathered, dtype=dtype)
        elif self.others[dtype].untyped_storage().nbytes():
            return self.others[dtype]
        other = self.others[dtype]
        other.untyped_storage().resize_(other.nbytes)
        return other.copy_(self.gathered if self.gathered.dtype == torch.float32 else self._fetch())

    def _fetch(self) -> Tensor:
        value = self.shard.param.value  # type: ignore[attr-defined]
        exact: Tensor = value.ledger.alone(value.content)
        return exact.view(self.shard.shape)

    def note_write(self) -> None:
        """Backward must find the half-precision values that forward has used so far, and could not make them again."""
        assert self.gathered is not None
        if not self.written:
            self.others = {dtype: other for dtype, other in self.others.items() if dtype == torch.float32}
            self.before_write = None if self.gathered.dtype == torch.float32 else self.gathered.clone()
        self.written = True

    def free(self) -> None:
        """Autograd has saved autocast's copy itself, and in place of fp32 values the weight that gave them."""
        self.others.pop(torch.float32, None)
        for other in self.others.values():
            other.untyped_storage().resize_(0)

    def refill(self) -> None:
        if self.gathered is not None and self.before_write is not None:
            self.gathered.data.copy_(self.before_write)
            self.before_write = None
        for dtype in self.others:
            self._filled(dtype)


# By storage and offset. `torch.compile` builds an `AutocastWeight` anew from its gathered tensor alone.
_USES: weakref.WeakKeyDictionary[torch.UntypedStorage, dict[int, "weakref.ref[Use]"]] = weakref.WeakKeyDictionary()


def _use_of(gathered: Tensor) -> Use | None:
    """None while `torch.compile` traces, and for values that were assigned to `.data`."""
    uses = _USES.get(gathered.untyped_storage()) if type(gathered) is Tensor else None
    return None if uses is None else uses[max(start for start in uses if start <= gathered.storage_offset())]()


class AutocastWeight(Tensor):
    """An fp32 weight, or a view of one, whose values were gathered in fp32 or in half precision."""

    gathered: Tensor
    role: Role
    # Set while it is the attribute of a module.
    param: Tensor
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, gathered: Tensor, role: Role) -> "AutocastWeight":
        if gathered.dtype == torch.float32 and type(gathered) is Tensor:  # a C++ extension may read its memory
            weight = Tensor._make_subclass(cls, gathered)
        else:
            layout = gathered.shape, gathered.stride(), gathered.storage_offset()
            weight = Tensor._make_wrapper_subclass(cls, *layout, dtype=torch.float32, device=gathered.device)
        weight.gathered, weight.role = gathered, role
        return weight

    def __repr__(self) -> str:  # type: ignore[override]
        """torch's own computes with the values, and if that raises in a trace it corrupts the dispatcher's state."""
        return f"AutocastWeight({self.gathered!r})"

    def __tensor_flatten__(self) -> tuple[list[str], Role]:
        return ["gathered"], self.role

    @staticmethod
    def __tensor_unflatten__(inner: Mapping[str, Tensor], role: Role, *_: Any) -> "AutocastWeight":
        return AutocastWeight(inner["gathered"], role)

    def _stable_hash_for_caching(self) -> str:
        """For inductor's cache on disk: all that a graph depends on. Without it torch warns."""
        inner = self.gathered
        return repr((inner.dtype, inner.device, inner.shape, inner.stride(), self.requires_grad))

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        first, kwargs = args[0], kwargs or {}
        if torch.is_inference_mode_enabled() and (result := op.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        if op.is_view and op is not torch.ops.aten.view.dtype:
            views = op(first.gathered, *args[1:], **kwargs)
            with torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext():
                views = tree_map_only(Tensor, lambda view: cls(view, first.role), views)
            return return_and_correct_aliasing(op, args, kwargs, views)
        if torch.Tag.inplace_view in op.tags and isinstance(first, cls):
            first.gathered = op(first.gathered.detach(), *args[1:], **kwargs)
            return return_and_correct_aliasing(op, args, kwargs, first)
        if op is torch.ops.aten._to_copy.default and kwargs.keys() == {"dtype"} and kwargs["dtype"] in HALF_TYPES:
            return first.in_type(kwargs["dtype"], op)
        for index, formal in enumerate(op._schema.arguments):
            if formal.is_write:
                tree_map_only(cls, cls.note_write, args[index] if index < len(args) else kwargs.get(formal.name))
        args, kwargs = tree_map_only(cls, lambda weight: weight.in_type(torch.float32, op), (args, kwargs))
        return op(*args, **kwargs)

    def note_write(self) -> None:
        if use := _use_of(self.gathered):
            use.note_write()

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _OF_THE_PARAMETER and "param" in vars(self):
            setattr(self.param, name, value)
            return
        if name == "data":
            value = value if isinstance(value, AutocastWeight) else AutocastWeight(value.detach(), Role())
            self.gathered = value.gathered
        super().__setattr__(name, value)

    def _shown_data(self) -> Tensor:
        """A write to it must leave a trace."""
        return self.param.data if "param" in vars(self) and outside_the_compiler() else self.detach()

    def _shown_grad(self) -> Any:
        return self.param.grad if "param" in vars(self) and outside_the_compiler() else _BASE.grad.__get__(self)

    data: Any = property(_shown_data, _BASE.data.__set__)
    grad: Any = property(_shown_grad, _BASE.grad.__set__)

    def in_type(self, dtype: torch.dtype, op: Any = None) -> Tensor:
        if use := _use_of(self.gathered):
            return use.values(self.gathered, dtype)
        self.role.cast |= dtype != torch.float32
        self.role.read_in_fp32 |= dtype == torch.float32
        if self.gathered.dtype not in (dtype, torch.float32):
            raise UnsupportedOperatorException(op)  # `torch.compile` then leaves that operation to run as it is
        return self.gathered.to(dtype).view(self.shape)

    def set_(self, *args: Any, **kwargs: Any) -> Tensor:
        """`torch.compile` calls it on its stand-in, on seeing that the weight shares its memory with `gathered`."""
        if _use_of(self.gathered):
            self.data = args[0]
        return self


def _own_cast(method: Callable[..., Any]) -> Callable[..., Any]:
    """The user may keep or change the result of a cast of their own, so it is not the copy that the block frees."""

    def cast(weight: AutocastWeight, *args: Any, **kwargs: Any) -> Any:
        result = method(weight, *args, **kwargs)
        return result.clone() if isinstance(result, Tensor) and result.dtype in HALF_TYPES else result

    return cast


def _on_values(method: Callable[..., Any]) -> Callable[..., Any]:
    """For the methods that reach past the dispatcher."""
    return torch.compiler.disable(
        lambda weight, *args, **kwargs: method(weight.in_type(torch.float32), *args, **kwargs)
    )


for _name in ("to", "half", "bfloat16", "type", "type_as"):
    setattr(AutocastWeight, _name, _own_cast(getattr(Tensor, _name)))
for _name in ("data_ptr", "numpy", "tolist", "__deepcopy__", "__reduce_ex__"):
    setattr(AutocastWeight, _name, _on_values(getattr(Tensor, _name)))


def as_gathered(weight: Tensor) -> Tensor:
    """With the changes that were made to it."""
    if not isinstance(weight, AutocastWeight):
        return weight
    use = _use_of(weight.gathered)
    return use.values(weight.gathered, torch.float32) if use and use.written else weight.gathered


class Autocast:
    """For all blocks of one module."""

    def __init__(self) -> None:
        self._uses: dict[Tensor, Use] = {}
        self._roles: dict[tuple[type, str], Role] = {}
        self._types: set[torch.dtype] = set()

    def watch(self, shard: Shard, owners: Iterable[nn.Module], role: tuple[type, str]) -> None:
        """cuDNN reads the memory of an RNN's weights."""
        thickness = shard.shape.numel() // max((*shard.shape, 1))
        is_matrix = thickness >= _LEAST_THICKNESS and shard.param.dtype == torch.float32
        if is_matrix and not any(isinstance(owner, nn.RNNBase) for owner in owners):
            self._uses[shard.param] = Use(shard, self._roles.setdefault(role, Role()))

    def show(self, param: Tensor, gathered: Tensor) -> Tensor:
        """A gathered weight as its block sees it."""
        if (use := self._uses.get(param)) is None or not use.watched:
            return gathered
        if torch.is_autocast_enabled(gathered.device.type):
            self._types.add(torch.get_autocast_dtype(gathered.device.type))
        elif gathered.dtype == torch.float32:
            return gathered
        use.gathered, use.before_write = gathered, None
        use.others.pop(gathered.dtype, None)
        _USES.setdefault(gathered.untyped_storage(), {})[int(gathered.storage_offset())] = weakref.ref(use)
        return AutocastWeight(gathered, use.role)

    def forget(self) -> None:
        self._uses = {}

    def uses(self, params: Iterable[Tensor]) -> list[Use]:
        return [self._uses[param] for param in params if param in self._uses]

    def agree(self, ranks: Ranks, in_use: Container[Tensor]) -> dict[Tensor, torch.dtype]:
        """Between steps, pool what the ranks have seen. Returns the type in which to gather each matrix from now on.

        It leaves out those that are `in_use` on some rank: backward will refill the storage that their graph has saved.
        """
        uses = list(self._uses.values())
        flags = [dtype in self._types for dtype in HALF_TYPES]
        for use in uses:
            flags += use.cast or use.role.cast, use.read_in_fp32 or use.role.read_in_fp32, use.shard.param in in_use
        seen = ranks.any(flags)
        types = [dtype for dtype, is_seen in zip(HALF_TYPES, seen, strict=False) if is_seen]
        chosen: dict[Tensor, torch.dtype] = {}
        for use, cast, read, is_in_use in zip(uses, seen[2::3], seen[3::3], seen[4::3], strict=True):
            if not is_in_use:
                use.watched = not use.written and (cast or not read)
                chosen[use.shard.param] = types[0] if len(types) == 1 and cast and not read else torch.float32
        return chosen
