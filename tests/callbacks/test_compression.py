"""WeightCompression, against a plain loop with a straight-through estimator."""

import pytest
import torch

from stoke_lightning.callbacks import ComputeNorm, WeightCompression, WeightEMA
from stoke_lightning.callbacks.compression.quantizer import Quantiser
from tests.support.callbacks.compression import (
    PLAN,
    RECIPE,
    assert_as_plain,
    compress,
    compressors,
    low,
    through,
)
from tests.support.models import gan as manual
from tests.support.models.two_optimizers import Gan, step_two
from tests.support.oracle import Net, Recipe, between, global_batches, loss_of, snapshot
from tests.support.training import SHARDED, Model, assert_identical, assert_matches, make_trainer


@pytest.mark.parametrize("strategy", ["auto", "ddp", "stoke_ddp", "stoke_horovod", *SHARDED])
def test_forward_uses_low_bits_and_everything_else_the_masters(run, strategy, tmp_path):
    results = run(compress, strategy, None, tmp_path / "a.ckpt")
    assert_as_plain(results)
    saved = torch.load(tmp_path / "a.ckpt", weights_only=True)["state_dict"]
    assert_identical(results[0][0], {key.removeprefix("net."): value for key, value in saved.items()})


def stop_early(strategy, path):
    trainer = make_trainer(strategy, None, RECIPE, callbacks=compressors(), max_steps=1)
    trainer.fit(Model(RECIPE))
    trainer.save_checkpoint(path)


@pytest.mark.filterwarnings("ignore:The rest of this epoch may repeat or miss samples")
def test_a_resume_under_another_strategy_and_world_size(ranks, tmp_path):
    ranks(2)(stop_early, "stoke_oss_sddp", tmp_path / "a.ckpt")
    assert_as_plain(ranks(3)(compress, "stoke_fsdp", resume=tmp_path / "a.ckpt"))


class Fails(Model):
    def on_after_backward(self):
        if self.global_step == 1:
            raise KeyError("stop")


def stand_still(strategy, precision):
    recipe = Recipe(options={"lr": 0.0}, batches=1)
    model, trainer = Fails(recipe), make_trainer(strategy, precision, recipe, callbacks=[*compressors(), WeightEMA()])
    with pytest.raises(KeyError):
        trainer.fit(model)
    return snapshot(model.net), float(trainer.callback_metrics["val_loss"])


@pytest.mark.parametrize("strategy", ["stoke_single", "stoke_oss", "stoke_fsdp", "stoke_deepspeed_zero1"])
def test_half_precision_an_average_and_an_exception_leave_the_masters_exact(run, strategy):
    loss = loss_of(through(Net().half().float(), PLAN), global_batches(1)[0]).item()
    for state, validated in run(stand_still, strategy, "stoke_apex_o2"):
        assert_identical(state, snapshot(Net()))
        assert validated == pytest.approx(loss, rel=1e-3)


def compress_a_gan(strategy):
    model = Gan()
    model.clip_gradients = lambda *_: None
    make_trainer(strategy, max_epochs=2, callbacks=[WeightCompression("int4")]).fit(model)
    return snapshot(model.gan)


@pytest.mark.parametrize("strategy", ["stoke_single", "stoke_fsdp"])
def test_each_forward_of_a_manual_step_uses_the_latest_update(run, strategy):
    gan, rows = manual.make_gan(), global_batches(1)[0][1]
    start, optimizers = snapshot(gan), manual.make_optimizers(gan)
    for optimizer, loss in [*zip(optimizers, (manual.generator_loss, manual.critic_loss), strict=True)] * 2:
        plans = {key: {f"{i}.weight": ("int4", net[i].in_features) for i in (0, 2)} for key, net in gan.items()}
        optimizer.zero_grad()
        loss(type("Low", (), {key: through(gan[key], plan) for key, plan in plans.items()}), rows).backward()
        optimizer.step()
    assert_matches(between(start, snapshot(gan)), run(compress_a_gan, strategy))


def test_norms_that_are_taken_at_a_clip_by_hand_are_those_of_the_masters():
    clipped, unclipped = ComputeNorm(1), ComputeNorm(1)
    step_two([clipped, WeightCompression("int4")], clips=True), step_two([unclipped, WeightCompression("int4")])
    assert clipped.values == unclipped.values


def test_a_step_past_lightning_would_update_the_rounded_weights_and_is_refused():
    with pytest.raises(RuntimeError, match="called directly, where WeightCompression"):
        step_two([WeightCompression()], plain=True)


@pytest.mark.parametrize("format", ["int8", "int4", "fp8_e4m3", "fp8_e5m2"])
def test_shards_round_as_the_whole_does(format):
    whole = torch.randn(5, 7, generator=torch.Generator().manual_seed(0))
    whole[2] = 0
    for size in (None, 1, 4, 100):
        quantiser, expected = Quantiser(format, size), low(whole, format, size or 7).nan_to_num()
        shards = {0: whole.flatten()[:9], 9: whole.flatten()[9:10], 10: whole.flatten()[10:], 35: whole.new_empty(0)}
        peaks = torch.stack([quantiser.peaks(shard, whole.shape, at) for at, shard in shards.items()]).amax(0)
        rounded = torch.cat([quantiser.rounded(shard, peaks, whole.shape, at) for at, shard in shards.items()])
        assert torch.equal(rounded.view(5, 7), expected)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: [WeightCompression("int3")], "'int8', 'int4', 'fp8_e4m3'"),
        (lambda: [WeightCompression(params="fc")], r"matches nothing.*net\.head\.bias"),
        (lambda: [WeightCompression(), *compressors()], "Two WeightCompression callbacks have"),
    ],
)
def test_bad_settings(make, message):
    with pytest.raises(ValueError, match=message):
        make_trainer("stoke_single", callbacks=make()).fit(Model())
