"""Gradients as one plain process would see them, for users' own hooks."""

from lightning.pytorch import LightningModule
from torch import Tensor

from stoke_lightning.precision.base import StokePrecision
from stoke_lightning.utils.settings import norm_order


def grad_norm(module: LightningModule, norm_type: float = 2.0) -> Tensor:
    """The norm of the whole model's gradient: averaged over ranks and unscaled. Every rank must call it.

    In `on_before_optimizer_step` this is the norm before clipping.

    Args:
        module: The `LightningModule` that is being trained.
        norm_type: The order of the norm; may be `inf`.
    """
    order = norm_order("norm_type", norm_type)
    precision = module.trainer.precision_plugin
    if not isinstance(precision, StokePrecision):
        raise TypeError(
            "`stoke_lightning.grad_norm` needs a Stoke strategy or precision. Under Lightning's own, use "
            "`lightning.pytorch.utilities.grad_norm`."
        )
    return precision.step.grad_norm(list(precision.step.view), order)
