"""Manual optimization. Each routine below runs both in a plain loop and in a LightningModule."""

import math
from contextlib import contextmanager

import lightning as L
import pytest
import torch
from torch import nn

import stoke_lightning as stoke
from tests.support.oracle import Reference, global_batches, snapshot
from tests.support.training import DISTRIBUTED, STRATEGIES, assert_matches, make_trainer, my_batches, pairs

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

    def train(self, routine):
        start, optimizers = snapshot(self.gan), make_optimizers(self.gan)
        for index, (_, rows, _) in enumerate(global_batches(BATCHES)):
            routine(self, self.gan, rows, index, optimizers)
        return Reference(start, snapshot(self.gan), {}, [], [], [], [])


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


@pytest.mark.pairwise("strategy")
@pytest.mark.parametrize("routine", ROUTINES)
@pytest.mark.parametrize(
    ("strategy", "precision"), pairs(STRATEGIES, [None, "stoke_apex_o2"], also=["stoke_bf16", "stoke_apex"])
)
def test_routines_match_the_plain_loop(run, strategy, precision, routine):
    assert_matches(PlainLoop().train(routine), run(fit_manually, strategy, precision, routine), precision)


def stop_and_resume(strategy, path):
    (trainer := make_trainer(strategy, max_steps=6)).fit(Manual(alternate), my_batches(BATCHES))
    trainer.save_checkpoint(path)
    make_trainer(strategy, max_epochs=1).fit(resumed := Manual(alternate), my_batches(BATCHES), ckpt_path=path)
    return snapshot(resumed.gan)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_two_optimizers_resume_in_mid_epoch(run, strategy, tmp_path):
    assert_matches(PlainLoop().train(alternate), run(stop_and_resume, strategy, tmp_path / "a.ckpt"))


@pytest.mark.parametrize("routine", ROUTINES)
def test_routines_with_reduce_buckets(run, routine):
    states = run(fit_manually, "stoke_oss_sddp", None, routine, {"reduce_buffer_size": 60})
    assert_matches(PlainLoop().train(routine), states)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_waiting_gradients_follow_a_change_of_scale(run, strategy):
    precision = stoke.StokeAMPPrecision(init_scale=1, growth_interval=1)
    states = run(fit_manually, strategy, precision, both_backward_then_both_step)
    assert_matches(PlainLoop().train(both_backward_then_both_step), states, "stoke_amp")


def second_loss_overflows(loop, gan, rows, index, optimizers):
    loop.manual_backward(critic_loss(gan, rows))
    if index != 1 or isinstance(loop, Manual):
        loop.manual_backward(critic_loss(gan, -rows) * (math.inf if index == 1 else 1))
        optimizers[1].step()
    optimizers[1].zero_grad()


def fit_with_two_scales(strategy, level):
    precision = stoke.StokeApexPrecision(level, scaler_per_loss=True, max_loss_scale=1024)
    return fit_manually(strategy, precision, second_loss_overflows), [float(s) for s in precision.scaler.scales]


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_only_the_loss_that_overflowed_lowers_its_scale(run, strategy, level):
    states, scales = zip(*run(fit_with_two_scales, strategy, level), strict=True)
    assert all(found == [1024, 512] for found in scales)
    assert_matches(PlainLoop().train(second_loss_overflows), states, "stoke_apex")


def bypass_step(loop, gan, rows, index, optimizers):
    loop.manual_backward(critic_loss(gan, rows))
    optimizers[1].optimizer.step()


def bypass_backward(loop, gan, rows, index, optimizers):
    critic_loss(gan, rows).backward()
    optimizers[1].step()


def fails(strategy, precision, routine, message):
    with pytest.raises(RuntimeError, match=message):
        fit_manually(strategy, precision, routine)


@pytest.mark.parametrize(("strategy", "precision"), [("stoke_single", "stoke_amp"), ("stoke_oss", None)])
def test_stepping_the_raw_optimizer_is_an_error(run, strategy, precision):
    run(fails, strategy, precision, bypass_step, r"called directly.*self.optimizers\(\)")


def a_plain_backward_too(loop, gan, rows, index, optimizers):
    loop.manual_backward(critic_loss(gan, rows))
    bypass_backward(loop, gan, rows, index, optimizers)


@pytest.mark.parametrize("routine", [bypass_backward, a_plain_backward_too])
@pytest.mark.parametrize("strategy", ["stoke_single", "stoke_ddp", "stoke_oss_sddp", "stoke_fsdp"])
def test_a_plain_backward_is_averaged_and_under_a_loss_scale_an_error(run, strategy, routine):
    assert_matches(PlainLoop().train(routine), run(fit_manually, strategy, None, routine))
    run(fails, strategy, "stoke_amp", routine, "manual_backward")


def user_skips_a_bad_batch(loop, gan, rows, index, optimizers):
    optimizers[1].zero_grad()
    loop.manual_backward(critic_loss(gan, rows) * (math.inf if index == 1 else 1))
    loop.clip_gradients(optimizers[1], 0.5, "norm")
    if index != 1:
        optimizers[1].step()


def value_clip_hides_an_overflow(loop, gan, rows, index, optimizers):
    optimizers[1].zero_grad()
    for factor in (1e30 if index == 1 else 1, 1):
        loop.manual_backward(critic_loss(gan, rows) * factor)
        loop.clip_gradients(optimizers[1], 0.1, "value")
    if index != 1 or isinstance(loop, Manual):
        optimizers[1].step()


def fit_and_get_scale(strategy, routine):
    precision = stoke.StokeAMPPrecision(init_scale=1024)
    return fit_manually(strategy, precision, routine), precision.scaler.get_scale()


@pytest.mark.parametrize("routine", [user_skips_a_bad_batch, value_clip_hides_an_overflow])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_an_overflow_costs_its_own_step_only(run, strategy, routine):
    states, scales = zip(*run(fit_and_get_scale, strategy, routine), strict=True)
    assert_matches(PlainLoop().train(routine), states, "stoke_amp")
    assert max(scales) < 1024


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


@pytest.mark.parametrize("strategy", DISTRIBUTED)
def test_gradients_that_the_user_keeps_are_not_overwritten(run, strategy):
    assert_matches(PlainLoop().train(keeps_gradients), run(fit_manually, strategy, None, keeps_gradients))
