"""Evaluation gathers one unit at a time by default, whatever the ranks do besides."""

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from stoke_lightning.callbacks import WeightEMA
from stoke_lightning.modules.staging import is_staged
from tests.support.models.blocks import Blocks, BlocksModel
from tests.support.models.generation import (
    expected_samples,
    expected_totals,
    generate_and_gather,
    sample_on_one_rank,
)
from tests.support.ranks import rank
from tests.support.training import SHARDED_WEIGHTS, make_trainer


class CountsWholeBlocks(BlocksModel):
    def on_validation_start(self):
        self.seen, self.counts = [], []
        for block in self.net.blocks:
            block.up.register_forward_pre_hook(self.count)

    def count(self, layer, _):
        self.seen.append(StorageWeakRef(layer.weight.untyped_storage()))
        self.counts.append(sum(not storage.expired() for storage in self.seen))


def whole_blocks(strategy, settings):
    make_trainer(strategy, settings=settings).validate(model := CountsWholeBlocks(), verbose=False)
    return model.counts


@pytest.mark.parametrize("strategy", SHARDED_WEIGHTS)
def test_only_the_running_block_is_whole_unless_all_are_asked_for(run, strategy):
    assert run(whole_blocks, strategy, {}) == [[1, 1, 1]] * 2
    assert run(whole_blocks, strategy, {"gather_weights": True}) == [[1, 2, 3]] * 2


class ReadsBlocks(BlocksModel):
    def validation_step(self, rows):
        layer = self.net.blocks[rank()].up
        self.found = [float(layer.weight.norm()), float(layer(torch.ones(65)).sum())]


def read_blocks(strategy):
    make_trainer(strategy).validate(model := ReadsBlocks(), verbose=False)
    return model.found


def test_a_blocks_weight_is_whole_outside_its_call(ranks):
    for sharded, whole in zip(ranks(2)(read_blocks, "stoke_fsdp"), ranks(2)(read_blocks, "stoke_ddp"), strict=True):
        assert sharded == pytest.approx(whole)


@pytest.mark.parametrize("settings", [{}, {"gather_weights": False}])
def test_a_collective_of_the_users_after_unequal_calls(ranks, settings):
    assert ranks(2)(generate_and_gather, "stoke_fsdp", settings) == expected_totals()


@pytest.mark.parametrize("strategy", SHARDED_WEIGHTS)
def test_one_rank_alone_calls_the_model_in_a_hook(run, strategy):
    assert run(sample_on_one_rank, strategy) == expected_samples()


def where_the_average_lies(settings):
    model, ema = BlocksModel(Blocks(width=191)), WeightEMA(0.5)
    (trainer := make_trainer("stoke_fsdp", settings=settings, max_steps=2, callbacks=[ema])).fit(model)
    staged = is_staged(ema._averages()[model.net.blocks[0].up.weight])
    return staged, trainer.validate(model, verbose=False)[0]["loss"]


def test_an_average_that_may_not_be_held_in_memory_ends_in_files(ranks):
    in_memory, staged = (ranks(2)(where_the_average_lies, {"gather_weights": fits})[0] for fits in (True, False))
    assert (in_memory[0], staged) == (False, (True, in_memory[1]))
