"""`stoke_dp` and `stoke_pipe` on two devices, or on one that is listed twice, and the step on two devices."""

import pytest
import torch
from torch import nn

from stoke_lightning.callbacks import EMALoss, SyncedLoss, WeightEMA
from stoke_lightning.distributed.ranks import Ranks
from stoke_lightning.engines.base import Engine
from stoke_lightning.modules.casting import Casting
from stoke_lightning.optim.scaler import LossScaler
from stoke_lightning.optim.step import OptimizerStep, StepOptions
from tests.support.gpu import TYPE, ForbidsWaits, GPUs
from tests.support.models import tokens as weights
from tests.support.models.uneven import Reports, Tokens
from tests.support.oracle import Recipe, snapshot, train
from tests.support.runs.checkpoints import FIXTURES, RECIPE, all_callbacks
from tests.support.runs.matrix import PRECISIONS
from tests.support.runs.one_process import BOTH, SHORT, on_two
from tests.support.training import Model, assert_matches, assert_plain, make_trainer

pytestmark = pytest.mark.gpu


def fit_on_gpu(strategy, precision, recipe, callbacks=(), path=None, model=Model):
    model, seen = model(recipe), set()
    trainer = on_two(strategy, precision, recipe, accelerator=GPUs(), callbacks=list(callbacks))
    with model.net.hidden[2].register_forward_hook(lambda _, args, output: seen.add((len(output), output.device.type))):
        trainer.fit(model, ckpt_path=path)
    assert seen == {(6, TYPE)}
    assert_plain(model)
    return [snapshot(model.net)]


@pytest.mark.parametrize("recipe", [Recipe(), Recipe("AdamW", batches=8, accumulate=2, clip=0.5)])
@pytest.mark.parametrize("precision", [None, *PRECISIONS])
@pytest.mark.parametrize("strategy", BOTH)
def test_every_precision(strategy, precision, recipe):
    reference = train(recipe, torch.half if precision == "stoke_apex_o3" else torch.float32)
    assert_matches(reference, fit_on_gpu(strategy, precision, recipe), precision)


@pytest.mark.parametrize("precision", [None, "stoke_amp", "stoke_apex_o2"])
@pytest.mark.parametrize("strategy", BOTH)
def test_a_step_with_adamw_never_waits_for_the_device(strategy, precision):
    recipe, callbacks = Recipe("AdamW", clip=0.5), [SyncedLoss(), EMALoss(), WeightEMA(use_for=[]), ForbidsWaits()]
    assert_matches(train(recipe), fit_on_gpu(strategy, precision, recipe, callbacks), precision)


@pytest.mark.parametrize("strategy", BOTH)
def test_a_checkpoint_from_cpu_ranks_resumes(strategy):
    states = fit_on_gpu(strategy, "stoke_apex_o2", RECIPE, all_callbacks(), FIXTURES / "version1.ckpt")
    assert_matches(train(RECIPE), states, "stoke_apex_o2")


@pytest.mark.parametrize("strategy", BOTH)
def test_loss_weights_on_the_device(strategy):
    assert_matches(weights.plain(weights.RECIPE), fit_on_gpu(strategy, None, weights.RECIPE, model=Tokens))


@pytest.mark.parametrize("strategy", BOTH)
def test_logs_metrics_and_predictions_are_those_of_one_device(strategy):
    results = []
    for build, name in ((make_trainer, "stoke_single"), (on_two, strategy)):
        (trainer := build(name, None, SHORT, accelerator=GPUs(), num_sanity_val_steps=0)).fit(model := Reports())
        results.append((model.rows, dict(trainer.callback_metrics), trainer.predict(model)))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(("last", "expected"), [(4.0, [-0.6, -0.8]), (torch.inf, [0.0, 0.0])])
def test_a_step_on_gradients_that_lie_on_two_devices(last, expected):
    """The host stands in for a second GPU."""
    home = torch.device(TYPE, 0)
    module = nn.ParameterList([torch.zeros(1, device=home), torch.zeros(1)])
    optimizer, engine = torch.optim.SGD(module.parameters(), lr=1), Engine(Ranks(home))
    engine.wrap(module, [optimizer], Casting())
    step = OptimizerStep(engine, [optimizer], LossScaler(), StepOptions())
    step.backward((3 * module[0] + last * module[1].to(home)).sum(), torch.Tensor.backward)
    step.step(optimizer, lambda: None, lambda: step.clip_by_norm(optimizer, 1.0))
    engine.unwrap()
    assert [param.item() for param in module] == pytest.approx(expected)
