"""The `Stoke` object with gpu=True."""

import pytest

import stoke_lightning as stoke
from tests.support.gpu import COUNT, forbid_waits
from tests.support.oracle import snapshot, train
from tests.support.ranks import rank
from tests.support.runs.own_loop import ADAM, BACKENDS, loop, make, my_rows, train_on
from tests.support.training import assert_matches

pytestmark = pytest.mark.gpu
WITHOUT_HOROVOD = [name for name in BACKENDS if name != "horovod"]


@pytest.mark.parametrize("fp16", [None, "amp", "apex_O2"])
@pytest.mark.parametrize("backend", WITHOUT_HOROVOD)
def test_one_rank(gpus, backend, fp16):
    assert_matches(train(ADAM), gpus(1)(loop, backend, fp16, ADAM, gpu=True), fp16)


def stop_within_a_window(backend, folder):
    arguments = {"gpu": True, "configs": [stoke.DDPConfig(local_rank=rank() % COUNT)]}
    with make(backend, "amp", ADAM, **arguments) as run:
        batches = my_rows(run, 8)
        train_on(run, batches[:3])
        saved = run.save(folder)
    with make(backend, "amp", ADAM, **arguments) as run:
        run.load(*saved)
        train_on(run, batches[3:])
        reported = run.step_loss
    return snapshot(run.model_access), reported


@pytest.mark.parametrize("backend", ["ddp", "oss", "sddp", "fsdp"])
def test_two_ranks_resume_within_a_window(gpus, backend, tmp_path):
    reference, (states, losses) = train(ADAM), zip(*gpus(2)(stop_within_a_window, backend, tmp_path), strict=True)
    assert_matches(reference, states, "amp")
    assert losses == pytest.approx([reference.losses[-1]] * 2, rel=1e-2)


def without_syncs(backend):
    with make(backend, "amp", ADAM, gpu=True) as run:
        batches = my_rows(run, 8)
        train_on(run, batches[:4])
        forbid_waits(True)
        train_on(run, batches[4:6])
        forbid_waits(False)
        train_on(run, batches[6:])
    return snapshot(run.model_access)


@pytest.mark.parametrize("backend", WITHOUT_HOROVOD)
def test_a_step_never_waits_for_the_device(gpus, backend):
    assert_matches(train(ADAM), gpus(1)(without_syncs, backend), "amp")
