"""Every strategy and precision ends with the weights of one plain process."""

import math
from dataclasses import replace
from itertools import product

import pytest
import torch

from tests.support.oracle import Recipe, train
from tests.support.runs.matrix import ALL_PRECISIONS, PAIRS, PRECISIONS, RECIPES, reference_for
from tests.support.training import DISTRIBUTED, OSS, SHARDED_TENSORS, STRATEGIES, assert_matches, fit, pairs

ONE_OF_EACH_KIND = [None, "stoke_amp", "stoke_apex_o2", "stoke_deepspeed_bf16"]


# Every pair runs without Adam and clipping, and with both. One precision of each kind runs all recipes.
CASES = [
    pytest.param(strategy, precision, recipe, marks=[pytest.mark.always] if recipe == "sgd" else [])
    for strategy, precision in PAIRS
    for recipe in RECIPES
    if recipe in ("sgd", "adamw-clip") or (strategy, precision) in pairs([strategy], ONE_OF_EACH_KIND, ALL_PRECISIONS)
]


def check(group, strategy, precision, recipe, **arguments):
    states = group(fit, strategy, precision, recipe, num_sanity_val_steps=0, **arguments)
    assert_matches(reference_for(recipe, precision, group.size), states, precision)


@pytest.mark.pairwise("strategy")
@pytest.mark.parametrize(("strategy", "precision", "recipe"), CASES)
def test_every_pair(ranks, strategy, precision, recipe):
    check(ranks(1 if strategy == "stoke_single" else 2), strategy, precision, RECIPES[recipe])


@pytest.mark.pairwise("strategy")
@pytest.mark.parametrize("recipe", ["sgd", "adamw-clip"])
@pytest.mark.parametrize(
    ("strategy", "precision"),
    [*product(OSS, ALL_PRECISIONS), *product([s for s in DISTRIBUTED if s not in OSS], ONE_OF_EACH_KIND)],
)
@pytest.mark.parametrize("size", [1, 3])
def test_on_other_world_sizes(ranks, size, strategy, precision, recipe):
    # With bf16 weights, the order in which three gradients are added moves the result by about the tolerance, between
    # two plain loops too. Three equal ones have the same sum in any order.
    equal_parts = size == 3 and precision == "bf16-true"
    check(ranks(size), strategy, precision, replace(RECIPES[recipe], equal_parts=equal_parts))


@pytest.mark.parametrize("recipe", ["sgd", "sgd-accumulate-clip", "adamw-one-cycle"])
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize(("strategy", "size"), [("auto", 1), ("ddp", 2)])
def test_our_precisions_under_lightnings_strategies(ranks, strategy, size, precision, recipe):
    check(ranks(size), strategy, precision, RECIPES[recipe])


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_adamw_with_its_default_eps(ranks, run, strategy):
    recipe = Recipe("AdamW", {"eps": 1e-8}, clip=0.5)
    assert_matches(train(recipe), run(fit, strategy, None, recipe))
    # On one rank the rounding is that of a plain autocast loop, so fp32's tolerance applies.
    assert_matches(train(recipe, autocast=torch.bfloat16), ranks(1)(fit, strategy, "stoke_bf16", recipe))


@pytest.mark.parametrize("precision", [None, "stoke_apex_o2"])
@pytest.mark.parametrize(("clip_by", "clip"), [("value", 0.02), (1.0, 3.0), (3.0, 0.2), (math.inf, 0.05)])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_clipping_by_value_and_by_any_norm(run, strategy, clip_by, clip, precision):
    recipe = Recipe(clip=clip, clip_by=clip_by)
    assert train(recipe).overall_error(train(Recipe()).end) > 0.3, "the clip must be active"
    assert_matches(train(recipe), run(fit, strategy, precision, recipe), precision)


@pytest.mark.parametrize(("strategy", "precision"), pairs(STRATEGIES, [None, "stoke_apex_o2"], also=["stoke_apex"]))
def test_synchronised_batchnorm(run, strategy, precision):
    recipe = Recipe(batchnorm=True, batches=8, accumulate=2)
    assert_matches(train(recipe), run(fit, strategy, precision, recipe), precision)


@pytest.mark.parametrize("precision", [None, "stoke_apex_o2"])
@pytest.mark.parametrize(
    ("strategy", "optimizer"),
    [
        *product(["ddp", *STRATEGIES], ["Adagrad", "RMSprop"]),
        *((strategy, "Adafactor") for strategy in ["ddp", *STRATEGIES] if strategy not in SHARDED_TENSORS),
    ],
)
def test_other_optimizers(run, strategy, optimizer, precision):
    options = {"Adagrad": {"initial_accumulator_value": 0.1, "lr": 0.1}, "RMSprop": {"eps": 0.01, "lr": 0.005}}
    recipe = Recipe(optimizer, options.get(optimizer, {}))
    assert_matches(train(recipe), run(fit, strategy, precision, recipe), precision)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("strategy", "precision"), pairs(STRATEGIES, ["stoke_bf16", "stoke_apex_o2"], also=["stoke_amp"])
)
def test_fused_adamw_with_clipping_matches_unfused(run, strategy, precision):
    unfused = Recipe("AdamW", {"fused": False}, clip=1.0)
    states = run(fit, strategy, precision, replace(unfused, options={"fused": True}))
    reference = train(unfused)
    assert_matches(reference, states, precision)
    assert replace(reference, end=run(fit, strategy, precision, unfused)[0]).error(states[0]) < 1e-2
