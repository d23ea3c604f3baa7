"""The gradients of half-precision weights are summed in fp32."""

from itertools import product

import lightning as L
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import stoke_lightning as stoke
from tests.support.ranks import rank, world_size
from tests.support.training import FSDP, STRATEGIES, make_trainer

WINDOW = 256


def build():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 24), nn.Tanh(), nn.Linear(24, 5))


def batches(count):
    """With a mean that the model lacks, so that the gradients point one way and their sum grows."""
    generator = torch.Generator().manual_seed(1)
    inputs = torch.randn(count, 4, 8, generator=generator) + 1
    return list(zip(inputs, inputs[..., :5] + 2, strict=True))


class Regression(L.LightningModule):
    def __init__(self, count):
        super().__init__()
        self.net, self.count = build(), count

    def training_step(self, batch):
        return (self.net(batch[0]).float() - batch[1]).square().mean()

    def train_dataloader(self):
        rows = slice(rank(), None, world_size())
        return DataLoader([(x[rows], y[rows]) for x, y in batches(self.count)], batch_size=None)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0)

    def on_before_optimizer_step(self, optimizer):
        self.gradient = torch.cat([param.grad.flatten() for param in self.parameters()]).cpu()


class ReducedEachBatch(Regression):
    def on_after_backward(self):
        for param in self.parameters():
            param.grad *= 1
            param.grad = param.grad + 0


class NormEachBatch(Regression):
    def on_train_batch_end(self, *_):
        stoke.grad_norm(self)


def error(strategy, model, count, precision="stoke_deepspeed_bf16", settings=None):
    module, net = model(count), build().double()
    make_trainer(strategy, precision, settings=settings, max_epochs=1, accumulate_grad_batches=count).fit(module)
    inputs, targets = (torch.cat(column).double() for column in zip(*batches(count), strict=True))
    exact = torch.autograd.grad((net(inputs) - targets).square().mean(), net.parameters())
    exact = torch.cat([grad.flatten() for grad in exact])
    return float((module.gradient - exact).norm() / exact.norm())


def errors(*args, **kwargs):
    return [error(*args[:2], count, *args[2:], **kwargs) for count in (1, WINDOW)]


# By default, one for each way in which a sum reaches an engine.
USUAL = [("ddp", ReducedEachBatch), ("stoke_ddp", Regression), ("stoke_oss_sddp", Regression)]
CASES = [
    pytest.param(*case, marks=() if case in USUAL else pytest.mark.all_variants_only)
    for case in product([*STRATEGIES, "ddp"], [Regression, ReducedEachBatch])
]


@pytest.mark.parametrize(("strategy", "model"), CASES)
def test_a_long_window_is_at_most_twice_as_far_off_as_one_batch(run, strategy, model):
    for one, many in run(errors, strategy, model):
        assert many <= 2 * one < 0.02


@pytest.mark.all_variants_only
@pytest.mark.parametrize("strategy", ["stoke_ddp", "stoke_horovod"])
def test_also_if_a_norm_has_the_sum_reduced_after_each_batch(run, strategy):
    for one, many in run(errors, strategy, NormEachBatch):
        assert many <= 2 * one < 0.02


@pytest.mark.all_variants_only
@pytest.mark.parametrize("no_sync", [False, True])
@pytest.mark.parametrize("strategy", FSDP)
def test_reduce_dtype_float32_does_it_without_masters(run, strategy, no_sync):
    settings = {"reduce_dtype": "float32", "no_sync": no_sync}
    for one, many in run(errors, strategy, Regression, "bf16-true", settings):
        assert many <= 2 * one < 0.02


def test_bf16_true_sums_in_bf16(run):
    ((one, many),) = run(errors, "stoke_single", Regression, "bf16-true")
    assert many > 4 * one
