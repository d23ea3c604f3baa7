"""The arithmetic: a rank's peak memory, and the bytes that it sends for one batch over ring collectives."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

from torch import Tensor

from stoke_lightning.cli.planning.tracing import BLOCK, CAST, GRADIENT, OUTSIDE, Allocation, Trace

DDP, OSS, FSDP = "stoke_ddp", "stoke_oss_sddp", "stoke_fsdp"


@dataclass(frozen=True)
class Choice:
    strategy: str
    ranks: int
    tensor: int = 1
    context: int = 1
    # Over how many ranks FSDP shards.
    group: int = 1
    recomputes: bool = False

    @property
    def has_mesh(self) -> bool:
        return self.tensor * self.context > 1


@dataclass(frozen=True)
class Weights:
    # The parameters of the root unit, and of each block.
    root: Sequence[Tensor]
    blocks: Sequence[Sequence[Tensor]]
    sliced: Collection[Tensor]
    # The bytes of each parameter's optimizer state and master.
    state: Mapping[Tensor, int]
    # The bytes for an element in FSDP's all-gather of a block's matrix.
    gathered_size: int | None

    @property
    def all(self) -> list[Tensor]:
        return [*self.root, *(param for block in self.blocks for param in block)]


class Costs:
    def __init__(self, choice: Choice, weights: Weights, trace: Trace) -> None:
        self._choice, self._weights, self._trace = choice, weights, trace

    def _slices(self, param: Tensor) -> int:
        return self._choice.tensor if param in self._weights.sliced else 1

    def _shards(self, param: Tensor) -> int:
        """Into how many parts the ranks divide it, between steps."""
        return max(self._choice.group, self._slices(param))

    def _in_use(self, params: Sequence[Tensor]) -> float:
        return sum(param.nbytes / self._slices(param) for param in params)

    def _gathered(self, param: Tensor) -> float:
        is_cast = param.ndim > 1 and self._slices(param) == 1
        return param.numel() * ((is_cast and self._weights.gathered_size) or param.itemsize) / self._slices(param)

    def memory(self) -> float:
        choice, weights = self._choice, self._weights
        owners = choice.ranks if choice.strategy == OSS else 1
        held = sum((p.nbytes + weights.state.get(p, 0) / owners) / self._shards(p) for p in weights.all)
        trained = [param for param in weights.all if param.requires_grad]
        # The last step's gradients are there until forward is over, so they count throughout.
        largest = max(map(self._in_use, weights.blocks), default=0)
        if choice.strategy == FSDP:
            # The root's copy, two gathered blocks, and one block's gradients with the buffer that sends them.
            held += self._in_use(weights.root) + 4 * largest + sum(p.nbytes / self._shards(p) for p in trained)
        elif choice.has_mesh:
            held += self._in_use(weights.root) + self._in_use(trained) + largest
        else:  # DDP's buckets or the owner's gradients, and one that is on its way there
            held += sum(param.nbytes for param in trained) / owners + max((p.nbytes for p in trained), default=0)
        return held + max(accumulate(sign * self._size(its) for its, sign in self._trace.events), default=0)

    def _size(self, allocation: Allocation) -> float:
        choice, param = self._choice, allocation.param
        if param is None:
            parts = {OUTSIDE: 1, BLOCK: choice.context}.get(allocation.kind, choice.context * choice.tensor)
            return allocation.nbytes / parts
        in_root = any(param is its for its in self._weights.root)
        if allocation.kind == CAST:  # a unit frees that of a weight which is not sliced
            is_kept = in_root or self._slices(param) > 1 or not (choice.strategy == FSDP or choice.has_mesh)
        else:
            assert allocation.kind == GRADIENT
            is_kept = in_root and choice.strategy == FSDP
        return is_kept * allocation.nbytes / self._slices(param)

    def traffic(self, accumulation: int) -> float:
        choice, trace = self._choice, self._trace
        passes, sent = 2 + choice.recomputes, 0.0
        root = set(self._weights.root)
        for param in self._weights.all:
            slices = self._slices(param)
            shards, gradient = self._shards(param) // slices, param.requires_grad * param.nbytes / slices
            gathers = param.nbytes if param in root else 2 * self._gathered(param)
            sent += (gathers + gradient) * _others(shards) + 2 * gradient / shards * _others(
                choice.ranks // slices // shards
            )
        if choice.strategy != FSDP and not choice.has_mesh:
            return sent / accumulation
        sent += passes * 2 * trace.reduced / choice.context * _others(choice.tensor)
        sent += passes * trace.attended / choice.tensor / choice.context * _others(choice.context)
        return sent + 2 * sum(trace.inputs) * _others(choice.context)


def _others(ranks: int) -> float:
    """The share of a tensor that a rank sends in an all-gather or a reduce-scatter. An all-reduce is both."""
    return (ranks - 1) / ranks
