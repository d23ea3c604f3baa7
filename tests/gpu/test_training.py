"""The CUDA path, on one GPU: NCCL with one rank, and gloo with two ranks that share the card."""

import lightning as L
import pytest
import torch

from stoke_lightning.callbacks import EMALoss, SyncedLoss, WeightEMA
from stoke_lightning.registry import PRECISIONS
from tests.checkpoint.test_neutral_file import FIXTURES, RECIPE, all_callbacks, net_state
from tests.checkpoint.test_safe_saves import PLUGINS
from tests.core import test_loss_weight as weights
from tests.core.test_step import Unfreezes, unfreeze
from tests.data.test_evaluation import Counts
from tests.support.oracle import Recipe, snapshot, train
from tests.support.ranks import world_size
from tests.support.training import CLASSES, DISTRIBUTED, FSDP, STRATEGIES, ZERO, Model, assert_matches, make_trainer

pytestmark = pytest.mark.gpu
# Horovod needs its NCCL build here (`make test HOROVOD_ARGS=--nccl`), and NCCL a card for each rank.
SHARE_A_CARD = [strategy for strategy in DISTRIBUTED if strategy != "stoke_horovod"]


class OneCard(L.pytorch.accelerators.CUDAAccelerator):
    """Lightning refuses to list a device twice."""

    @staticmethod
    def parse_devices(devices):
        return [0] * devices


@pytest.fixture(autouse=True)
def horovod_is_built_for_gpus(request):
    wanted = request.node.callspec.params.get("strategy") == "stoke_horovod"
    if wanted and not pytest.importorskip("horovod.torch").nccl_built():
        pytest.skip("needs Horovod's NCCL build")


def fit_on_gpu(strategy, precision, recipe, callbacks=(), path=None, settings=None, model=Model):
    model = model(recipe)
    trainer = make_trainer(strategy, precision, recipe, settings, accelerator=OneCard(), callbacks=list(callbacks))
    assert isinstance(trainer.strategy, CLASSES[strategy]) and trainer.world_size == world_size()
    trainer.fit(model, ckpt_path=path)
    return snapshot(model.net)


@pytest.mark.parametrize("recipe", [Recipe(), Recipe("AdamW", {"fused": True}, batches=8, accumulate=2, clip=0.5)])
@pytest.mark.parametrize("precision", [None, *PRECISIONS])
@pytest.mark.parametrize(("size", "strategy"), [*((1, s) for s in STRATEGIES), *((2, s) for s in SHARE_A_CARD)])
def test_every_pair(nccl, ranks, size, strategy, precision, recipe):
    states = (nccl if size == 1 else ranks(2))(fit_on_gpu, strategy, precision, recipe)
    assert_matches(train(recipe, torch.half if precision == "stoke_apex_o3" else torch.float32), states, precision)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_checkpoint_from_cpu_ranks_resumes(nccl, strategy):
    states = nccl(fit_on_gpu, strategy, "stoke_apex_o2", RECIPE, all_callbacks(), FIXTURES / "version1.ckpt")
    assert_matches(train(RECIPE), states, "stoke_apex_o2")


def stop_and_resume(strategy, kind, path):
    def trainer(**arguments):
        return make_trainer(strategy, recipe=RECIPE, accelerator=OneCard(), plugins=[PLUGINS[kind]()], **arguments)

    (first := trainer(max_steps=1)).fit(Model(RECIPE))
    first.save_checkpoint(path)
    trainer().fit(model := Model(RECIPE, seed=5), ckpt_path=path)
    return snapshot(model.net)


@pytest.mark.parametrize("kind", PLUGINS)
@pytest.mark.parametrize("strategy", SHARE_A_CARD)
def test_a_checkpoint_from_the_device_resumes_in_mid_epoch(ranks, strategy, kind, tmp_path):
    assert_matches(train(RECIPE), ranks(2)(stop_and_resume, strategy, kind, tmp_path / "a.ckpt"))


@pytest.mark.parametrize("precision", [None, "stoke_amp", "stoke_apex_o2"])
@pytest.mark.parametrize(
    ("strategy", "settings"),
    [
        *((strategy, {"cpu_offload": True}) for strategy in FSDP),
        *((strategy, {"offload_optimizer": "cpu"}) for strategy in ZERO),
        (ZERO[2], {"offload_optimizer": "cpu", "offload_parameters": "cpu"}),
    ],
)
def test_offloading_to_the_host(nccl, ranks, strategy, settings, precision):
    recipe = Recipe("AdamW", accumulate=2, clip=0.5)
    for group in (nccl, ranks(2)):
        states = group(fit_on_gpu, strategy, precision, recipe, [WeightEMA()], settings=settings)
        assert_matches(train(recipe), states, precision)


class ForbidsSyncs(L.Callback):
    """From the start of a batch until the other callbacks have seen its end, once the first batches are over.

    Not in steps 4 and 8, after which the strategies that cut weights up compare the ranks' calls.
    """

    steps = (5, 6, 10, 11, 12)

    def on_train_batch_start(self, trainer, module, batch, index):
        torch.cuda.set_sync_debug_mode("error" if trainer.global_step + 1 in self.steps else "default")

    def on_train_batch_end(self, *_):
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("precision", [None, "stoke_bf16", "stoke_amp", "stoke_apex_o2"])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_step_with_adamw_never_waits_for_the_device(nccl, strategy, precision):
    recipe, callbacks = Recipe("AdamW", clip=0.5), [SyncedLoss(), EMALoss(), WeightEMA(use_for=[])]
    states = nccl(fit_on_gpu, strategy, precision, recipe, [*callbacks, ForbidsSyncs()])
    assert_matches(train(recipe), states, precision)


@pytest.mark.parametrize("precision", [None, "stoke_apex_o2"])
@pytest.mark.parametrize("strategy", SHARE_A_CARD)
def test_loss_weights_on_the_device(ranks, strategy, precision):
    states = ranks(2)(fit_on_gpu, strategy, precision, weights.RECIPE, [SyncedLoss()], model=weights.Tokens)
    assert_matches(weights.plain(weights.RECIPE), states, precision)


class WeighsOnTheDevice(Model):
    def training_step(self, batch):
        return {"loss": super().training_step(batch), "loss_weight": (batch[2] >= 0).sum()}


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_weighted_step_never_waits_for_the_device(nccl, strategy):
    recipe, callbacks = Recipe("AdamW", clip=0.5), [SyncedLoss(), ForbidsSyncs()]
    assert_matches(train(recipe), nccl(fit_on_gpu, strategy, None, recipe, callbacks, model=WeighsOnTheDevice))


def validate_on_gpu(strategy):
    trainer = make_trainer(strategy, accelerator=OneCard(), use_distributed_sampler=True)
    return trainer.validate(Counts([5]), verbose=False)[0]


@pytest.mark.parametrize("strategy", SHARE_A_CARD)
def test_each_sample_counts_once(ranks, strategy):
    for row in ranks(2)(validate_on_gpu, strategy):
        assert (row["count"], row["metric"], row["plain"]) == pytest.approx((5, 2, 2))


@pytest.mark.parametrize("precision", [None, "stoke_apex_o2"])
@pytest.mark.parametrize("strategy", SHARE_A_CARD)
def test_synchronised_batchnorm(ranks, strategy, precision):
    recipe = Recipe(batchnorm=True)
    assert_matches(train(recipe), ranks(2)(fit_on_gpu, strategy, precision, recipe), precision)


def unfreeze_and_save(strategy, path):
    trainer = make_trainer(strategy, "stoke_apex_o2", accelerator=OneCard(), callbacks=all_callbacks())
    trainer.fit(Unfreezes())
    trainer.save_checkpoint(path)


@pytest.mark.parametrize("strategy", [strategy for strategy in STRATEGIES if strategy not in ZERO])
def test_unfreezing_and_saving(nccl, strategy, tmp_path):
    nccl(unfreeze_and_save, strategy, tmp_path / "a.ckpt")
    saved = net_state(torch.load(tmp_path / "a.ckpt", map_location="cpu"))
    assert_matches(train(Recipe(), before_batch=unfreeze), [saved], "stoke_apex_o2")
