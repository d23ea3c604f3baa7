"""Gradients on several CUDA devices, as fake tensors: they need no GPU, and have no values for the host to read."""

import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from stoke_lightning.distributed.ranks import Ranks
from stoke_lightning.distributed.turns import Turns
from stoke_lightning.modules.casting import Casting, CastModule
from stoke_lightning.optim import norms
from stoke_lightning.optim.scaler import LossScaler
from stoke_lightning.sharding.layout import Replicated
from stoke_lightning.sharding.ledger import Ledger
from stoke_lightning.sharding.shards import Shard, ShardView, gradients

HOME = torch.device("cuda:0")


class OneDeviceAtATime(TorchDispatchMode):
    """Only a copy may see two devices. Fake tensors do not check that for `foreach` kernels."""

    def __init__(self):
        super().__init__()
        self.devices = {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        devices = {leaf.device for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)}
        assert len(devices) < 2 or func is torch.ops.aten.copy_.default, func
        self.devices.setdefault(func.overloadpacket.__name__, set()).update(device.index for device in devices)
        return None if "unscale" in str(func) else func(*args, **(kwargs or {}))  # which has no fake kernel


def test_unscaling_and_clipping_reach_every_device():
    with FakeTensorMode():
        shards = []
        for index in (1, 0, 1):
            param = nn.Parameter(torch.ones(3, device=f"cuda:{index}"), requires_grad=False)
            param.grad = torch.ones_like(param)
            shards.append(Shard("weight", param.shape, param.dtype, param, param, param, Replicated(3)))
        cast = CastModule(nn.Module(), Casting())
        view, scaler = (
            ShardView(shards, Ledger(Ranks(HOME), Turns(None), None), cast, whole_gradients=True),
            LossScaler(),
        )
        scaler.to(HOME)
        with OneDeviceAtATime() as seen:
            assert scaler.check(gradients(shards), unscale=True).device == HOME
            assert norms.grad_norm(view, shards, 2).device == norms.grad_norms(view, shards, 2).device == HOME
            norms.clip_by_norm(view, shards, 1.0, 2)
    for operation in ("_amp_foreach_non_finite_check_and_unscale_", "_foreach_norm", "_foreach_mul_"):
        assert seen.devices[operation] == {0, 1}
