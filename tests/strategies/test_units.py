"""The strategies that cut weights up: units, their settings, and code that expects whole weights."""

import copy
import time
from collections import OrderedDict

import lightning as L
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from stoke_lightning import full_weights
from stoke_lightning.engines.units.choice import assign_parameters, choose_blocks
from tests.support.models import wide_blocks
from tests.support.models.stack import (
    WAYS_TO_USE_BLOCKS,
    Stacked,
    a_skipped_and_a_frozen_block,
    block,
    fit_stack,
    plain_loop,
)
from tests.support.oracle import Net, Recipe, global_batches, snapshot, train
from tests.support.ranks import rank
from tests.support.runs.settings import WINDOWS, SeesRounding, compare
from tests.support.traffic import RecordsTraffic
from tests.support.training import (
    FSDP,
    SHARDED_WEIGHTS,
    ZERO,
    Model,
    assert_matches,
    assert_plain,
    fit,
    held_of,
    make_trainer,
    my_batches,
)


def unit_names(root, wanted=None):
    names = {module: name for name, module in root.named_modules()}
    assigned = assign_parameters(root, choose_blocks(root, wanted))
    return {names[module]: len(slots) for module, slots in assigned.items()}


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.attention = nn.Embedding(5, 7), nn.MultiheadAttention(7, 1)
        self.stages = nn.Sequential(nn.Sequential(*(block() for _ in range(3))), nn.Linear(7, 5))
        self.stages[1].weight = self.embedding.weight
        self.heads = nn.ModuleDict({name: nn.Linear(7, 1) for name in "abc"})


def test_default_units_are_the_repeated_modules_and_ties_lie_in_the_root():
    assert unit_names(Mixed()) == {"": 11, "stages.0.0": 4, "stages.0.1": 4, "stages.0.2": 4, "stages.1": 1}


def test_units_by_class_and_by_name():
    assert unit_names(Mixed(), ["multiheadattention", "stages.*"]) == {
        "": 7,
        "attention": 4,
        "stages.0": 12,
        "stages.1": 1,
    }
    with pytest.raises(ValueError, match=r"'Linaer'.*Did you mean 'Linear'.*Embedding, Linear"):
        unit_names(Mixed(), ["Linaer"])


@pytest.mark.parametrize("loss", WAYS_TO_USE_BLOCKS)
@pytest.mark.parametrize("no_sync", [False, True])
@pytest.mark.parametrize("strategy", SHARDED_WEIGHTS)
def test_ways_to_use_blocks(run, strategy, no_sync, loss):
    settings = {"no_sync": no_sync, **({"param_persistence_threshold": 0} if strategy in ZERO else {})}
    assert_matches(plain_loop(loss), run(fit_stack, strategy, loss, settings))


class ClearsByName(Model):
    def __init__(self, recipe, clear):
        super().__init__(recipe)
        self.clear = clear

    def optimizer_zero_grad(self, *_):
        for name, param in self.named_parameters():
            owner, _, attribute = name.rpartition(".")
            if param.grad is not None:
                self.clear(getattr(self.get_submodule(owner), attribute))


def to_none(weight):
    weight.grad = None


def to_zero(weight):
    weight.grad.zero_()


def fit_clearing(strategy, precision, clear):
    return fit(strategy, precision, WINDOWS, model=lambda recipe: ClearsByName(recipe, clear))


@pytest.mark.parametrize(("precision", "clear"), [(None, to_none), (None, to_zero), ("stoke_apex_o2", to_none)])
@pytest.mark.parametrize("strategy", SHARDED_WEIGHTS)
def test_gradients_cleared_through_attributes(run, strategy, precision, clear):
    assert_matches(train(WINDOWS), run(fit_clearing, strategy, precision, clear), precision)


def a_penalty_on_parameters(net, rows):
    return net(net.first(rows)).mean() + sum(param.square().sum() for param in net.parameters())


def a_change_after_the_gather(net, rows):
    hidden = net.first(rows)
    hidden = net.blocks[0](hidden)
    for param in (*net.first.parameters(), *net.blocks[0].parameters()):
        param.data.mul_(0.5)
    return net.blocks[0](net.first(hidden)).mean()


def a_change_to_a_gathered_weight(net, rows):
    net.first.weight.data.mul_(0.5)
    return (rows @ net.first.weight + net.first.bias).mean()


def a_copy(net, rows):
    return (copy.deepcopy(net)(net.first(rows)) + copy.deepcopy(net.first)(rows)).square().mean()


def a_weight_outside_its_unit(net, rows):
    return (net.first(rows) @ net.blocks[0][2].weight).mean()


@pytest.mark.parametrize(
    "loss",
    [
        a_penalty_on_parameters,
        a_change_after_the_gather,
        a_change_to_a_gathered_weight,
        a_copy,
        a_weight_outside_its_unit,
    ],
)
@pytest.mark.parametrize("stays_gathered", [False, True])
@pytest.mark.parametrize("strategy", FSDP)
def test_parameters_used_and_changed_within_a_step(run, strategy, stays_gathered, loss):
    settings = {"reshard_after_forward": not stays_gathered, "no_sync": stays_gathered}
    assert_matches(plain_loop(loss), run(fit_stack, strategy, loss, settings))


class SwapsWeights(Model):
    def on_validation_epoch_start(self):
        for param in self.parameters():
            param.data.mul_(2)

    def validation_step(self, batch):
        with full_weights(self):
            self.net.head.bias.data[0] += 1
        super().validation_step(batch)


def validate_swapped(strategy):
    return make_trainer(strategy).validate(SwapsWeights(), verbose=False)[0]["val_loss"]


@pytest.mark.parametrize("strategy", SHARDED_WEIGHTS)
def test_evaluation_sees_the_changes_that_its_hooks_make(run, strategy):
    assert run(validate_swapped, strategy) == pytest.approx([validate_swapped("stoke_single")] * 2)


def gathered_bytes(strategy, settings):
    """When the last block runs, and when backward reaches the first: the blocks whose weights take memory."""
    weights, counts, model = {}, [], Stacked(a_skipped_and_a_frozen_block)

    def count(*_):
        counts.append([index for index, weight in weights.items() if weight.untyped_storage().nbytes()])

    for index, layer in enumerate(model.net.blocks[:3]):
        layer[0].register_forward_pre_hook(lambda module, _, index=index: weights.update({index: module.weight}))
    model.net.blocks[3].inner.register_forward_pre_hook(count)
    model.net.blocks[0][2].register_forward_hook(lambda _, __, output: output.register_hook(count) and None)
    make_trainer(strategy, settings=settings, max_steps=2).fit(model, my_batches(2))
    return counts[2:]


@pytest.mark.parametrize("strategy", SHARDED_WEIGHTS)
def test_a_block_is_whole_only_while_it_runs(run, strategy):
    assert run(gathered_bytes, strategy, {})[0] == [[], [0]]


@pytest.mark.parametrize("strategy", FSDP)
def test_without_resharding_blocks_stay_whole_until_their_backward(run, strategy):
    assert run(gathered_bytes, strategy, {"reshard_after_forward": False})[0] == [[0, 1, 2], [0]]
    default, changed = compare(run, strategy, {"reshard_after_forward": False})
    assert changed[1] < default[1]


@pytest.mark.slow
@pytest.mark.parametrize("strategy", FSDP)
def test_the_choice_of_units_decides_the_collectives(run, strategy):
    one_for_each_unit = {"flatten_parameters": True} if strategy == FSDP[1] else {}
    fewer, default, more = (
        compare(run, strategy, {"units": units, **one_for_each_unit})[1][1]
        for units in ("net.hidden", None, [nn.Linear, "LayerNorm"])
    )
    assert fewer < default < more


class CountsCalls(Model):
    calls = 0

    def __init__(self, recipe):
        super().__init__(recipe)
        self.net.hidden[0].register_forward_pre_hook(self.count)

    def count(self, *_):
        self.calls += 1


def calls(strategy, precision):
    model, settings = CountsCalls(None), {"activation_checkpointing": True, "units": "net.hidden"}
    make_trainer(strategy, precision, settings=settings, limit_val_batches=0).fit(model)
    assert "forward" not in vars(model.net.hidden)
    return snapshot(model.net), model.calls


@pytest.mark.parametrize("precision", [None, "stoke_apex_o2"])
@pytest.mark.parametrize("strategy", [*SHARDED_WEIGHTS, "stoke_deepspeed_zero1"])
def test_activation_checkpointing_runs_each_unit_twice(run, strategy, precision):
    states, counts = zip(*run(calls, strategy, precision), strict=True)
    assert counts == (24, 24)
    assert_matches(train(Recipe()), states, precision)


class SeesTypes(Model):
    def training_step(self, batch):
        self.types = self.net.features.weight.dtype, self.net.shift.dtype, self.dtype
        self.net.shift = self.net.shift.to(self.dtype)
        return super().training_step(batch)


def types(strategy, precision, settings):
    model = SeesTypes()
    make_trainer(strategy, precision, settings=settings, max_steps=1, num_sanity_val_steps=0).fit(model)
    assert_plain(model)
    assert torch.equal(model.net.shift, Model().net.shift)
    return model.types


@pytest.mark.parametrize("strategy", FSDP)
def test_compute_and_buffer_types(run, strategy):
    half, brain = torch.float16, torch.bfloat16
    assert run(types, strategy, None, {"compute_dtype": "BF16"})[0] == (brain, torch.float32, brain)
    settings = {"compute_dtype": half, "buffer_dtype": "float16"}
    assert run(types, strategy, "stoke_amp", settings)[0] == (half, half, half)
    assert_matches(train(Recipe()), run(fit, strategy, "stoke_amp", settings={"compute_dtype": half}), "stoke_amp")


def rounded_gradients(strategy, settings):
    model = SeesRounding()
    make_trainer(strategy, settings=settings).fit(model)
    return snapshot(model.net), model.rounded["grads"]


@pytest.mark.parametrize("strategy", FSDP)
def test_the_reduce_type(run, strategy):
    states, rounded = zip(*run(rounded_gradients, strategy, {"reduce_dtype": "float16"}), strict=True)
    assert rounded == (True, True)
    assert_matches(train(Recipe()), states, "stoke_amp")


def reduced_bytes(strategy, settings):
    """In a step with fp16 weights."""
    recorder = RecordsTraffic()
    trainer = make_trainer(strategy, "stoke_apex_o2", settings=settings, callbacks=[recorder], max_steps=1)
    trainer.fit(wide_blocks.Blocks(), DataLoader(torch.ones(1, wide_blocks.WIDTH)))
    return sum(recorder.batches[0]["reduce_scatter"])


@pytest.mark.parametrize("strategy", FSDP)
def test_half_precision_gradients_are_reduced_in_fp32_when_asked(run, strategy):
    settings = {"reduce_dtype": "fp32"}
    assert run(reduced_bytes, strategy, settings)[0] == pytest.approx(2 * run(reduced_bytes, strategy, {})[0], rel=0.1)
    assert_matches(train(WINDOWS), run(fit, strategy, "stoke_apex_o2", WINDOWS, settings=settings), "stoke_apex_o2")


def offloads(strategy, precision):
    seen = []

    def look(trainer, _):
        flat_param = trainer.strategy.engine.units[0].flat_params[0][0]
        seen.append(
            flat_param.params[0].offload_to_cpu if strategy == "stoke_fsdp" else flat_param.module.move_params_to_cpu
        )

    callbacks = [L.pytorch.callbacks.LambdaCallback(on_train_end=look)]
    return fit(strategy, precision, WINDOWS, settings={"cpu_offload": True}, callbacks=callbacks), seen[0]


@pytest.mark.parametrize("precision", [None, "stoke_apex_o2"])
@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("strategy", FSDP)
def test_cpu_offload(ranks, strategy, size, precision):
    states, seen = zip(*ranks(size)(offloads, strategy, precision), strict=True)
    assert all(seen)
    assert_matches(train(WINDOWS), states, precision)


def test_fairscales_flattening_and_buckets_save_collectives(run):
    default, flattened = compare(run, FSDP[1], {"flatten_parameters": True})
    assert flattened[1] < default[1] < compare(run, FSDP[1], {"bucket_cap_mb": 0})[1][1]


@pytest.mark.parametrize("size", [1, 3])
def test_fairscale_flattens_tied_frozen_and_half_weights(ranks, size):
    recipe = Recipe("AdamW", accumulate=2, clip=0.5)
    states = ranks(size)(fit, FSDP[1], "stoke_apex_o2", recipe, settings={"flatten_parameters": True})
    assert_matches(train(recipe), states, "stoke_apex_o2")


def factors(strategy, settings):
    seen = []
    look = L.pytorch.callbacks.LambdaCallback(on_train_end=lambda trainer, _: seen.append(trainer.strategy.engine.top))
    state = fit(strategy, settings=settings, callbacks=[look])
    return state, (seen[0].gradient_predivide_factor, seen[0].gradient_postdivide_factor)


@pytest.mark.parametrize(("name", "expected"), [("pre", (3, 1)), ("post", (1, 3))])
def test_fairscales_divide_factors(ranks, name, expected):
    states, found = zip(*ranks(3)(factors, FSDP[1], {f"gradient_{name}divide_factor": 3}), strict=True)
    assert found[0] == expected
    assert_matches(train(Recipe()), states)


def hybrid(size, path):
    recipe, held = Recipe("AdamW", clip=0.5), []
    look = L.pytorch.callbacks.LambdaCallback(on_train_end=lambda _, m: held.append(held_of(m.net.head.weight).numel()))
    trainer = make_trainer("stoke_fsdp", None, recipe, {"shard_group_size": size}, max_epochs=1, callbacks=[look])
    trainer.fit(Model(recipe))
    trainer.save_checkpoint(path)
    model = Model(recipe, seed=1)
    make_trainer("stoke_fsdp", None, recipe, {"shard_group_size": size}).fit(model, ckpt_path=path)
    return snapshot(model.net), held[0]


@pytest.mark.parametrize(("size", "held"), [(2, (72, 71, 72, 71)), (1, (143,) * 4)])
def test_hybrid_sharding(ranks, tmp_path, size, held):
    states, found = zip(*ranks(4)(hybrid, size, tmp_path / "a.ckpt"), strict=True)
    assert found == held
    assert_matches(train(Recipe("AdamW", clip=0.5)), states)


class WithExample(Model):
    def __init__(self, example):
        super().__init__()
        self.example_input_array = global_batches(1)[0][:2] if example else None

    def forward(self, tokens, features):
        return self.net(tokens, features)


def summary(strategy, example):
    rows = []

    class Keeps(L.pytorch.callbacks.ModelSummary):
        @staticmethod
        def summarize(data, total, trainable, *_, **__):
            rows.append((total, trainable))

    make_trainer(strategy, max_steps=1, callbacks=[Keeps()], enable_model_summary=True).fit(WithExample(example))
    return rows


@pytest.mark.parametrize("example", [False, True])
@pytest.mark.parametrize("strategy", SHARDED_WEIGHTS)
def test_lightnings_summary_counts_whole_weights(run, strategy, example):
    assert run(summary, strategy, example)[0] == [(756, 739)]


class FailsAlone(Model):
    def on_train_epoch_end(self):
        time.sleep(4 * rank())
        raise ZeroDivisionError


def fail_alone(strategy):
    model = FailsAlone()
    with pytest.warns(UserWarning, match="left on the meta device"), pytest.raises(ZeroDivisionError):
        make_trainer(strategy).fit(model)
    assert model.net.head.weight is model.net.embedding.weight
    return {name: (param.shape, param.is_meta) for name, param in model.net.named_parameters()}


def test_a_rank_that_fails_alone_does_not_pass_shards_off_as_weights(run):
    for found in run(fail_alone, "stoke_fsdp"):
        assert found == {name: (param.shape, True) for name, param in Net().named_parameters()}


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("stages.*", ["stages.0", "stages.1.0", "stages.1.1"]),
        ("*.fc", ["stages.0.fc", "stages.1.0.fc", "stages.1.1.fc"]),
        ("stages.1*", ["stages.1.0", "stages.1.1"]),
    ],
)
def test_a_star_matches_dots_and_the_outermost_matches_are_the_units(pattern, expected):
    first, *others = (nn.Sequential(OrderedDict(fc=nn.Linear(2, 2))) for _ in range(3))
    root = nn.ModuleDict({"stages": nn.ModuleList([first, nn.ModuleList(others)])})
    assert choose_blocks(root, [pattern]) == [root.get_submodule(name) for name in expected]
