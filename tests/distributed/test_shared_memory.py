"""The process group of one machine's CPU ranks, against sums that one process takes."""

import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from stoke_lightning.distributed import links, shared_memory
from stoke_lightning.distributed.links import Links
from stoke_lightning.distributed.shared_memory import SharedMemoryGroup
from tests.support.oracle import Recipe, train
from tests.support.ranks import rank, world_size
from tests.support.training import assert_matches, fit, make_trainer

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="other systems use gloo")
# Nothing, less than a row for each rank, one round, two rounds of which one is a rest, and several slots.
SIZES = 0, 1, 1001, 2**15 + 1, 2**19 + 2**18 + 7
DTYPES = torch.float32, torch.bfloat16, torch.int64


def group():
    return make_trainer("stoke_ddp").strategy.ranks().group


def values(of_rank, numel, dtype):
    """Small whole numbers, whose sums are exact in every type."""
    return torch.randint(-20, 20, (numel,), generator=torch.Generator().manual_seed(of_rank + numel)).to(dtype)


def every_collective():
    shared, size, last = group(), world_size(), world_size() - 1
    assert isinstance(shared, SharedMemoryGroup)
    for numel, dtype in ((numel, dtype) for numel in SIZES for dtype in DTYPES):
        each = torch.stack([values(other, numel, dtype) for other in range(size)])
        summed, largest, reduced, sent = (each[rank()].clone() for _ in range(4))
        dist.all_reduce(summed, group=shared)
        dist.all_reduce(largest, dist.ReduceOp.MAX, shared)
        dist.reduce(reduced, last, group=shared)
        dist.broadcast(sent, last, shared)
        dist.all_gather([*(gathered := torch.empty_like(each))], each[rank()], shared)
        assert torch.equal(summed, each.sum(0)) and torch.equal(largest, each.amax(0))
        assert torch.equal(reduced, each.sum(0) if rank() == last else each[rank()])
        assert torch.equal(sent, each[last]) and torch.equal(gathered, each)

    sizes = [*SIZES[1:], 5, 2**16, 2**16, 2**17, 3]
    each = [torch.stack([values(other, size * n, torch.float32).view(size, n) for other in range(size)]) for n in sizes]
    parts, wholes = [torch.empty(n) for n in sizes], [torch.empty(size, n) for n in sizes]
    shared.reduce_scatter_each(parts, [its[rank()] for its in each])
    shared.gather_each(parts, wholes)
    return [torch.equal(whole, its.sum(0)) for whole, its in zip(wholes, each, strict=True)]


@pytest.mark.parametrize("size", [2, 3])
def test_every_collective_at_every_size(ranks, size):
    assert ranks(size)(every_collective) == [[True] * 9] * size


def sums_of_any_floats():
    generator = torch.Generator().manual_seed(rank())
    tensors = [torch.randn(numel, generator=generator) for numel in SIZES]
    for tensor in tensors:
        dist.all_reduce(tensor, group=group())
    return torch.cat(tensors)


def test_all_ranks_get_the_same_bits(ranks):
    first, *others = ranks(3)(sums_of_any_floats)
    assert all(torch.equal(first, other) for other in others)


def sum_in_different_layouts():
    tensor = torch.arange(24.0).view(1, 2, 3, 4)
    tensor = tensor.contiguous(memory_format=torch.channels_last) if rank() else tensor
    dist.all_reduce(tensor, group=group())
    return tensor.flatten().tolist()


def test_the_layout_of_a_tensor_does_not_matter(ranks):
    assert ranks(2)(sum_in_different_layouts) == [list(range(0, 48, 2))] * 2


def fail(how):
    """In a group of its own, since a failure leaves a group unusable."""
    store = dist.PrefixStore(how, dist.distributed_c10d._get_default_store())
    shared, errors = SharedMemoryGroup(store, rank(), 2, timedelta(seconds=20)), []
    with patch.object(links, "_BROKEN", set()), patch.object(shared_memory, "_ENTERED", {}):
        if how == "late":
            shared.links.timeout = 0.5
        if how == "gone" and rank():
            shared.links.close()
        for _ in range(2) if how == "mismatch" or not rank() else ():
            with pytest.raises(RuntimeError) as error:
                shared.allreduce([torch.ones(2 + rank())])
            errors.append(str(error.value))
    dist.barrier()
    return errors


@pytest.mark.parametrize(
    ("how", "cause"),
    [
        ("mismatch", "Collective mismatch: rank 0 is in an all-reduce (add) of 2 values"),
        ("gone", "Rank 0 has lost contact"),
        ("late", "Timed out waiting 0.5 s for rank 1"),
    ],
)
def test_a_failure_names_its_cause_and_no_collective_may_follow(ranks, how, cause):
    (first, second), _ = ranks(2)(fail, how)
    assert cause in first and "An earlier collective" in second


def test_another_users_process_is_not_taken_for_a_rank():
    store, users = dist.HashStore(), iter([12345])
    own_user = links.os.geteuid()
    with patch.object(links.os, "geteuid", lambda: next(users, own_user)), ThreadPoolExecutor(1) as pool:
        first = pool.submit(Links, store, 0, 2, 20)
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as stranger:
            stranger.connect(b"\0stoke-" + store.get("links/0"))
            assert stranger.recv(1) == b""
        second = Links(store, 1, 2, 20)
        answer = pool.submit(lambda: first.result().exchange(b"0"))
        assert (second.exchange(b"1"), answer.result()) == ([b"0"], [b"1"])


def fit_on_gloo(strategy):
    def refuse(*_):
        raise AssertionError("gloo was asked for")

    with patch.object(SharedMemoryGroup, "_meet", refuse):
        return fit(strategy, None, Recipe(), settings={"process_group_backend": "gloo"})


@pytest.mark.parametrize("strategy", ["stoke_ddp", "stoke_oss_sddp", "stoke_fsdp"])
def test_a_backend_that_is_named_carries_everything(run, strategy):
    assert_matches(train(Recipe()), run(fit_on_gloo, strategy))
