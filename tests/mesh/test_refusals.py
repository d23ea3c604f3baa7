"""What cannot be split is refused before a weight changes."""

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from stoke_lightning import StokeDDPStrategy, StokeFSDPStrategy, StokeOSSStrategy
from tests.support.models.decoders import HEAD, PLAN, WIDTH, Block, Case, Decoder, mean_loss, of_transformers
from tests.support.oracle import snapshot
from tests.support.ranks import rank
from tests.support.runs.mesh import CONTEXT, TENSOR, LanguageModel, trainer_on
from tests.support.training import assert_identical


@pytest.mark.parametrize(
    ("cls", "settings", "message"),
    [
        (StokeFSDPStrategy, {"tensor_parallel": 4}, r"must divide the number of ranks, 6\. .* 1, 2, 3, 6\."),
        (StokeDDPStrategy, {"tensor_parallel": 2, "context_parallel": 2}, "must divide the number of ranks, 6"),
        (StokeFSDPStrategy, {"tensor_parallel": 2, "shard_group_size": 3}, "multiple of tensor_parallel=2"),
        (StokeFSDPStrategy, {"context_parallel": 0}, "context_parallel=0 is not valid"),
        (StokeFSDPStrategy, {"tensor_plan": PLAN}, "no effect unless tensor_parallel"),
        (StokeFSDPStrategy, {"tensor_parallel": 2, "tensor_plan": {"up": "colum"}}, "Did you mean 'column'"),
        (StokeFSDPStrategy, {"tensor_parallel": 2, "tensor_plan": ["up"]}, "pass a dict"),
        (StokeDDPStrategy, {"context_parallel": 2, "static_graph": True}, "static_graph is a setting of Distributed"),
        (StokeOSSStrategy, {"tensor_parallel": 2}, "tensor_parallel"),
    ],
)
def test_settings(cls, settings, message):
    with pytest.raises((ValueError, TypeError), match=message):
        L.Trainer(strategy=cls(**settings), accelerator="cpu", devices=6, logger=False)


@pytest.mark.parametrize(
    ("net", "settings", "message"),
    [
        ("llama", {"tensor_parallel": 8}, r"the 4 key and value heads\. These do: 1, 2, 4\."),
        ("llama", {"tensor_parallel": 4, "context_parallel": 4}, r"8 attention heads over tensor_parallel=4.*1, 2\."),
        ("plain", {"tensor_parallel": 2}, "no transformers model that has a plan"),
        ("plain", {"tensor_parallel": 3, "tensor_plan": PLAN}, r"32 features of 'blocks.0.qkv'.*1, 2, 4, 8, 16\."),
        ("plain", {"tensor_parallel": 2, "tensor_plan": {"blocks.*.upp": "column"}}, "matches no `nn.Linear`"),
        ("plain", {"tensor_parallel": 2, "tensor_plan": {"head": "column_gather"}}, "'head' shares its weights"),
        ("plain", {"context_parallel": 2, "units": ["Block", "Linear"]}, "lies within another"),
    ],
)
def test_plans(net, settings, message):
    with pytest.raises(ValueError, match=message):
        StokeFSDPStrategy(**settings).plan_for(Case(net).make_net())


class CountsHeads(Block):
    """It would run on a slice, with heads of half the size."""

    def __init__(self):
        super().__init__()
        self.of_heads = nn.Identity()

    def heads(self, tensor):
        return tensor.unflatten(-1, (WIDTH // HEAD, -1)).transpose(1, 2)

    def forward(self, hidden, angles, mask):
        return super().forward(hidden, angles[:, :1], mask)


class CountsPositions(Block):
    def forward(self, hidden, angles, mask):
        return super().forward(hidden, torch.arange(hidden.shape[1])[:, None] / torch.arange(1, HEAD + 1), mask)


class ShiftsTokens(Block):
    def forward(self, hidden, angles, mask):
        return super().forward(hidden + F.pad(hidden, (0, 0, 1, -1)), angles, mask)


def starting_at_zero():
    """Its own weights would not show the fault."""
    block = CountsPositions()
    nn.init.zeros_(block.out.weight)
    return block


NETS = {
    "plain": Decoder,
    "heads": lambda: Decoder(CountsHeads),
    "positions": lambda: Decoder(starting_at_zero),
    "shift": lambda: Decoder(ShiftsTokens),
    "eager": lambda: of_transformers("Llama", attn_implementation="eager"),
    "odd heads": lambda: of_transformers("Phi3", num_attention_heads=1, num_key_value_heads=1),
}


def refusal(grid, net, settings):
    module = LanguageModel(Case(), grid)
    module.net = NETS[net]()
    start = snapshot(module)
    with pytest.raises(ValueError) as caught:
        trainer_on("stoke_fsdp", grid, Case(), settings=settings).fit(module)
    assert_identical(start, snapshot(module))
    return str(caught.value)


@pytest.mark.parametrize(
    ("grid", "net", "settings", "message"),
    [
        (
            TENSOR,
            "heads",
            {},
            "'net.blocks.0' cannot be split with tensor_parallel=2 and context_parallel=1. Its result",
        ),
        (TENSOR, "plain", {"tensor_plan": PLAN | {"blocks.*.qkv": "column"}}, "Its result differs"),
        (TENSOR, "plain", {"tensor_plan": {"up": "column"}}, "'column' layers must lead to 'row' layers"),
        (CONTEXT, "positions", {}, "Its result differs when it is split. With context_parallel"),
        (CONTEXT, "shift", {}, "Its result differs"),
        (CONTEXT, "eager", {}, "attn_implementation='sdpa'"),
        (CONTEXT, "odd heads", {}, "does not divide the 1 attention heads. These do: 1."),
    ],
    ids=lambda value: str(value)[:20],
)
def test_blocks_whose_code_cannot_be_split(ranks, grid, net, settings, message):
    assert all(message in found for found in ranks(2)(refusal, grid, net, settings))


class ReusesItsCache(LanguageModel):
    def training_step(self, batch):
        from transformers import DynamicCache

        self.net(batch["input_ids"], cache=(cache := DynamicCache()))
        with torch.no_grad():
            self.net(batch["input_ids"][:, :1], cache=cache)


def reuse_a_cache():
    with pytest.raises(RuntimeError) as caught:
        trainer_on("stoke_ddp", CONTEXT, Case("llama")).fit(ReusesItsCache(Case("llama"), CONTEXT))
    return str(caught.value)


@pytest.mark.all_variants_only
def test_a_cache_that_holds_one_ranks_part(ranks):
    assert all("got a cache from a call with gradients" in found for found in ranks(2)(reuse_a_cache))


class CallsAlone(LanguageModel):
    def training_step(self, batch):
        return sum(mean_loss(self.net, batch) for _ in range(1 + (rank() == 0)))


def call_alone():
    trainer_on("stoke_ddp", TENSOR, Case()).fit(CallsAlone(Case(), TENSOR))


@pytest.mark.all_variants_only
def test_a_call_with_gradients_on_one_rank_does_not_hang(ranks):
    with pytest.raises(pytest.fail.Exception, match=r"only some ranks call the unit 'net.blocks.0' with gradients"):
        ranks(2)(call_alone)
