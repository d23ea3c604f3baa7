"""A strategy and a precision from another package. The entry points in pyproject.toml give them their names."""

from stoke_lightning import StokeAMPPrecision, StokeSingleStrategy


class MaxNorm(StokeSingleStrategy):
    """One device, where `gradient_clip_val` limits the largest element of the gradient."""

    def __init__(self):
        super().__init__(clip_norm_type="inf")


def small_scale():
    """fp16 autocast with a fixed loss scale. An entry point may name a function as well as a class."""
    return StokeAMPPrecision(static_scale=64)
