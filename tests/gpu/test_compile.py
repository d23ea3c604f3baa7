"""The `compile` setting on the accelerator. Inductor has no code generator for the simulated one."""

from functools import partial

import pytest

from tests.support.gpu import COUNT, SIMULATED, ForbidsWaits, GPUs
from tests.support.oracle import train
from tests.support.runs.compiled import AOT_EAGER, RECIPE, Tower, fit_compiled
from tests.support.training import assert_matches

pytestmark = pytest.mark.gpu


def fit_on_the_device(strategy):
    settings, callbacks = {"compile": AOT_EAGER if SIMULATED else True}, [ForbidsWaits((3, 7, 9))]
    return fit_compiled(strategy, "stoke_bf16", settings, partial(Tower, 3), callbacks=callbacks, accelerator=GPUs())


@pytest.mark.parametrize(
    "strategy",
    [
        "stoke_fsdp",
        *(pytest.param(name, marks=pytest.mark.all_variants_only) for name in ("stoke_ddp", "stoke_oss_sddp")),
    ],
)
def test_compiled_blocks_reach_the_plain_loops_weights_and_never_wait(gpus, strategy):
    results = gpus(min(COUNT, 2))(fit_on_the_device, strategy)
    assert_matches(train(RECIPE, net=Tower(3)), [result.weights for result in results], "stoke_bf16")
    assert (results[0].in_batches, results[0].breaks) == ([1, int(strategy == "stoke_fsdp")] + [0] * 8, [])
