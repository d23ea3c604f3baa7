"""Where torch-xla's BatchNorm and InstanceNorm differ from torch's."""

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from stoke_lightning.utils.overrides import wrap

_signature = cache(inspect.signature)


def correct_norms(until: ExitStack) -> None:
    """In torch's functions, since the layers of other libraries call them too."""
    wrap(until, functional, batch_norm=_normalise, instance_norm=_normalise)


def _normalise(original: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    bound = _signature(original).bind(*args, **kwargs)
    bound.apply_defaults()
    given = bound.arguments
    batch, running = given["input"], given["running_var"]
    per_sample = "use_input_stats" in given
    if not batch.is_xla or running is None:
        return original(*args, **kwargs)
    if not given["use_input_stats" if per_sample else "training"]:
        return _by_running_statistics(given) if torch.is_grad_enabled() else original(*args, **kwargs)
    # torch-xla averages the biased variance, and torch the unbiased one.
    given["running_var"] = share = torch.zeros_like(running)
    output = original(**given)
    count = batch.shape[2:].numel() * (1 if per_sample else len(batch))
    if count > 1:  # an empty batch has no variance
        # Through `data`, since torch's own update is no change that an earlier call's backward would object to.
        running.data.mul_(1 - given["momentum"]).add_(share * (count / (count - 1)))
    return output


def _by_running_statistics(given: dict[str, Any]) -> Tensor:
    """torch-xla cannot run backward through a layer in eval mode, as fine-tuning does."""
    batch = given["input"]
    channels = (-1, *[1] * (batch.dim() - 2))
    output = (batch - given["running_mean"].view(channels)) * (given["running_var"] + given["eps"]).rsqrt().view(
        channels
    )
    if given["weight"] is not None:
        output = output * given["weight"].view(channels)
    if given["bias"] is not None:
        output = output + given["bias"].view(channels)
    return output.to(batch.dtype)
