"""Short random programs on parameters and gradients, in every hook, against plain PyTorch."""

import os

import pytest

from tests.support.training import SHARDED
from tests.support.users.drawn_programs import fit_drawn
from tests.support.users.modules import assert_as_in_one_process

# `DRAWS=100 pytest --all-variants` looks further.
SEEDS = range(int(os.environ.get("DRAWS", 7)))


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("strategy", SHARDED)
def test_drawn_programs(ranks, strategy, size, seed):
    seed += 1000 * (2 * SHARDED.index(strategy) + size)
    assert_as_in_one_process(ranks(size)(fit_drawn, strategy, seed), fit_drawn("auto", seed))
