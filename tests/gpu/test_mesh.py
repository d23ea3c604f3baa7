"""Tensor and context parallelism on the accelerator."""

import pytest

from tests.support.gpu import COUNT, ForbidsWaits, GPUs
from tests.support.models.decoders import Case
from tests.support.runs.mesh import CONTEXT, MESHED, TENSOR, fit_on
from tests.support.training import assert_matches

# gloo, which ranks that share a card talk through, has no all-to-all there.
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(COUNT == 1, reason="needs two devices")]
CASE = Case(optimizer="AdamW", steps=5, clip=0.5)


def fit_without_waits(strategy, grid, precision):
    return fit_on(strategy, grid, CASE, precision, accelerator=GPUs(), callbacks=[ForbidsWaits()])


@pytest.mark.pairwise("none")
@pytest.mark.parametrize("precision", [None, "stoke_amp"])
@pytest.mark.parametrize("grid", [TENSOR, CONTEXT], ids=str)
@pytest.mark.parametrize("strategy", MESHED)
def test_it_trains_as_one_process_and_the_host_waits_for_nothing(gpus, strategy, grid, precision):
    assert_matches(CASE.reference(), gpus(2)(fit_without_waits, strategy, grid, precision), precision)
