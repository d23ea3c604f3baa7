"""The simulated device finds what it is there to find."""

import pytest
import torch
import torch.distributed as dist

from tests.support.gpu import SIMULATED, TYPE, forbid_waits, without_faults

pytestmark = pytest.mark.skipif(not SIMULATED, reason="about the simulated device")


def a_read_on_a_stream_that_has_not_waited(values):
    with torch.Stream(values.device):
        values.sum()


def memory_that_is_freed_under_another_stream(values):
    passing, side = values.clone(), torch.Stream(values.device)
    side.wait_stream(torch.accelerator.current_stream())
    with side:
        passing.sum()
    del passing
    values.clone()


def a_number_on_the_host(values):
    forbid_waits(True)
    values.sum().item()


def a_blocking_copy(values):
    forbid_waits(True)
    values.copy_(torch.ones(3))


def a_shape_that_depends_on_values(values):
    forbid_waits(True)
    values[values > 0]


@pytest.mark.parametrize(
    ("fault", "kind"),
    [
        (a_read_on_a_stream_that_has_not_waited, "race: a read"),
        (memory_that_is_freed_under_another_stream, "race: a write"),
        (a_number_on_the_host, "wait: aten::_local_scalar_dense"),
        (a_blocking_copy, "wait: a blocking copy"),
        (a_shape_that_depends_on_values, "wait: aten::index"),
    ],
)
def test_a_fault_is_reported_with_its_place(fault, kind):
    with pytest.raises(AssertionError, match=rf"(?s){kind}.*{fault.__name__}"), without_faults():
        fault(torch.ones(3, device=TYPE))
    torch.accelerator.synchronize()


@pytest.mark.parametrize("other", ["cpu", f"{TYPE}:1"])
def test_devices_do_not_mix(other):
    with pytest.raises(RuntimeError, match="expected one device"):
        torch.ones(3, device=f"{TYPE}:0") @ torch.ones(3, device=other)


def test_a_copy_that_does_not_block_arrives_with_the_wait():
    copy = torch.ones(3, device=TYPE).to("cpu", non_blocking=True)
    assert copy.isnan().all()
    torch.accelerator.synchronize()
    assert copy.tolist() == [1, 1, 1]


def read_before_the_collective_has_ended():
    values = torch.ones(3, device=TYPE)
    with pytest.raises(RuntimeError, match="got a tensor on cpu"):
        dist.all_reduce(torch.ones(3))
    with pytest.raises(AssertionError, match="race: a read"), without_faults():
        work = dist.all_reduce(values, async_op=True)
        values.sum()
    work.wait()
    return values.tolist()


def test_collectives_run_on_a_stream_of_their_own(gpus):
    assert gpus(2)(read_before_the_collective_has_ended) == [[2, 2, 2]] * 2
