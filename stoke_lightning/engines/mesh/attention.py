"""Context parallelism by Ulysses: around attention, ranks trade their part of the sequence for some of the heads.

Attention so sees the whole sequence and the whole mask, which makes padding and packed sequences right as they are.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._dynamo.eval_frame import skip_code
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint as checkpoints

from stoke_lightning.distributed.mesh import Axis
from stoke_lightning.engines.mesh.collectives import Exchange, Join, Share
from stoke_lightning.engines.mesh.plan import listed_divisors
from stoke_lightning.engines.mesh.randomness import DRAWS, RandomNumbers
from stoke_lightning.utils.overrides import overriding


def in_reentrant_checkpoint() -> bool:
    """In its first pass, which has no gradients. Only the forward of an autograd function turns both modes off."""
    return not (torch.is_grad_enabled() or torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def is_split_call() -> bool:
    """Ranks may differ in their calls without gradients, so those run on whole weights and sequences."""
    return torch.is_grad_enabled() or in_reentrant_checkpoint()


class AttentionLengths(TorchFunctionMode):
    """Notes the number of queries of each attention."""

    def __init__(self) -> None:
        super().__init__()
        self.lengths: list[int] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (F.scaled_dot_product_attention, F.multi_head_attention_forward):
            query = args[0] if args else kwargs["query"]
            self.lengths.append(query.shape[0 if function is F.multi_head_attention_forward else -2])
        return function(*args, **(kwargs or {}))


class SplitAttention(TorchFunctionMode):
    def __init__(self, axis: Axis, sizes: Sequence[int], numbers: RandomNumbers) -> None:
        """`sizes`: each rank's number of positions."""
        super().__init__()
        self._axis, self._sizes, self._own = axis, sizes, sizes[axis.place]
        self._numbers = numbers
        self._is_active = self._is_recomputed = False

    @contextmanager
    def applied(self) -> Iterator[None]:
        """A checkpoint that starts within it applies it again in backward. torch has no hook for that."""
        recorder, reentrant = checkpoints._checkpoint_without_reentrant_generator, checkpoints.CheckpointFunction.apply
        replaced = {
            "_checkpoint_without_reentrant_generator": lambda f, *a, **k: recorder(self._again(f), *a, **k),
            "CheckpointFunction": SimpleNamespace(apply=lambda f, *args: reentrant(self._again(f), *args)),
        }
        state = overriding(self, _is_active=True, _is_recomputed=in_reentrant_checkpoint())
        with self, state, overriding(checkpoints, **replaced):
            yield

    def _again(self, function: Callable[..., Any]) -> Callable[..., Any]:
        count = self._numbers.count

        def run(*args: Any, **kwargs: Any) -> Any:
            self._numbers.count = count
            with overriding(self, _is_recomputed=True) if self._is_active else self.applied():
                return function(*args, **kwargs)

        return run

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is F.scaled_dot_product_attention:
            return self._by_heads(*args, **(kwargs or {}))
        if function is F.multi_head_attention_forward:
            return self._on_every_rank(function, *args, **(kwargs or {}))
        if function in DRAWS:
            return self._numbers.draw(function, *args, **(kwargs or {}))
        return function(*args, **(kwargs or {}))

    def _check(self, query: Tensor, key: Tensor, dims: int, dim: int) -> None:
        if in_reentrant_checkpoint() and not self._is_recomputed:  # backward may run it again, outside this mode
            raise RuntimeError(
                "Context parallelism cannot follow attention within an autograd function. To checkpoint activations, "
                "use `torch.utils.checkpoint.checkpoint`."
            )
        if query.ndim != dims or query.shape[dim] != self._own or key.shape[dim] != self._own:
            raise RuntimeError(
                f"Context parallelism needs self-attention over a block's own {self._own} positions, and attention got "
                f"queries of shape {tuple(query.shape)} and keys of shape {tuple(key.shape)}."
            )

    def _by_heads(
        self, query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, *args: Any, **kwargs: Any
    ) -> Tensor:
        self._check(query, key, dims=4, dim=2)
        axis, heads = self._axis, query.shape[1]
        if heads % axis.size:
            raise RuntimeError(
                f"context_parallel={axis.size} does not divide a rank's {heads} attention heads. These do: "
                f"{listed_divisors(heads)}."
            )
        if key.shape[1] % axis.size:  # several ranks need the same head of keys
            key, value = (each.repeat_interleave(heads // each.shape[1], 1) for each in (key, value))
        if attn_mask is not None and attn_mask.ndim > 2 and attn_mask.shape[-3] > 1:
            attn_mask = attn_mask.chunk(axis.size, -3)[axis.place]
        query, key, value = map(self._to_heads, (query, key, value))
        output = F.scaled_dot_product_attention(query, key, value, attn_mask, *args, **kwargs)
        rows = Exchange.apply(output.permute(2, 0, 1, 3), axis, self._sizes, [self._own] * axis.size)
        # Laid out by position, as the output projection will want it.
        return rows.unflatten(0, (axis.size, -1)).permute(2, 1, 0, 3, 4).flatten(2, 3).transpose(1, 2)

    def _to_heads(self, tensor: Tensor) -> Tensor:
        rows = tensor.unflatten(1, (self._axis.size, -1)).permute(1, 3, 0, 2, 4).flatten(0, 1)
        return Exchange.apply(rows, self._axis, [self._own] * self._axis.size, self._sizes).permute(1, 2, 0, 3)

    def _on_every_rank(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """`nn.MultiheadAttention` projects and attends in one call, so each rank runs all of it."""
        self._check(args[0], args[1], dims=3, dim=0)
        axis = self._axis
        wholes = {
            part: Share.apply(Join.apply(part, axis, 0, self._sizes, 1), axis, 1) for part in dict.fromkeys(args[:3])
        }
        output, weights = function(*(wholes[part] for part in args[:3]), *args[3:], **kwargs)
        return output.split([*self._sizes])[axis.place], weights


# Compiled as a frame of its own, it is not guarded on `function`, and would run one tensor method in place of another.
skip_code(SplitAttention.__torch_function__.__code__)
