"""Every mesh trains as one plain process does."""

import pytest
from torch import nn

from tests.support.models.decoders import Case
from tests.support.runs.mesh import BOTH, CONTEXT, DATA_CONTEXT, DATA_TENSOR, MESHED, TENSOR, Grid, fit_on
from tests.support.training import assert_matches


@pytest.mark.pairwise("none")
@pytest.mark.parametrize("net", ["llama", "qwen3", "plain"])
@pytest.mark.parametrize(
    "grid", [TENSOR, CONTEXT, BOTH, DATA_TENSOR, DATA_CONTEXT, Grid(tensor=4), Grid(context=4)], ids=str
)
@pytest.mark.parametrize("strategy", MESHED)
def test_on_two_and_four_ranks(ranks, strategy, grid, net):
    assert_matches(Case(net).reference(), ranks(grid.size)(fit_on, strategy, grid, Case(net)))


@pytest.mark.all_variants_only
@pytest.mark.parametrize("net", ["llama", "qwen3", "plain"])
@pytest.mark.parametrize(
    ("strategy", "settings"), [("stoke_ddp", {}), ("stoke_fsdp", {}), ("stoke_fsdp", {"shard_group_size": 4})]
)
def test_on_eight_ranks(ranks, strategy, settings, net):
    case = Case(net, "AdamW", clip=0.5)
    assert_matches(case.reference(), ranks(8)(fit_on, strategy, Grid(2, 2, 2), case, None, settings))


@pytest.mark.all_variants_only
@pytest.mark.pairwise("none")
@pytest.mark.parametrize("net", ["phi3", "few keys", "packed", "lora", "recomputing", "reentrant", "torch"])
@pytest.mark.parametrize("strategy", MESHED)
def test_what_real_models_have(ranks, strategy, net):
    assert_matches(Case(net).reference(), ranks(4)(fit_on, strategy, BOTH, Case(net)))


@pytest.mark.all_variants_only
@pytest.mark.pairwise("none")
@pytest.mark.parametrize(
    "case", [Case(optimizer="AdamW", clip=0.5), Case(accumulate=2, clip=0.5), Case(optimizer="Adafactor")], ids=repr
)
@pytest.mark.parametrize("strategy", MESHED)
def test_clipping_accumulation_and_optimizers(ranks, strategy, case):
    assert_matches(case.reference(), ranks(4)(fit_on, strategy, DATA_TENSOR, case))


@pytest.mark.all_variants_only
@pytest.mark.parametrize(
    ("name", "grid", "settings"),
    [
        ("stoke_fsdp", DATA_TENSOR, {"shard_group_size": 2}),
        ("stoke_fsdp", DATA_TENSOR, {"shard_group_size": 1}),
        ("stoke_fsdp", DATA_CONTEXT, {"shard_group_size": 2}),
        ("stoke_fsdp", BOTH, {"activation_checkpointing": True}),
        ("stoke_fsdp", BOTH, {"activation_checkpointing_policy": {nn.Linear, nn.LayerNorm}}),
        ("stoke_fsdp", BOTH, {"cpu_offload": True, "reshard_after_forward": False}),
        ("stoke_fsdp", TENSOR, {"units": "net.blocks.*", "no_sync": True}),
        ("stoke_ddp", DATA_TENSOR, {"no_sync": True}),
        ("stoke_ddp", TENSOR, {"tensor_plan": {"qkv": "column_gather", "out": "row_split"}}),
    ],
    ids=str,
)
def test_with_other_settings(ranks, name, grid, settings):
    case = Case(accumulate=2)
    assert_matches(case.reference(), ranks(grid.size)(fit_on, name, grid, case, None, settings))


@pytest.mark.all_variants_only
@pytest.mark.pairwise("none")
@pytest.mark.parametrize("precision", ["stoke_bf16", "stoke_amp", "stoke_apex_o2", "stoke_deepspeed_bf16", "64-true"])
@pytest.mark.parametrize("strategy", MESHED)
def test_precisions(ranks, strategy, precision):
    case = Case(accumulate=4)  # on fewer samples, a plain bf16 loop is itself beyond the tolerance
    assert_matches(case.reference(), ranks(4)(fit_on, strategy, BOTH, case, precision), precision)
