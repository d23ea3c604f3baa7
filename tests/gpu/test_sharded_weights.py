"""The ways to use sharded weights that CPU ranks are tested in, where gathers and reductions run on side streams."""

import pytest
import torch
from safetensors.torch import save_model

from stoke_lightning import load_safetensors
from tests.support.gpu import COUNT, TYPE, ForbidsWaits
from tests.support.models import autocast_habits as autocast
from tests.support.models import generation as evaluation
from tests.support.models import matrices
from tests.support.models import stack as units
from tests.support.models.blocks import Blocks, train_plainly
from tests.support.oracle import snapshot
from tests.support.training import SHARDED_WEIGHTS, assert_matches, make_trainer

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(COUNT == 1, reason="needs a device for each rank")]


@pytest.mark.parametrize("loss", units.WAYS_TO_USE_BLOCKS)
@pytest.mark.parametrize("strategy", SHARDED_WEIGHTS)
def test_ways_to_use_blocks(gpus, strategy, loss):
    assert_matches(units.plain_loop(loss), gpus(2)(units.fit_stack, strategy, loss))


@pytest.mark.parametrize(
    ("strategy", "habit"),
    [
        *(("stoke_fsdp", habit) for habit in autocast.HABITS),
        *((strategy, autocast.a_late_penalty) for strategy in SHARDED_WEIGHTS[1:]),
    ],
)
def test_the_weights_are_those_of_plain_autocast(gpus, strategy, habit):
    assert_matches(train_plainly(Blocks(habit=habit), device=TYPE), gpus(2)(autocast.fit_blocks, strategy, habit))


@pytest.mark.parametrize("settings", [{}, {"gather_weights": False}])
def test_a_collective_of_the_users_after_unequal_calls(gpus, settings):
    assert gpus(2)(evaluation.generate_and_gather, "stoke_fsdp", settings) == evaluation.expected_totals()


def fit_adapted(strategy, path):
    """From unread weights, with two flat parameters in each unit."""
    with torch.device("meta"):
        net = adapted(matrices.Net())
    load_safetensors(net, path)
    make_trainer(strategy, max_epochs=2, callbacks=[ForbidsWaits((6,))]).fit(matrices.Model(net))
    return snapshot(net)


def adapted(net):
    for block in net.blocks:
        block.up.requires_grad_(False)
    return net


@pytest.mark.parametrize("strategy", SHARDED_WEIGHTS)
def test_units_with_frozen_and_trained_weights_from_safetensors(gpus, strategy, tmp_path):
    save_model(matrices.Net(), path := tmp_path / "model.safetensors")
    assert_matches(matrices.train_plainly(adapted(matrices.Net()), epochs=2), gpus(2)(fit_adapted, strategy, path))


def test_one_rank_alone_calls_the_model_in_a_hook(gpus):
    assert gpus(2)(evaluation.sample_on_one_rank, "stoke_fsdp") == evaluation.expected_samples()
