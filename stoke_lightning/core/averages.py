"""The running average of a loss."""

import torch
from torch import Tensor


def running_average(average: Tensor, losses: Tensor, weight: float) -> Tensor:
    """An infinite or NaN loss shows in the average, which then starts again and does not stay NaN for good."""
    return torch.where(average.isfinite(), weight * losses + (1 - weight) * average, losses)
