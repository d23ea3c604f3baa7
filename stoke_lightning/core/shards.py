"""The shard view: what this rank holds of each parameter. Features are written on it, so they need no engine."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from stoke_lightning.core.casting import Casting, with_edits
from stoke_lightning.core.ranks import Ranks


class Span(NamedTuple):
    """Elements `start:stop` of a flattened parameter, and the rank that answers for them."""

    rank: int
    start: int
    stop: int


@dataclass(eq=False)
class Shard:
    """One parameter as this rank holds it. Tied parameters are one shard, under their first name."""

    name: str
    shape: torch.Size
    # The type of the parameter in the plain module and in checkpoints.
    dtype: torch.dtype
    # The user's parameter, by which optimizers know it.
    param: nn.Parameter
    # What forward uses, or this rank's piece of it if the engine cuts tensors up.
    weight: Tensor
    # The part that the optimizer updates here: `weight` itself, a more precise copy, or None if no part is held.
    master: Tensor | None
    # Where the masters lie. Empty when every rank holds the whole.
    spans: tuple[Span, ...] = ()
    # Index of the first element held here, in the flattened parameter.
    offset: int = 0
    # The type that the master passes through on its way to `weight`, if narrower than the weight's own.
    rounding: torch.dtype | None = None
    # Whether the parameter has required a gradient at any time in this run.
    trains: bool = False
    # Whether the parameter holds low-bit values for a while, which are no edit of the user's.
    compressed: bool = False

    @property
    def has_own_master(self) -> bool:
        return self.master is not None and self.master is not self.weight

    @property
    def state_device(self) -> torch.device:
        """Where the optimizer works. The master of a frozen parameter only waits on the host."""
        return (self.master if self.trains and self.master is not None else self.weight).device

    @property
    def grad(self) -> Tensor | None:
        """It lies on the user's parameter under every engine, so `zero_grad` and users' hooks reach the real one."""
        return self.param.grad

    def cast_grad(self, dtype: torch.dtype) -> None:
        if self.grad is not None and self.grad.dtype != dtype:
            put_grad(self.param, self.grad.to(dtype))

    def cut(self, whole: Tensor) -> Tensor:
        """This rank's part of a tensor that has the parameter's shape."""
        assert self.master is not None
        if self.master.shape == whole.shape:
            return whole
        return whole.reshape(-1)[self.offset : self.offset + self.master.numel()].view(self.master.shape)


def put_grad(param: Tensor, grad: Tensor) -> None:
    """Assign a gradient of any shape, type and device. torch checks these on assignment only."""
    if (grad.shape, grad.dtype, grad.device) == (param.shape, param.dtype, param.device):
        param.grad = grad
    else:
        param.grad = carrier = grad.new_empty(grad.shape, dtype=param.dtype) if grad.is_sparse else param.data
        carrier.data = grad


def even_spans(first: int, numel: int, share: int, ranks: int) -> list[Span]:
    """Each rank's part, maybe empty, of a tensor that starts at `first` in a buffer that is cut every `share`."""
    edges = [min(max(rank * share - first, 0), numel) for rank in range(ranks + 1)]
    return [Span(rank, edges[rank], edges[rank + 1]) for rank in range(ranks)]


def gradients(shards: Iterable[Shard]) -> list[Tensor]:
    """The gradients that are here, as dense tensors that can be edited in place."""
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

    def __init__(
        self, shards: Iterable[Shard], ranks: Ranks, casting: Casting, *, whole_gradients: bool, pieces: bool = False
    ) -> None:
        self.ranks = ranks
        # Whether masters are flat pieces of their parameters. Every rank then has one of each, which may be empty.
        self.pieces = pieces
        # Whether each rank has the whole of every gradient once the reduction is finished.
        self.whole_gradients = whole_gradients
        # Whether masters are apart from the weights. Unlike `Shard.has_own_master`, all ranks agree on it.
        self.masters = casting.weights is not None and casting.masters
        self._by_param: dict[Tensor, Shard] = {shard.param: shard for shard in shards}
        self.sharded = any(shard.spans for shard in self)
        # Whether the module's own parameters are whole and in their lasting type.
        self.plain = not self.sharded and casting.weights is None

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

    def counts_here(self, shard: Shard) -> bool:
        """Whether a sum over ranks takes this rank's part of the shard, so that each element is taken once."""
        if not shard.spans:
            return self.ranks.rank == 0
        return any(span.rank == self.ranks.rank for span in shard.spans)

    @torch.no_grad()
    def gather(self, shard: Shard, part: Tensor | None, dtype: torch.dtype) -> Tensor:
        """Join the ranks' parts of a tensor that is laid out like the master. Every rank must call it."""
        if not shard.spans:
            assert part is not None
            return part.detach().to(dtype)
        share = shard.spans[0].stop
        if self.ranks.size > 1 and [*shard.spans] == even_spans(0, shard.shape.numel(), share, self.ranks.size):
            assert part is not None
            if share * self.ranks.size < 2 * shard.shape.numel():
                padded = torch.zeros(share, dtype=dtype, device=self.ranks.device)
                padded[: part.numel()] = part
                return self.ranks.all_gather(padded)[: shard.shape.numel()].view(shard.shape)
        whole = torch.empty(shard.shape, dtype=dtype, device=self.ranks.device)
        for span in (span for span in shard.spans if span.start < span.stop):
            piece = whole.view(-1)[span.start : span.stop]
            if span.rank == self.ranks.rank:
                assert part is not None
                piece.copy_(part.reshape(-1))
            self.ranks.broadcast([piece], span.rank)
        return whole

    @torch.no_grad()
    def put_whole(self, shard: Shard, whole: Tensor) -> None:
        """Give a parameter a new value, which every rank has. `Engine.weights_changed` must follow."""
        if shard.master is not None and shard.has_own_master:
            shard.master.data.copy_(shard.cut(whole))
        weight = whole if shard.param.shape == shard.shape else shard.cut(whole)
        shard.param.data.copy_(weight.to(shard.rounding or weight.dtype))

    @torch.no_grad()
    def read_weights(self, shards: Iterable[Shard]) -> None:
        """Bring into the masters whatever was written to the weights since they were published."""
        for shard in shards:
            if shard.master is not None and shard.has_own_master and not shard.compressed:
                shard.master.copy_(with_edits(shard.master, shard.weight, shard.rounding or shard.weight.dtype))

    @torch.no_grad()
    def write_weights(self, shards: Iterable[Shard]) -> None:
        """Copy this rank's masters to its weights."""
        pairs = [(s.weight, s.master) for s in shards if s.master is not None and s.has_own_master]
        if pairs:
            torch._foreach_copy_([weight for weight, _ in pairs], [master for _, master in pairs])

    @contextmanager
    def on_masters(self, optimizer: Optimizer) -> Iterator[None]:
        """Point the optimizer at this rank's masters.

        Outside this block it lists the user's parameters and keys its state by them, so schedulers, `zero_grad` and
        `add_param_group` work as on a plain module.
        """
        visible = [group["params"] for group in optimizer.param_groups]
        held = [[(s, s.master) for s in map(self.__getitem__, params) if s.master is not None] for params in visible]
        apart = [(shard, master) for pairs in held for shard, master in pairs if master is not shard.param]
        for group, pairs in zip(optimizer.param_groups, held, strict=True):
            group["params"] = [master for _, master in pairs]
        for shard, master in apart:
            if shard.grad is not None:
                # A user's hook may have assigned one in the weight's type.
                master.grad = shard.grad.to(master)
        _move_state(optimizer, [(shard.param, master) for shard, master in apart])
        try:
            yield
        finally:
            for group, params in zip(optimizer.param_groups, visible, strict=True):
                group["params"] = params
            _move_state(optimizer, [(master, shard.param) for shard, master in apart])
            for _, master in apart:
                master.grad = None


def _move_state(optimizer: Optimizer, moves: list[tuple[Tensor, Tensor]]) -> None:
    if not moves:
        return
    # Wrappers such as Lookahead share their groups with an inner optimizer, which has the state.
    for owner in (optimizer, *(value for value in vars(optimizer).values() if isinstance(value, Optimizer))):
        for old, new in moves:
            if old in owner.state:
                owner.state[new] = owner.state.pop(old)
