"""Lightning's callbacks and tools give what they give on one device with no Stoke name, or are refused."""

import functools

import pytest
import torch
from lightning.pytorch.callbacks import (
    BaseFinetuning,
    EarlyStopping,
    GradientAccumulationScheduler,
    LearningRateMonitor,
    ModelSummary,
    StochasticWeightAveraging,
    WeightAveraging,
)
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.tuner import Tuner
from torch import nn

from tests.support.oracle import Net, Recipe, between, snapshot, train
from tests.support.training import STRATEGIES, Model, assert_matches, fit, make_trainer


@functools.cache
def stock(function, *args):
    return function("auto", *args)


def ending_at(state, start=None):
    return between(start or snapshot(Net()), state)


class Summary(ModelSummary):
    def summarize(self, summary_data, total_parameters, trainable_parameters, *_, **__):
        self.seen = dict(summary_data)["Params"], total_parameters, trainable_parameters


def watched(strategy):
    module, summary = Model(Recipe(batches=4, one_cycle=True)), Summary(max_depth=2)
    module.example_input_array = tuple(next(iter(module.train_dataloader()))[:2])
    module.forward = lambda *inputs: module.net(*inputs)
    rates, stopping = LearningRateMonitor("step"), EarlyStopping("val_loss", min_delta=0.45, patience=1)
    callbacks = [summary, rates, stopping, GradientAccumulationScheduler({0: 2, 1: 1})]
    arguments = {"logger": DummyLogger(), "log_every_n_steps": 1, "enable_model_summary": True, "max_epochs": 9}
    make_trainer(strategy, callbacks=callbacks, **arguments).fit(module)
    return snapshot(module.net), rates.lrs, stopping.stopped_epoch, getattr(summary, "seen", None)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_early_stopping_rates_accumulation_and_summary(run, strategy):
    state, rates, epoch, summary = stock(watched)
    assert 0 < epoch < 8
    states, all_rates, epochs, summaries = zip(*run(watched, strategy), strict=True)
    assert_matches(ending_at(state), states)
    assert (set(epochs), all_rates[0], summaries[0]) == ({epoch}, rates, summary)


class Finetuning(BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze([module.net.features, module.net.norm])

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group([module.net.features, module.net.norm], optimizer, lr=0.05)


class ZeroBiases(Model):
    """Lightning leaves out an unfrozen parameter that has the values of one in the optimizer."""

    def __init__(self, recipe):
        super().__init__(recipe)
        self.net.spare = nn.Parameter(torch.zeros(13))

    def training_step(self, batch):
        return super().training_step(batch) + 0 * self.net.spare.sum()


def finetuned(strategy, precision):
    state = fit(strategy, precision, Recipe(), ZeroBiases, callbacks=[Finetuning()])
    return {key: value for key, value in state.items() if key != "spare"}


@pytest.mark.filterwarnings("ignore:.* parameters were unfrozen")
@pytest.mark.parametrize("precision", [None, "stoke_apex_o2"])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_finetuning_adds_a_group(run, strategy, precision):
    net = Net()
    backbone = [*net.features.requires_grad_(False).parameters(), *net.norm.requires_grad_(False).parameters()]

    def unfreeze(net, optimizer, batch):
        if batch == 6:
            optimizer.add_param_group({"params": [param.requires_grad_() for param in backbone], "lr": 0.05})

    assert_matches(train(Recipe(), net=net, before_batch=unfreeze), run(finetuned, strategy, precision), precision)


def averaged(strategy, kind):
    recipe = Recipe(batches=4, epochs=4, batchnorm=kind == "with BatchNorm")
    callback = WeightAveraging() if kind == "WeightAveraging" else StochasticWeightAveraging(0.05, swa_epoch_start=2)
    return fit(strategy, None, recipe, callbacks=[callback])


@pytest.mark.parametrize("kind", ["WeightAveraging", "stochastic", "with BatchNorm"])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_weight_averages(run, strategy, kind):
    start = snapshot(Net(batchnorm=kind == "with BatchNorm"))
    assert_matches(ending_at(stock(averaged, kind), start), run(averaged, strategy, kind))


def refused(strategy, precision, callback, settings=None):
    with pytest.raises(ValueError, match=f"{type(callback).__name__} cannot run under") as caught:
        fit(strategy, precision, callbacks=[callback], settings=settings)
    return str(caught.value)


@pytest.mark.parametrize(
    ("strategy", "precision", "settings"),
    [
        ("stoke_fsdp", "stoke_apex_o2", None),
        ("stoke_single", "stoke_apex_o2", None),
        ("stoke_oss", None, {"broadcast_fp16": True}),
    ],
)
def test_averages_of_rounded_weights_are_refused(run, strategy, precision, settings):
    for callback in (WeightAveraging(), StochasticWeightAveraging(0.05)):
        assert "WeightEMA" in run(refused, strategy, precision, callback, settings)[0]


class Tuned(Model):
    lr, batch_size = 0.1, 2

    def configure_optimizers(self):
        return Recipe(options={"lr": self.lr}).make_optimizer(self.net)


def tuned(strategy, precision, folder):
    module, trainer = Tuned(Recipe(batches=7)), make_trainer(strategy, precision, default_root_dir=folder)
    finder = Tuner(trainer).lr_find(module, min_lr=1e-3, max_lr=0.2, num_training=14)
    after_search = snapshot(module.net)
    trainer.fit(module)
    return finder.results["loss"], module.lr, after_search, snapshot(module.net)


@pytest.mark.parametrize("precision", [None, "stoke_apex_o2"])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_the_rate_finder_follows_the_whole_batch_and_leaves_no_trace(run, strategy, precision, tmp_path_factory):
    losses, rates, searched, states = zip(*run(tuned, strategy, precision, tmp_path_factory.mktemp("f")), strict=True)
    expected = stock(tuned, None, tmp_path_factory.getbasetemp())
    assert losses[0] == pytest.approx(expected[0], rel=1e-2 if precision else 1e-5)
    assert set(rates) == {expected[1]} != {Tuned.lr}
    torch.testing.assert_close(searched[0], snapshot(Net()), rtol=0, atol=0)
    assert_matches(train(Recipe(options={"lr": rates[0]}, batches=7)), states, precision)


def scaled(strategy, precision, folder):
    module, trainer = Tuned(), make_trainer(strategy, precision, default_root_dir=folder)
    if trainer.world_size > 1:
        with pytest.raises(ValueError, match="not supported with distributed"):
            Tuner(trainer).scale_batch_size(module)
    else:
        assert Tuner(trainer).scale_batch_size(module, max_trials=2) > 2
    trainer.fit(module)
    return snapshot(module.net)


@pytest.mark.parametrize("strategy", ["stoke_single", "stoke_fsdp"])
def test_the_batch_size_finder_runs_on_one_device_and_lightning_refuses_it_on_more(run, strategy, tmp_path):
    assert_matches(train(Recipe()), run(scaled, strategy, "stoke_apex_o2", tmp_path), "stoke_apex_o2")
