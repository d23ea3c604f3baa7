"""Training on the accelerator, on one rank and on two."""

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback

from stoke_lightning.callbacks import Checkpoint, EMALoss, SyncedLoss, WeightEMA
from tests.support.gpu import COUNT, SIMULATED, ForbidsWaits, GPUs
from tests.support.models import tokens as weights
from tests.support.models.counts import Counts
from tests.support.models.variations import Sparse, Unfreezes, plain_sparse_loop, unfreeze
from tests.support.oracle import Net, Recipe, global_batches, loss_of, snapshot, train
from tests.support.runs.checkpoints import FIXTURES, PLUGINS, RECIPE, all_callbacks, net_state
from tests.support.runs.gpu import fit_on_gpu
from tests.support.runs.matrix import PRECISIONS
from tests.support.training import (
    DISTRIBUTED,
    FSDP,
    STRATEGIES,
    ZERO,
    Model,
    assert_identical,
    assert_matches,
    make_trainer,
    tolerance,
)

pytestmark = pytest.mark.gpu
# Horovod needs its NCCL build here (`make test HOROVOD_ARGS=--nccl`), and NCCL a card for each rank.
SHARE_A_CARD = [strategy for strategy in DISTRIBUTED if strategy != "stoke_horovod"]
WHOLE_RUN = Recipe("AdamW", clip=0.5)
# gloo, which ranks that share a card talk through, waits for the device.
WITHOUT_GLOO = [*((1, s) for s in STRATEGIES), *((2, s) for s in SHARE_A_CARD if COUNT > 1)]


def extra(*values, unless=False):
    return pytest.param(*values, marks=() if unless else pytest.mark.all_variants_only)


def every_pair():
    """SGD shows a wrong scale of the gradients. `test_fit_resume_evaluate_and_save` has AdamW and clipping."""
    fused = Recipe("AdamW", {"fused": True}, batches=8, accumulate=2, clip=0.5)
    for size, strategy in (*((1, s) for s in STRATEGIES), *((2, s) for s in SHARE_A_CARD)):
        for precision in (None, *PRECISIONS):
            usual = size == 2 or strategy == "stoke_single"
            main = precision in (None, "stoke_bf16", "stoke_amp", "stoke_apex_o2", "stoke_apex_o3")
            yield extra(size, strategy, precision, Recipe(), unless=usual and main)
            yield extra(size, strategy, precision, fused, unless=precision == "stoke_deepspeed")


@pytest.mark.pairwise("strategy")
@pytest.mark.parametrize(("size", "strategy", "precision", "recipe"), list(every_pair()))
def test_every_pair(gpus, size, strategy, precision, recipe):
    states = gpus(size)(fit_on_gpu, strategy, precision, recipe)
    assert_matches(train(recipe, torch.half if precision == "stoke_apex_o3" else torch.float32), states, precision)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_checkpoint_from_cpu_ranks_resumes(gpus, strategy):
    states = gpus(1)(fit_on_gpu, strategy, "stoke_apex_o2", RECIPE, all_callbacks(), FIXTURES / "version1.ckpt")
    assert_matches(train(RECIPE), states, "stoke_apex_o2")


def stop_and_resume(strategy, kind, path):
    def trainer(**arguments):
        return make_trainer(strategy, recipe=RECIPE, accelerator=GPUs(), plugins=[PLUGINS[kind]()], **arguments)

    stop = LambdaCallback(on_train_batch_end=lambda trainer, *_: setattr(trainer, "should_stop", True))
    (first := trainer(callbacks=[stop])).fit(Model(RECIPE))
    first.save_checkpoint(path)
    trainer().fit(model := Model(RECIPE, seed=5), ckpt_path=path)
    return snapshot(model.net)


@pytest.mark.parametrize("kind", [extra(kind, unless=kind == "asynchronous") for kind in PLUGINS])
@pytest.mark.parametrize("strategy", SHARE_A_CARD)
def test_a_checkpoint_from_the_device_resumes_in_mid_epoch(gpus, strategy, kind, tmp_path):
    assert_matches(train(RECIPE), gpus(2)(stop_and_resume, strategy, kind, tmp_path / "a.ckpt"))


@pytest.mark.parametrize("precision", [extra(None), "stoke_amp", "stoke_apex_o2"])
@pytest.mark.parametrize(
    ("strategy", "settings"),
    [
        *((strategy, {"cpu_offload": True}) for strategy in FSDP),
        *((strategy, {"offload_optimizer": "cpu"}) for strategy in ZERO),
        (ZERO[2], {"offload_optimizer": "cpu", "offload_parameters": "cpu"}),
    ],
)
def test_offloading_to_the_host(gpus, strategy, settings, precision):
    recipe = Recipe("AdamW", accumulate=2, clip=0.5)
    for group in (gpus(1), gpus(2)):
        states = group(fit_on_gpu, strategy, precision, recipe, [WeightEMA()], settings=settings)
        assert_matches(train(recipe), states, precision)


@pytest.mark.parametrize("precision", [extra(None), extra("stoke_bf16"), "stoke_amp", extra("stoke_apex_o2")])
@pytest.mark.parametrize(("size", "strategy"), WITHOUT_GLOO)
def test_a_step_with_adamw_never_waits_for_the_device(gpus, size, strategy, precision):
    recipe, callbacks = Recipe("AdamW", clip=0.5), [SyncedLoss(), EMALoss(), WeightEMA(use_for=[])]
    states = gpus(size)(fit_on_gpu, strategy, precision, recipe, [*callbacks, ForbidsWaits()])
    assert_matches(train(recipe), states, precision)


@pytest.mark.parametrize("precision", [None, extra("stoke_apex_o2")])
@pytest.mark.parametrize("strategy", SHARE_A_CARD)
def test_loss_weights_on_the_device(gpus, strategy, precision):
    states = gpus(2)(fit_on_gpu, strategy, precision, weights.RECIPE, [SyncedLoss()], model=weights.Tokens)
    assert_matches(weights.plain(weights.RECIPE), states, precision)


@pytest.mark.skipif(not SIMULATED, reason="CUDA cannot allow some waits and forbid others")
@pytest.mark.parametrize(
    ("strategy", "settings"),
    [
        ("stoke_fsdp", {"reshard_after_forward": False, "shard_group_size": 1}),
        ("stoke_fairscale_fsdp", {"flatten_parameters": True, "bucket_cap_mb": 0}),
        ("stoke_oss_sddp", {"reduce_buffer_size": 200}),
        *((strategy, {"reduce_bucket_size": 100}) for strategy in ZERO),
        (ZERO[1], {"reduce_bucket_size": 100, "config": {"zero_optimization": {"overlap_comm": True}}}),
        (ZERO[2], {"param_persistence_threshold": 0, "prefetch_bucket_size": 200}),
    ],
)
def test_with_many_buckets_the_only_waits_are_by_design(gpus, strategy, settings):
    states = gpus(2)(fit_on_gpu, strategy, None, WHOLE_RUN, [ForbidsWaits()], settings=settings)
    assert_matches(train(WHOLE_RUN), states)


class WeighsOnTheDevice(Model):
    def training_step(self, batch):
        return {"loss": super().training_step(batch), "loss_weight": (batch[2] >= 0).sum()}


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_weighted_step_never_waits_for_the_device(gpus, strategy):
    recipe, callbacks = Recipe("AdamW", clip=0.5), [SyncedLoss(), ForbidsWaits()]
    assert_matches(train(recipe), gpus(1)(fit_on_gpu, strategy, None, recipe, callbacks, model=WeighsOnTheDevice))


@pytest.mark.parametrize("precision", [None, "stoke_amp", "stoke_apex_o2"])
@pytest.mark.parametrize(("size", "strategy"), [(1, "stoke_ddp"), (2, "stoke_ddp"), (2, "stoke_oss")])
def test_sparse_gradients(gpus, size, strategy, precision):
    assert_matches(plain_sparse_loop(), gpus(size)(fit_on_gpu, strategy, precision, Recipe(), model=Sparse), precision)


def whole_run(strategy, precision, folder):
    def trainer(**arguments):
        callbacks = [Checkpoint(folder, every_n_steps=3), WeightEMA(0.5, use_for=[]), SyncedLoss(), EMALoss()]
        arguments |= {"callbacks": [*callbacks, ForbidsWaits((8, 10))], "enable_checkpointing": True}
        return make_trainer(strategy, precision, WHOLE_RUN, accelerator=GPUs(), **arguments)

    trainer(max_steps=3).fit(Model(WHOLE_RUN))
    (resumed := trainer()).fit(model := Model(WHOLE_RUN, seed=5))
    losses = [*resumed.validate(model, verbose=False)[0].values(), *resumed.test(model, verbose=False)[0].values()]
    (scores,) = resumed.predict(model)
    resumed.save_checkpoint(folder / "last.pt")
    return snapshot(model.net), losses, scores.float().cpu()


@pytest.mark.parametrize("precision", [None, "stoke_bf16", "stoke_amp", "stoke_apex_o2"])
@pytest.mark.parametrize(("size", "strategy"), [(1, "stoke_single"), *((2, s) for s in SHARE_A_CARD if COUNT > 1)])
def test_fit_resume_evaluate_and_save(gpus, size, strategy, precision, tmp_path):
    states, losses, scores = zip(*gpus(size)(whole_run, strategy, precision, tmp_path), strict=True)
    assert_matches(train(WHOLE_RUN), states, precision)
    assert_identical(states[0], net_state(torch.load(tmp_path / "last.pt", map_location="cpu")))
    (net := Net()).load_state_dict(states[0])
    (batch,), bound = global_batches(1), tolerance(precision)
    for rank in range(size):
        assert losses[rank] == pytest.approx([loss_of(net, batch).item()] * 2, rel=bound)
        expected = net(*batch[:2])[rank::size]
        assert (scores[rank] - expected).norm() < bound * expected.norm()


def validate_on_gpu(strategy):
    trainer = make_trainer(strategy, accelerator=GPUs(), use_distributed_sampler=True)
    return trainer.validate(Counts([5]), verbose=False)[0]


@pytest.mark.parametrize("strategy", SHARE_A_CARD)
def test_each_sample_counts_once(gpus, strategy):
    for row in gpus(2)(validate_on_gpu, strategy):
        assert (row["count"], row["metric"], row["plain"]) == pytest.approx((5, 2, 2))


@pytest.mark.parametrize("precision", [extra(None), "stoke_apex_o2"])
@pytest.mark.parametrize("strategy", SHARE_A_CARD)
def test_synchronised_batchnorm(gpus, strategy, precision):
    recipe = Recipe(batchnorm=True)
    assert_matches(train(recipe), gpus(2)(fit_on_gpu, strategy, precision, recipe), precision)


def unfreeze_and_save(strategy, path):
    trainer = make_trainer(strategy, "stoke_apex_o2", accelerator=GPUs(), callbacks=all_callbacks())
    trainer.fit(Unfreezes())
    trainer.save_checkpoint(path)


@pytest.mark.filterwarnings("ignore:.* parameters were unfrozen")
@pytest.mark.parametrize("strategy", [strategy for strategy in STRATEGIES if strategy not in ZERO])
def test_unfreezing_and_saving(gpus, strategy, tmp_path):
    gpus(1)(unfreeze_and_save, strategy, tmp_path / "a.ckpt")
    saved = net_state(torch.load(tmp_path / "a.ckpt", map_location="cpu"))
    assert_matches(train(Recipe(), before_batch=unfreeze), [saved], "stoke_apex_o2")
