"""The device's process group. It moves data through gloo, and keeps NCCL's rules.

Collectives run on a stream of their own, after the caller's. They take only dense tensors on the rank's device. A peer
that is gone raises nothing: the stream never ends.
"""

import os
from contextlib import contextmanager

import torch
import torch.distributed as dist

from tests.support.device.runtime import TYPE, library, module

BACKEND = "simulated_ccl"
os.environ["TORCH_FR_BUFFER_SIZE"] = "0"  # the flight recorder of newer torch cannot follow a group in Python
REDUCTIONS = [
    (dist.ReduceOp.SUM, lambda rows: rows.sum(0)),
    (dist.ReduceOp.AVG, lambda rows: rows.mean(0) if rows.is_floating_point() else rows.sum(0) // len(rows)),
    (dist.ReduceOp.MAX, lambda rows: rows.amax(0)),
    (dist.ReduceOp.MIN, lambda rows: rows.amin(0)),
]


def reduced(rows, options):
    wanted = dist.ReduceOp.SUM if options is None else options.reduceOp
    return next(reduce for op, reduce in REDUCTIONS if wanted == op)(rows)


def check(tensor, device):
    if tensor.device != device:
        raise RuntimeError(f"A collective of the group on {device} got a tensor on {tensor.device}.")
    if tensor.is_sparse or not (tensor.is_contiguous() or torch.ops.aten.is_non_overlapping_and_dense(tensor)):
        raise ValueError("Tensors must be non-overlapping and dense.")


@contextmanager
def as_hardware():
    library.act_as_hardware(True)
    try:
        yield
    finally:
        library.act_as_hardware(False)


class Work(dist.Work):
    """Waiting holds up the caller's stream, and not the host, which therefore never sees it completed."""

    def __init__(self, future):
        super().__init__()
        self.future = future

    def wait(self, timeout=None):
        self.future.wait()
        return True

    def get_future(self):
        return self.future

    def is_completed(self):
        return False


class Group(dist.ProcessGroup):
    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self.gloo, self.stream = dist.ProcessGroupGloo(store, rank, size, timeout), module.Stream()
        self.count = 0

    @contextmanager
    def on_own_stream(self, tensors):
        self.stream.wait_stream(module.current_stream(self.stream.device))
        for tensor in tensors:
            check(tensor, self.stream.device)
            tensor.record_stream(self.stream)
        with as_hardware(), module.stream(self.stream), torch.no_grad(), torch.autocast(TYPE, enabled=False):
            yield

    def run(self, inputs, outputs, compute):
        """`compute` takes each input as rows, one from each rank, and gives the outputs."""
        self.count += 1
        future = torch.futures.Future(devices=[self.stream.device])
        with self.on_own_stream([*inputs, *outputs]):
            values = compute(*map(self.rows_of, inputs))
            for output, value in zip(outputs, values, strict=False):
                output.data.copy_(value.view(output.shape))
            future.set_result(list(outputs or inputs))
        return Work(future)

    def rows_of(self, tensor):
        with torch.inference_mode(False):  # gloo writes from a thread that is not in that mode
            rows = torch.empty(self.size(), tensor.numel(), dtype=tensor.dtype, device="cpu")
        rows[self.rank()].view(tensor.shape).copy_(tensor)
        others = [rank for rank in range(self.size()) if rank != self.rank() and tensor.numel()]
        try:
            works = [self.gloo.recv([rows[rank].view(torch.uint8)], rank, 0) for rank in others]
            works += [self.gloo.send([rows[self.rank()].view(torch.uint8)], rank, 0) for rank in others]
            for work in works:
                work.wait()
        except RuntimeError:
            library.stall_current_stream()
        return rows

    def allreduce(self, tensors, options=None):
        return self.run(tensors, tensors, lambda *each: [reduced(rows, options) for rows in each])

    allreduce_coalesced = allreduce

    def reduce(self, tensors, options):
        return self.run(tensors, tensors[: options.rootRank == self.rank()], lambda rows: [reduced(rows, options)])

    def broadcast(self, tensors, options):
        # A tensor subclass sees NCCL's broadcast as a write on every rank, since that goes through the dispatcher.
        receives = options.rootRank != self.rank() or type(tensors[0]) not in (torch.Tensor, torch.nn.Parameter)
        return self.run(tensors, tensors[:receives], lambda rows: [rows[options.rootRank]])

    def allgather(self, outputs, tensors, options=None):
        return self.run(tensors, outputs[0], lambda rows: rows)

    def _allgather_base(self, output, tensor, options=None):
        return self.run([tensor], [output], lambda rows: [rows])

    def reduce_scatter(self, outputs, tensors, options=None):
        return self.run(tensors[0], outputs, lambda *each: [reduced(each[self.rank()], options)])

    def _reduce_scatter_base(self, output, tensor, options=None):
        return self.run([tensor], [output], lambda rows: [reduced(rows, options).view(self.size(), -1)[self.rank()]])

    all_gather_single, reduce_scatter_single = _allgather_base, _reduce_scatter_base

    def alltoall_base(self, output, tensor, received, sent, options=None):
        """Each rank's rows are padded to the largest part that any rank sends or gets."""
        width, parts = max(*received, *sent), tensor.split(list(sent))
        with self.on_own_stream([tensor]):
            padded = tensor.new_zeros(self.size(), width, *tensor.shape[1:])
            for row, part in zip(padded, parts, strict=True):
                row[: len(part)] = part

        def own(rows):
            theirs = rows.view(self.size(), *padded.shape)[:, self.rank()]
            return [torch.cat([part[:count] for part, count in zip(theirs, received, strict=True)])]

        return self.run([padded], [output], own)

    all_to_all_single = alltoall_base

    def barrier(self, opts=None):
        work = self.allreduce([torch.zeros(1, device=self.stream.device)])
        work.wait()
        module.current_stream(self.stream.device).synchronize()
        return work

    def _get_sequence_number_for_group(self):
        return self.count

    def _get_backend(self, device):
        return self.gloo  # torch asks it only what it supports

    def getBackendName(self):
        return BACKEND

    group_name = property(lambda self: dist.distributed_c10d._world.pg_names[self])
    _device_types = property(lambda self: [torch.device(TYPE)])


def gloo_allreduce(group, tensors, *options, original=dist.ProcessGroup.allreduce):
    """gloo takes CUDA tensors too, which its own thread copies."""
    if tensors[0].is_cpu:
        return original(group, tensors, *options)
    with as_hardware():
        (work := original(group, [on_host := tensors[0].cpu()], *options)).wait()
        tensors[0].copy_(on_host)
    return work


dist.ProcessGroup.allreduce = gloo_allreduce
dist.Backend.register_backend(BACKEND, Group, devices=[TYPE])
