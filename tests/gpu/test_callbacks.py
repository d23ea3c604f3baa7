"""The callbacks that watch or change training, on the accelerator."""

import math

import pytest
import torch

from stoke_lightning.callbacks import LogSparsity, SelectiveGrad, Sparsity, WeightCompression
from tests.support.callbacks import compression, masks, watching
from tests.support.gpu import ForbidsWaits, GPUs
from tests.support.oracle import Recipe
from tests.support.runs.gpu import fit_on_gpu
from tests.support.training import SHARDED

pytestmark = pytest.mark.gpu
ENGINES = [(1, "stoke_single"), (1, "stoke_fsdp"), *((2, strategy) for strategy in ("stoke_ddp", *SHARDED))]


@pytest.fixture
def group(gpus, size):
    return gpus(size)


@pytest.mark.parametrize("precision", [None, "stoke_apex_o2"])
@pytest.mark.parametrize(("size", "strategy"), ENGINES)
def test_watching(group, strategy, precision, tmp_path):
    watching.assert_watched(group(watching.watch, strategy, precision, tmp_path, GPUs()), tmp_path, precision)


@pytest.mark.parametrize(("size", "strategy"), ENGINES)
def test_masks(group, strategy):
    masks.assert_as_plain(group(masks.train_masked, strategy, accelerator=GPUs()))


@pytest.mark.parametrize(("size", "strategy"), ENGINES)
def test_compression(group, strategy):
    compression.assert_as_plain(group(compression.compress, strategy, accelerator=GPUs()))


@pytest.mark.parametrize(
    ("strategy", "settings"),
    [("stoke_fsdp", {"cpu_offload": True}), ("stoke_deepspeed_zero2", {"offload_optimizer": "cpu"})],
)
def test_masters_on_the_host(gpus, strategy, settings):
    arguments = {"accelerator": GPUs(), "settings": settings}
    masks.assert_as_plain(gpus(2)(masks.train_masked, strategy, **arguments))
    compression.assert_as_plain(gpus(2)(compression.compress, strategy, **arguments))


@pytest.mark.parametrize("strategy", ["stoke_ddp", "stoke_fsdp"])
def test_a_bad_loss_is_named_at_the_next_check(gpus, strategy):
    for message, step, _ in gpus(2)(watching.go_bad, strategy, math.nan, accelerator=GPUs()):
        assert (message, step) == ("The loss is NaN on rank 1 at step 2 (epoch 0, batch 2).", 6)


@pytest.mark.parametrize("strategy", ["stoke_ddp", *SHARDED])
def test_steps_that_are_not_logged_never_wait_for_the_device(gpus, strategy, tmp_path):
    changers = [Sparsity(0.5, params="*hidden*weight"), SelectiveGrad("*features.weight"), WeightCompression()]
    callbacks = [*watching.watchers(tmp_path, 4), *changers, LogSparsity(4), ForbidsWaits((5, 6, 10, 11))]
    (state,) = gpus(1)(fit_on_gpu, strategy, "stoke_amp", Recipe("AdamW", clip=0.5), callbacks)
    assert int(torch.count_nonzero(state["hidden.0.weight"])) == 111
