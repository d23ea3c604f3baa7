"""Blocks whose code does more than attend and project."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.support.models.decoders import Block, Case, Decoder, mean_loss, of_transformers
from tests.support.oracle import snapshot
from tests.support.runs.mesh import CONTEXT, TENSOR, Grid, LanguageModel, fit_on, trainer_on
from tests.support.training import assert_identical, assert_matches

pytestmark = pytest.mark.all_variants_only


def compiled(case, grid):
    module = LanguageModel(case, grid)
    for block in module.net.blocks:
        block.compile(backend="aot_eager")
    return module


@pytest.mark.parametrize("grid", [TENSOR, CONTEXT], ids=str)
def test_compiled_blocks(ranks, grid):
    assert_matches(Case().reference(), ranks(2)(fit_on, "stoke_fsdp", grid, Case(), model=compiled))


class PenalisesALayer(LanguageModel):
    def __init__(self, name, case, grid):
        super().__init__(case, grid)
        self.name = name

    def training_step(self, batch):
        return with_penalty_on(self.name, self.net, batch)


def with_penalty_on(name, net, batch):
    kept = []
    with net.get_submodule(name).register_forward_hook(lambda _, __, output: kept.append(output)):
        return mean_loss(net, batch) + kept[0].mean(1).square().mean()


class BalancesExperts(LanguageModel):
    def __init__(self, case, grid):
        super().__init__(case, grid)
        self.net = of_transformers("Mixtral", num_local_experts=4, output_router_logits=True)

    def training_step(self, batch):
        return self.net(batch["input_ids"], labels=batch["input_ids"]).loss


def refused_loss(grid, model):
    module = model(Case(), grid)
    start = snapshot(module)
    with pytest.raises(ValueError) as caught:
        trainer_on("stoke_fsdp", grid, Case()).fit(module)
    assert_identical(start, snapshot(module))
    return str(caught.value)


@pytest.mark.parametrize(
    ("grid", "model", "parts"),
    [
        (TENSOR, partial(PenalisesALayer, "blocks.1.up"), "features"),
        (CONTEXT, partial(PenalisesALayer, "blocks.1.down"), "positions"),
        (CONTEXT, BalancesExperts, "positions"),
    ],
    ids=["features", "positions", "experts"],
)
def test_a_loss_on_one_ranks_part_is_refused(ranks, grid, model, parts):
    assert all(f"each rank only some {parts}" in found for found in ranks(2)(refused_loss, grid, model))


@pytest.mark.parametrize(("grid", "name"), [(TENSOR, "blocks.1.down"), (CONTEXT, "blocks.0")], ids=str)
def test_a_loss_on_whole_activations(ranks, grid, name):
    states = ranks(2)(fit_on, "stoke_fsdp", grid, Case(), model=partial(PenalisesALayer, name))
    assert_matches(Case().reference(partial(with_penalty_on, name)), states)


class WithBlock(Case):
    """`net` is the block's class."""

    def make_net(self):
        torch.manual_seed(0)
        return Decoder(self.net)


def fit_with_block(grid, block, **settings):
    module = LanguageModel(WithBlock(block), grid)
    trainer_on("stoke_fsdp", grid, Case(), settings=settings).fit(module)
    return snapshot(module.net)


class Gained(Block):
    """Its gain works on slices, so the ranks must sum its gradient."""

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(1))

    def forward(self, hidden, angles, mask, gains=False):
        hidden = super().forward(hidden, angles, mask)
        return hidden + self.down(self.gain * self.up(hidden)) if gains else hidden


class GainsInTraining(Gained):
    def forward(self, hidden, angles, mask):
        return super().forward(hidden, angles, mask, self.training)


class GainsInItsSecondCall(Gained):
    def __call__(self, hidden, angles, mask):
        return super().__call__(super().__call__(hidden, angles, mask, False), angles, mask, True)


@pytest.mark.parametrize("block", [GainsInTraining, GainsInItsSecondCall])
def test_a_weight_that_only_some_calls_use(ranks, block):
    assert_matches(WithBlock(block).reference(), ranks(2)(fit_with_block, TENSOR, block))


class DropsPaths(Block):
    """As timm's `DropPath` and fairseq's LayerDrop do, beside dropout."""

    def forward(self, hidden, angles, mask):
        if self.training and torch.rand(()) < 0.2:
            return hidden * 1
        return self.drop(super().forward(hidden, angles, mask))

    def drop(self, hidden):
        kept = hidden.new_empty(len(hidden), 1, 1).bernoulli_(0.5) if self.training else 1
        return F.dropout(hidden, 0.1, self.training) * kept


class DropsPathsAgain(DropsPaths):
    def drop(self, hidden):
        return checkpoint(super().drop, hidden, use_reentrant=False)


def dropped_positions():
    module, dropped = LanguageModel(WithBlock(DropsPaths, steps=8), CONTEXT), []
    module.net.blocks[0].register_forward_hook(lambda _, __, output: dropped.append((output == 0).all(-1)))
    trainer_on("stoke_ddp", CONTEXT, Case()).fit(module)
    return torch.cat(dropped)


def test_stochastic_depth_drops_whole_samples(ranks):
    dropped, others = ranks(2)(dropped_positions)
    assert torch.equal(dropped, others) and torch.equal(dropped.all(1), dropped.any(1))
    assert 0.2 < dropped.float().mean() < 0.8


def test_a_checkpoint_draws_the_same_paths_again(ranks):
    plain, _ = ranks(2)(fit_with_block, CONTEXT, DropsPaths)
    assert_identical(plain, *ranks(2)(fit_with_block, CONTEXT, DropsPathsAgain))
    assert_identical(plain, *ranks(2)(fit_with_block, CONTEXT, DropsPaths, activation_checkpointing=True))


@pytest.mark.parametrize("grid", [TENSOR, CONTEXT, Grid(data=2)], ids=str)
def test_recomputed_blocks_that_fill_a_cache(ranks, grid):
    states = ranks(2)(fit_on, "stoke_fsdp", grid, Case("llama"), None, {"activation_checkpointing": True})
    assert_matches(Case("llama").reference(), states)
