"""Letting torchmetrics reduce over ranks of which some have seen no sample."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial, reduce
from typing import Any

import torch
import torch.distributed as dist
import torchmetrics.metric
from torch import Tensor

from stoke_lightning.distributed.agreement import Agreement
from stoke_lightning.trainer.patches import Patch
from stoke_lightning.trainer.ranks.lockstep import PADDING_ADVICE


def guard_metrics(agreement: Agreement, agree_on: Callable[[str], object], until: ExitStack) -> None:
    """`agree_on` returns None where it holds no rank agreement."""
    Patch.GATHER_METRIC.on(torchmetrics.metric, partial(_gather, agreement, agree_on), until)


def _gather(
    agreement: Agreement,
    agree_on: Callable[[str], object],
    original: Callable[..., Any],
    state: Tensor,
    group: Any = None,
) -> list[Tensor]:
    """A state that was never updated has another type and shape than the others, on which gloo aborts."""
    if group in (None, dist.group.WORLD) and agree_on("torchmetrics' `compute`") is not None:
        outlines = agreement.gather((state.shape, state.dtype))
        filled = [(shape, dtype) for shape, dtype in outlines if shape.numel()] or outlines
        if len({len(shape) for shape, _ in filled}) > 1:
            shapes = sorted({tuple(shape) for shape, _ in filled})
            raise RuntimeError(f"A metric has a state of the shapes {shapes} on different ranks.{PADDING_ADVICE}")
        if not state.numel() and state.dim() != len(filled[0][0]):
            state = state.new_empty((0, *filled[0][0][1:]))
        state = state.to(reduce(torch.promote_types, (dtype for _, dtype in filled)))
    return original(state, group)
