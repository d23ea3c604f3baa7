"""Two networks with an optimizer each, and routines that run both in a plain loop and under manual optimization."""

from contextlib import contextmanager

import lightning as L
import torch
from torch import nn

from tests.support.oracle import between, global_batches, snapshot
from tests.support.training import make_trainer, my_batches

BATCHES = 6


def make_gan():
    torch.manual_seed(0)
    return nn.ModuleDict(
        {
            "generator": nn.Sequential(nn.Linear(7, 9), nn.Tanh(), nn.Linear(9, 7)),
            "critic": nn.Sequential(nn.Linear(7, 5), nn.Tanh(), nn.Linear(5, 1)),
        }
    )


def make_optimizers(gan):
    return [
        torch.optim.SGD(gan.generator.parameters(), lr=0.1, momentum=0.9),
        torch.optim.SGD(gan.critic.parameters(), lr=0.1, momentum=0.5, weight_decay=0.1),
    ]


def generator_loss(gan, rows):
    return (gan.critic(gan.generator(rows)).float() - 1).square().mean()


def critic_loss(gan, rows):
    fake = gan.critic(gan.generator(rows).detach()).float()
    return fake.square().mean() + (gan.critic(rows + 1).float() - 1).square().mean()


def alternate(loop, gan, rows, index, optimizers):
    for optimizer, loss in zip(optimizers, (generator_loss, critic_loss), strict=True):
        optimizer.zero_grad()
        loop.manual_backward(loss(gan, rows))
        loop.clip_gradients(optimizer, 0.5, "norm")
        optimizer.step()


def toggle_and_accumulate(loop, gan, rows, index, optimizers):
    last = index % 2 == 1
    for optimizer, loss in zip(optimizers, (generator_loss, critic_loss), strict=True):
        with loop.toggled(optimizer, sync=last):
            loop.manual_backward(loss(gan, rows))
            if last:
                optimizer.step()
                optimizer.zero_grad()


def both_backward_then_both_step(loop, gan, rows, index, optimizers):
    loop.manual_backward(generator_loss(gan, rows))
    loop.manual_backward(critic_loss(gan, rows))
    for optimizer in optimizers:
        optimizer.step()
    gan.zero_grad(set_to_none=index % 2 == 0)


def clip_between_backwards(loop, gan, rows, index, optimizers):
    for _ in range(2):
        loop.manual_backward(critic_loss(gan, rows))
        loop.clip_gradients(optimizers[1], 0.1, "value")
    optimizers[1].step()
    optimizers[1].zero_grad()


def step_without_a_synced_backward(loop, gan, rows, index, optimizers):
    with loop.toggled(optimizers[1], sync=False):
        optimizers[1].zero_grad()
        loop.manual_backward(critic_loss(gan, rows))
    optimizers[1].step()


def closures(loop, gan, rows, index, optimizers):
    for optimizer, loss in zip(optimizers, (generator_loss, critic_loss), strict=True):

        def closure(optimizer=optimizer, loss=loss):
            optimizer.zero_grad()
            loop.manual_backward(loss(gan, rows))

        optimizer.step(closure=closure)


def clamp_after_each_step(loop, gan, rows, index, optimizers):
    for _ in range(2):
        optimizers[1].zero_grad()
        loop.manual_backward(critic_loss(gan, rows))
        optimizers[1].step()
        for param in gan.critic.parameters():
            param.data.clamp_(-0.25, 0.25)


class PlainLoop:
    def __init__(self):
        self.gan = make_gan()

    def manual_backward(self, loss):
        loss.backward()

    def clip_gradients(self, optimizer, limit, algorithm):
        clip = nn.utils.clip_grad_norm_ if algorithm == "norm" else nn.utils.clip_grad_value_
        clip(optimizer.param_groups[0]["params"], limit)

    @contextmanager
    def toggled(self, optimizer, sync):
        self.gan.requires_grad_(False)
        for param in optimizer.param_groups[0]["params"]:
            param.requires_grad_(True)
        yield
        self.gan.requires_grad_(True)

    def train(self, routine, autocast=None):
        start, optimizers = snapshot(self.gan), make_optimizers(self.gan)
        for index, (_, rows, _) in enumerate(global_batches(BATCHES)):
            with torch.autocast("cpu", autocast, enabled=autocast is not None, cache_enabled=False):
                routine(self, self.gan, rows, index, optimizers)
        return between(start, snapshot(self.gan), lambda autocast=None, **_: PlainLoop().train(routine, autocast))


class Manual(L.LightningModule):
    def __init__(self, routine):
        super().__init__()
        self.automatic_optimization = False
        self.gan, self.routine = make_gan(), routine

    def toggled(self, optimizer, sync):
        return optimizer.toggle_model(sync_grad=sync)

    def training_step(self, batch, index):
        self.routine(self, self.gan, batch[1], index, self.optimizers())

    def configure_optimizers(self):
        return make_optimizers(self.gan)


def fit_manually(strategy, precision, routine, settings=None):
    model = Manual(routine)
    make_trainer(strategy, precision, settings=settings, max_epochs=1).fit(model, my_batches(BATCHES))
    return snapshot(model.gan)


ROUTINES = [
    alternate,
    toggle_and_accumulate,
    both_backward_then_both_step,
    clip_between_backwards,
    step_without_a_synced_backward,
    closures,
    clamp_after_each_step,
]


def keeps_gradients(loop, gan, rows, index, optimizers):
    params = list(gan.critic.parameters())
    loop.manual_backward(critic_loss(gan, rows))
    kept = [param.grad for param in params]
    optimizers[1].zero_grad()
    loop.manual_backward(critic_loss(gan, -rows))
    for param, grad in zip(params, kept, strict=True):
        if grad is not None:
            param.grad.mul_(0.1).add_(grad)
    optimizers[1].step()
    optimizers[1].zero_grad()
