"""Tensors of one process that lie on several devices, as the stages of a pipeline do."""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor


def by_device_and_type(tensors: Iterable[Tensor]) -> dict[tuple[torch.device, torch.dtype], list[Tensor]]:
    """The groups that one `foreach` kernel can take."""
    groups = defaultdict(list)
    for tensor in tensors:
        groups[tensor.device, tensor.dtype].append(tensor)
    return groups
