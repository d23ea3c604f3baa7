"""Blocks whose code does more than attend and project."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.support.models.decoders import Block, Case, Decoder, mean_loss, of_transformers
from tests.support.oracle import snapshot
from tests.support.runs.mesh import CONTEXT, TENSOR, LanguageModel, fit_on, trainer_on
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
