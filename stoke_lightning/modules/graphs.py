"""Looking at the autograd graph behind a loss."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor


def nodes_of(loss: Tensor) -> Iterator[Any]:
    waiting, seen = [loss.grad_fn], set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            yield node
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]


def has_reentrant_checkpoint(loss: Tensor) -> bool:
    """The autograd nodes of torch's, FairScale's and DeepSpeed's checkpointing have the same name."""
    return any("CheckpointFunction" in type(node).__name__ for node in nodes_of(loss))
