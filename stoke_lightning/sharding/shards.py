"""The shard view: what this rank holds of each parameter. Features use it, and so work under every engine."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from stoke_lightning.distributed.ranks import Ranks
from stoke_lightning.modules.casting import CastModule, with_edits
from stoke_lightning.modules.unrounded import plain
from stoke_lightning.sharding.layout import Layout, Span
from stoke_lightning.sharding.ledger import Ledger
from stoke_lightning.sharding.tensor import ShardedParameter, ShardedTensor
from stoke_lightning.sharding.views import make_view, set_geometry


@dataclass(eq=False)
class Shard:
    """One parameter as this rank holds it. Tied parameters are one shard, under their first name."""

    name: str
    shape: torch.Size
    # The type of the parameter in the plain module and in checkpoints.
    dtype: torch.dtype
    # The user's parameter, by which optimizers know it. Where weights are sharded it acts as the whole one.
    param: nn.Parameter
    # What forward uses, or this rank's part of it if the engine shards tensors.
    weight: Tensor
    # The part that the optimizer updates here: `weight` itself, a more precise copy, or None if no part is held.
    master: Tensor | None
    # How the master is sharded over ranks.
    layout: Layout
    # The type that the master passes through on its way to `weight`, if narrower than the weight's own.
    rounding: torch.dtype | None = None
    # Whether the parameter has required a gradient at any time in this run.
    trains: bool = False
    # Whether the parameter temporarily holds quantized values, which must not be taken for a user's edit.
    compressed: bool = False

    @property
    def spans(self) -> tuple[Span, ...]:
        """Empty when every rank holds the whole."""
        return self.layout.spans

    @property
    def offset(self) -> int:
        return self.layout.start

    @property
    def has_own_master(self) -> bool:
        return self.master is not None and self.master is not self.weight

    @property
    def state_device(self) -> torch.device:
        """The device of the optimizer state. For a frozen parameter it is the weight's: the master may be offloaded."""
        return (self.master if self.trains and self.master is not None else self.weight).device

    @property
    def is_sharded(self) -> bool:
        """Whether the parameter itself is sharded, and not only its master."""
        return isinstance(self.param, ShardedTensor)

    @property
    def held(self) -> Tensor:
        """This rank's plain data of the parameter: its shard if it is sharded, else all of it."""
        return (self.weight if self.is_sharded else self.param).data

    @property
    def grad(self) -> Tensor | None:
        """This rank's plain data of `param.grad`, or None. The shard of a sharded one has the master's shape."""
        grad = self.param.grad
        if not isinstance(grad, ShardedTensor):
            return grad
        local = grad.value.local
        if self.master is None:
            return None
        return local if local.shape == self.master.shape else local.view(self.master.shape)

    def put_reduced_grad(self, ledger: Ledger, local: Tensor) -> None:
        """Give the parameter a gradient that acts as the whole one, of any type. Every rank must call it."""
        value = ledger.hold(self.layout, local if local.ndim == 1 else local.reshape(-1))
        put_back_grad(self.param, make_view(value, self.shape))

    def cast_grad(self, dtype: torch.dtype) -> None:
        grad = self.param.grad
        if isinstance(grad, ShardedTensor) and grad.dtype != dtype:
            self.put_reduced_grad(grad.value.ledger, grad.value.local.to(dtype))
        elif grad is not None and grad.dtype != dtype:
            put_grad(self.param, grad.to(dtype))

    def take(self, whole: Tensor) -> Tensor:
        """This rank's part of a tensor that has the parameter's shape."""
        assert self.master is not None
        return whole if self.master.shape == whole.shape else self.layout.take(whole).view(self.master.shape)


def put_grad(param: Tensor, grad: Tensor) -> None:
    """Assign a plain gradient of any shape, type and device. torch checks these on assignment only."""
    if (grad.shape, grad.dtype, grad.device) == (param.shape, param.dtype, param.device):
        param.grad = grad
    else:
        sparse = grad.new_empty(grad.shape, dtype=param.dtype) if grad.is_sparse else None
        param.grad = carrier = param.new_empty(()).expand(param.shape) if sparse is None else sparse
        carrier.data = grad


def put_back_grad(param: Tensor, grad: Tensor) -> None:
    """Assign a gradient that may be sharded, and may have the master's type rather than the parameter's."""
    if grad.dtype == param.dtype or not isinstance(grad, ShardedTensor):
        put_grad(param, grad)
        return
    set_geometry(grad, make_view(grad.value, grad.shape, grad.device, dtype=param.dtype))
    param.grad = grad  # torch checks the type on assignment only
    set_geometry(grad, make_view(grad.value, grad.shape, grad.device))


@cache
def allow_wider_gradients() -> None:
    """Let `p.grad += x` and the like replace an fp32 gradient of a half-precision weight, which torch would refuse."""

    def set_attribute(param: nn.Parameter, name: str, value: Any) -> None:
        is_other_type = name == "grad" and isinstance(value, Tensor) and value.dtype != param.dtype
        if not (is_other_type and param.grad is not None and value.dtype == param.grad.dtype):
            (object if isinstance(param, ShardedTensor) else Tensor).__setattr__(param, name, value)
        elif value is not param.grad:
            put_back_grad(param, value)

    nn.Parameter.__setattr__ = ShardedParameter.__setattr__ = set_attribute  # type: ignore[method-assign, assignment]


def gradients(shards: Iterable[Shard]) -> list[Tensor]:
    """This rank's non-empty gradients, as dense tensors that can be edited in place."""
    found = []
    for shard in shards:
        grad = shard.grad
        if grad is not None and grad.is_sparse:
            grad.data = grad.coalesce()
            grad = grad._values()
        if grad is not None and grad.numel():
            found.append(grad)
    return found


class ShardView:
    """Every shard of a module, in the module's order, which is the same on all ranks."""

    def __init__(self, shards: Iterable[Shard], ledger: Ledger, cast: CastModule, *, whole_gradients: bool) -> None:
        self.ledger = ledger
        self.ranks: Ranks = ledger.ranks
        # Whether each rank has the whole of every gradient once the reduction is finished.
        self.whole_gradients = whole_gradients
        # Whether masters are separate from the weights. Unlike `Shard.has_own_master`, it is the same on all ranks.
        self.masters = cast.has_masters
        # Whether half-precision weights have their gradients summed in fp32.
        self.sums_in_fp32 = self.masters
        self._by_param: dict[Tensor, Shard] = {shard.param: shard for shard in shards}
        self.sharded = any(shard.spans for shard in self)
        # Whether the module's own parameters are neither sharded nor cast.
        self.plain = not (self.sharded or cast.types or cast.types_in_use or self.masters)
        # `Engine.take_edits`, while the engine runs.
        self.take_edits: Callable[[], None] = lambda: None

    def __iter__(self) -> Iterator[Shard]:
        return iter(self._by_param.values())

    def __getitem__(self, param: Tensor) -> Shard:
        try:
            return self._by_param[param]
        except KeyError:
            raise ValueError(
                f"The optimizer holds a tensor of shape {tuple(param.shape)} that was not a parameter of the module "
                "when the run started, so it would be neither synchronised nor saved. Register it on the module as an "
                "`nn.Parameter` in `__init__`, `setup` or `configure_model`."
            ) from None

    def of(self, optimizer: Optimizer) -> list[Shard]:
        """The optimizer's shards, in the order of its state dict."""
        return [self[param] for group in optimizer.param_groups for param in group["params"]]

    def add_master(self, shard: Shard) -> None:
        """For a half-precision weight that was frozen so far. Every rank must call it."""
        shard.dtype, self.masters, self.sums_in_fp32, self.plain = torch.float32, True, True, False
        if shard.master is not None:
            shard.master = nn.Parameter(plain(shard.master).detach().float())

    def counts_here(self, shard: Shard) -> bool:
        """Whether a sum over ranks takes this rank's part of the shard, so that each element is taken once."""
        return shard.layout.counts_on(self.ranks.rank)

    @contextmanager
    def writing(self, call: str) -> Iterator[None]:
        """Around changes to weights, gradients or state, which other ranks may be reading. All must enter it."""
        if not self.sharded:
            yield
            return
        self.ledger.before_write(call)
        try:
            yield
        finally:
            self.ledger.after_write()

    @torch.no_grad()
    def gather(self, shard: Shard, part: Tensor | None, dtype: torch.dtype) -> Tensor:
        """All-gather a tensor that is sharded like the master. Every rank must call it."""
        if not shard.spans:
            assert part is not None
            return plain(part).detach().to(dtype)
        return shard.layout.gather(part, self.ranks, dtype).view(shard.shape)

    @torch.no_grad()
    def put_whole(self, shard: Shard, whole: Tensor) -> None:
        """Within `writing`, give a parameter a value that every rank has. `Engine.weights_changed` must follow."""
        if shard.master is not None and shard.has_own_master:
            shard.master.data.copy_(shard.take(whole))
        weight = shard.layout.take(whole) if shard.is_sharded else whole
        shard.held.copy_(weight.to(shard.rounding or weight.dtype))

    @torch.no_grad()
    def read_weights(self, shards: Iterable[Shard]) -> None:
        """Bring into the masters whatever was written to the weights since the last update."""
        self.take_edits()
        for shard in shards:
            if shard.master is not None and shard.has_own_master and not shard.compressed:
                shard.master.copy_(with_edits(shard.master, shard.weight, shard.rounding or shard.weight.dtype))

    @torch.no_grad()
    def write_weights(self, shards: Iterable[Shard]) -> None:
        """Copy this rank's masters to its weights."""
        pairs = [(s.weight, s.master) for s in shards if s.master is not None and s.has_own_master]
        if pairs:
            torch._foreach_copy_([weight for weight, _ in pairs], [master for _, master in pairs])


def is_reduced(shard: Shard, grad: Tensor | None) -> bool:
    return isinstance(grad, ShardedTensor) and grad.value.layout == shard.layout and grad.covers


def owners_of_state(optimizer: Optimizer) -> list[Optimizer]:
    """Wrappers such as Lookahead share their groups with an inner optimizer, which has state too."""
    return [optimizer, *(value for value in vars(optimizer).values() if isinstance(value, Optimizer))]
