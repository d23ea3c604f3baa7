"""The accelerator of tests/gpu: CUDA, or the simulated device where SIMULATED_DEVICE is set."""

import os
import traceback
from contextlib import contextmanager
from pathlib import Path

import lightning as L
import torch

SIMULATED = bool(os.environ.get("SIMULATED_DEVICE"))
if SIMULATED:
    from tests.support.device import runtime
    from tests.support.device.libraries import SimulatedAccelerator
TYPE = runtime.TYPE if SIMULATED else "cuda"
COUNT = torch.get_device_module(TYPE).device_count()

# The waits in a steady step that a library means to make: (its file, its function) -> why.
WAITS_BY_DESIGN = {
    ("stage3.py", "__reduce_and_partition_ipg_grads"): (
        "ZeRO stage 3 bounds the memory of gradients in flight by waiting for the third last bucket. The device has "
        "the later two to work on."
    ),
    ("stage_1_and_2.py", "independent_gradient_partition_epilogue"): (
        "With overlap_comm, which is off by default, ZeRO stage 2 waits for its side stream before it frees gradients."
    ),
}


class GPUs(SimulatedAccelerator if SIMULATED else L.pytorch.accelerators.CUDAAccelerator):
    """Lists a device twice where there are too few, which Lightning refuses."""

    @staticmethod
    def parse_devices(devices):
        return [index % COUNT for index in range(devices)]


def forbid_waits(forbidden):
    if SIMULATED:
        runtime.forbids_waits = forbidden
    else:
        torch.cuda.set_sync_debug_mode("error" if forbidden else "default")


class ForbidsWaits(L.Callback):
    """From the start of a batch to that of the next, once the first steps are over.

    Not in steps 4 and 8, after which the strategies that shard weights pool what they have seen of autocast.
    """

    def __init__(self, steps=(5, 6, 10, 11, 12)):
        self.steps = steps

    def on_train_batch_start(self, trainer, module, batch, index):
        forbid_waits(trainer.global_step + 1 in self.steps)

    def on_train_batch_end(self, trainer, *_):
        if trainer.is_last_batch:
            forbid_waits(False)


@contextmanager
def without_faults():
    """Fails on a race or a forbidden wait that the simulated device has seen. CUDA raises at such a wait."""
    try:
        yield
    finally:
        if SIMULATED or torch.cuda.is_initialized():
            forbid_waits(False)
        faults = []
        if SIMULATED:
            faults, runtime.faults = runtime.faults, []
    found = {
        f"{what}\n{''.join(traceback.format_list(calls[-7:]))}"
        for what, calls in faults
        if what.startswith("race") or not any((Path(c.filename).name, c.name) in WAITS_BY_DESIGN for c in calls)
    }
    assert not found, "\n".join(sorted(found))
