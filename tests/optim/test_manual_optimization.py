"""Manual optimization. Each routine below runs both in a plain loop and in a LightningModule."""

import math

import pytest

import stoke_lightning as stoke
from tests.support.models.gan import (
    BATCHES,
    ROUTINES,
    Manual,
    PlainLoop,
    alternate,
    both_backward_then_both_step,
    critic_loss,
    fit_manually,
    keeps_gradients,
)
from tests.support.oracle import snapshot
from tests.support.training import DISTRIBUTED, STRATEGIES, assert_matches, make_trainer, my_batches, pairs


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


@pytest.mark.parametrize("strategy", DISTRIBUTED)
def test_gradients_that_the_user_keeps_are_not_overwritten(run, strategy):
    assert_matches(PlainLoop().train(keeps_gradients), run(fit_manually, strategy, None, keeps_gradients))
