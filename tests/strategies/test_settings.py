"""Each setting of a distributed strategy takes effect, and the weights stay right."""

import warnings

import lightning as L
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from stoke_lightning import StokeOSSSDDPStrategy
from tests.support.models.variations import Unfreezes, differs_by_rank, unfreeze
from tests.support.oracle import Net, Recipe, between, global_batches, loss_of, snapshot, train
from tests.support.ranks import rank
from tests.support.runs.settings import WINDOWS, compare, rounding
from tests.support.training import (
    DISTRIBUTED,
    OSS,
    SHARDED_WEIGHTS,
    Model,
    assert_identical,
    assert_matches,
    fit,
    make_trainer,
)


@pytest.mark.slow
@pytest.mark.parametrize("precision", [None, "stoke_apex_o2"])
@pytest.mark.parametrize("strategy", [strategy for strategy in DISTRIBUTED if strategy != "stoke_horovod"])
def test_without_no_sync_every_batch_reduces(run, strategy, precision):
    held_back, reduced = (compare(run, strategy, {"no_sync": value}, precision)[1] for value in (True, False))
    assert strategy in SHARDED_WEIGHTS or held_back[1] == 0
    assert reduced[1] > held_back[1]


@pytest.mark.parametrize("strategy", ["stoke_ddp", "stoke_oss"])
def test_small_buckets_mean_more_collectives(run, strategy):
    default, changed = compare(run, strategy, {"bucket_cap_mb": "1e-4"})
    assert changed[2] > default[2]


@pytest.mark.parametrize("precision", [None, "stoke_apex_o2"])
def test_larger_reduce_buffers_mean_fewer_collectives(run, precision):
    runs = [compare(run, "stoke_oss_sddp", {"reduce_buffer_size": size}, precision) for size in (0, 100, 2**23)]
    none, small, large = (changed[2] for _, changed in runs)
    assert none > small > large == runs[0][0][2]


def wrapper_attribute(strategy, settings, name):
    seen = []
    look = L.pytorch.callbacks.LambdaCallback(on_train_end=lambda t, _: seen.append(getattr(t.model, name)))
    return fit(strategy, None, WINDOWS, settings=settings, callbacks=[look]), seen[0]


@pytest.mark.parametrize(
    ("settings", "name", "value"),
    [
        ({}, "gradient_as_bucket_view", True),
        ({"gradient_as_bucket_view": False}, "gradient_as_bucket_view", False),
        ({"static_graph": True}, "static_graph", True),
        ({"ddp_kwargs": {"dim": 1}}, "dim", 1),
    ],
)
@pytest.mark.parametrize("strategy", ["stoke_ddp", "stoke_oss"])
def test_ddp_arguments_reach_ddp(run, strategy, settings, name, value):
    states, values = zip(*run(wrapper_attribute, strategy, settings, name), strict=True)
    assert values == (value, value)
    assert_matches(train(WINDOWS), states)


def wrappers(strategy):
    seen = []
    look = L.pytorch.callbacks.LambdaCallback(on_train_end=lambda t, _: seen.extend(type(t.model).__mro__))
    trainer = make_trainer(strategy, max_steps=1, callbacks=[look])
    trainer.fit(Model())
    assert trainer.strategy.wrap_order == trainer.strategy.engine.wrap_order
    return [f"{cls.__module__.partition('.')[0]}.{cls.__name__}" for cls in seen], trainer.strategy.wrap_order


@pytest.mark.parametrize(
    ("strategy", "wrapper", "order"),
    [
        ("stoke_single", "tests.Model", ("cast", "optimizer")),
        ("stoke_ddp", "torch.DistributedDataParallel", ("cast", "model", "optimizer")),
        ("stoke_oss", "torch.DistributedDataParallel", ("cast", "model", "optimizer")),
        ("stoke_oss_sddp", "fairscale.ShardedDataParallel", ("cast", "optimizer", "model")),
    ],
)
def test_each_strategy_runs_its_engine_in_its_order(run, strategy, wrapper, order):
    classes, found = run(wrappers, strategy)[0]
    assert wrapper in classes
    assert found == order


class Counts(Model):
    """A buffer that each rank changes in its own way."""

    def __init__(self, recipe):
        super().__init__(recipe)
        self.net.register_buffer("count", torch.zeros(()))

    def training_step(self, batch):
        self.seen = [*getattr(self, "seen", []), float(self.net.count)]
        self.net.count += rank() + 1
        return super().training_step(batch)

    def on_validation_epoch_start(self):
        self.validated = float(self.net.count)


def buffers_seen(strategy, broadcast):
    model = Counts(Recipe(batches=3))
    make_trainer(strategy, settings={"broadcast_buffers": broadcast}, max_epochs=1).fit(model)
    return model.seen, model.validated


@pytest.mark.parametrize("strategy", DISTRIBUTED)
def test_broadcast_buffers(run, strategy):
    assert run(buffers_seen, strategy, True) == [([0, 1, 2], 3), ([0, 1, 2], 3)]
    assert run(buffers_seen, strategy, False) == [([0, 1, 2], 3), ([0, 2, 4], 6)]


class Caches(Counts):
    """As a mask or a rotary cache, which fits the rank's last batch: of other shapes, or not yet made."""

    def __init__(self, recipe):
        super().__init__(recipe)
        self.register_buffer("mask", torch.ones(0))
        self.register_buffer("positions", None, persistent=False)

    def training_step(self, batch):
        assert self.mask.tolist() == [rank()] * len(self.mask)
        self.mask = torch.full((self.global_step + 1 + rank(),), float(rank()))
        self.positions = torch.arange(3) if rank() == 1 else None
        return super().training_step(batch)


def with_caches(strategy):
    model = Caches(Recipe(batches=3))
    for _ in range(2):
        make_trainer(strategy, max_epochs=1).fit(model)
    return model.seen, model.mask.tolist()


@pytest.mark.parametrize("strategy", DISTRIBUTED)
def test_buffers_whose_shapes_differ_stay_with_their_ranks(run, strategy):
    assert run(with_caches, strategy) == [([0, 1, 2, 3, 4, 5], [0] * 3), ([0, 1, 2, 3, 4, 5], [1] * 4)]


def with_extras(net):
    net.rare, net.never = nn.Parameter(torch.ones(3)), nn.Parameter(torch.ones(3))
    return net


def rare_loss(net, row_rank, index):
    """Only rank 1 uses it, and only in a window's first batch."""
    return net.rare.float().square().sum() if row_rank == 1 and index % 2 == 0 else 0


class Branches(Model):
    def __init__(self, recipe):
        super().__init__(recipe)
        with_extras(self.net)

    def training_step(self, batch, index):
        return super().training_step(batch) + rare_loss(self.net, rank(), index)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, weight_decay=0.1)


@pytest.mark.parametrize(("precision", "finds"), [(None, True), ("stoke_apex_o2", None)])
@pytest.mark.parametrize(
    ("strategy", "settings"), [*((name, {}) for name in DISTRIBUTED), ("stoke_oss_sddp", {"reduce_buffer_size": 100})]
)
def test_unused_parameters(run, strategy, settings, precision, finds):
    net = with_extras(Net())
    start, optimizer = snapshot(net), torch.optim.SGD(net.parameters(), lr=0.1, weight_decay=0.1)
    for index, batch in enumerate(global_batches(6)):
        ((loss_of(net, batch) + rare_loss(net, 1, index) / 2) / 2).backward()
        if index % 2:
            optimizer.step()
            optimizer.zero_grad()
    settings = {**settings, "find_unused_parameters": finds}
    states = run(fit, strategy, precision, Recipe(epochs=1, accumulate=2), model=Branches, settings=settings)
    assert_matches(between(start, snapshot(net)), states, precision)
    assert torch.equal(states[0]["never"], start["never"])


def fails(strategy, model, error, message, precision=None, recipe=None, settings=None):
    module = model(recipe)
    with pytest.raises(error, match=message):
        make_trainer(strategy, precision, recipe, settings).fit(module)
    return module.trainer.global_step, snapshot(module.net)


class OrderByRank(Model):
    """Two weights of one shape, whose gradients appear in another order on each rank."""

    def __init__(self, recipe):
        super().__init__(recipe)
        self.net = nn.ParameterList([torch.zeros(3) for _ in range(4)])

    def training_step(self, batch):
        order = range(4) if rank() == 0 else reversed(range(4))
        return sum((index * self.net[index]).sum() for index in order)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1.0)


@pytest.mark.parametrize("strategy", DISTRIBUTED)
def test_gradients_that_ranks_compute_in_different_orders_are_not_mixed_up(run, strategy):
    for state in run(fit, strategy, model=OrderByRank, max_steps=3, limit_val_batches=0):
        assert [value.tolist() for value in state.values()] == [[-3.0 * index] * 3 for index in range(4)]


class TwoGradients(Model):
    def training_step(self, batch):
        zero = torch.zeros((), requires_grad=True)
        return sum(checkpoint(lambda z: z + loss_of(self.net, batch) / 2, zero, use_reentrant=True) for _ in range(2))


@pytest.mark.parametrize("strategy", ["stoke_oss_sddp", "stoke_horovod", "stoke_deepspeed_zero2"])
def test_two_gradients_for_a_weight_in_one_backward(run, strategy):
    assert_matches(train(Recipe()), run(fit, strategy, model=TwoGradients))
    states = run(fit, strategy, model=TwoGradients, settings={"find_unused_parameters": True})
    assert_matches(train(Recipe()), states)


@pytest.mark.parametrize(
    ("strategy", "setting", "rounded"),
    [
        *((strategy, "broadcast_fp16", {"weights": True, "grads": False}) for strategy in OSS),
        ("stoke_oss_sddp", "reduce_fp16", {"weights": False, "grads": True}),
    ],
)
def test_fp16_transfers(run, strategy, setting, rounded):
    states, seen = zip(*run(rounding, strategy, {setting: True}), strict=True)
    assert seen == (rounded, rounded)
    assert_matches(train(Recipe()), states, "stoke_amp")


def first_weights(strategy, settings):
    seen = []
    look = L.pytorch.callbacks.LambdaCallback(on_fit_start=lambda _, module: seen.append(snapshot(module.net)))
    fit(strategy, model=differs_by_rank, settings=settings, callbacks=[look], max_steps=1)
    return seen[0]


@pytest.mark.parametrize(
    ("strategy", "settings"),
    [("stoke_oss_sddp", {"sync_models_at_startup": False}), ("stoke_ddp", {"ddp_kwargs": {"init_sync": False}})],
)
def test_without_sync_at_startup_ranks_start_from_their_own_weights(run, strategy, settings):
    for index, state in enumerate(run(first_weights, strategy, settings)):
        assert_identical(state, snapshot(Net(seed=index)))


def unfreezing_warnings(strategy, settings):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        state = fit(strategy, model=Unfreezes, settings=settings)
    return state, sum("unfrozen" in str(warning.message) for warning in caught)


@pytest.mark.parametrize("warn", [True, False])
def test_sddp_warns_of_unfreezing_when_asked(run, warn):
    settings = {"warn_on_trainable_params_changed": warn, "reduce_buffer_size": 100}
    states, counts = zip(*run(unfreezing_warnings, "stoke_oss_sddp", settings), strict=True)
    assert counts == (warn, warn)
    assert_matches(train(Recipe(), before_batch=unfreeze), states)


def test_sddp_refuses_unfreezing_without_auto_refresh(run):
    settings = {"auto_refresh_trainable": False}
    run(fails, "stoke_oss_sddp", Unfreezes, RuntimeError, "hidden.0.bias.*auto_refresh_trainable", settings=settings)


def test_reduce_buffers_refuse_mixed_types_and_give_the_weights_back(run):
    arguments = {"precision": "stoke_apex_o2", "recipe": Recipe(batchnorm=True), "settings": {"reduce_buffer_size": 9}}
    for _, state in run(fails, "stoke_oss_sddp", Model, ValueError, "one type.*reduce_buffer_size=0", **arguments):
        assert_identical(state, snapshot(Net(batchnorm=True)))


def other_world_size():
    trainer = L.Trainer(strategy=StokeOSSSDDPStrategy(), accelerator="cpu", devices=3, logger=False)
    with pytest.raises(RuntimeError, match=r"gloo group of 2 ranks already.*3 ranks"):
        trainer.fit(Model())


def test_a_process_group_of_another_size_is_refused(ranks):
    ranks(2)(other_world_size)
