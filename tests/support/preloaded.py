"""What the fork server imports. Not this package, nor an engine: tests check what importing and starting them does."""

import gc
import os

os.environ["OMP_NUM_THREADS"] = "1"
gc.disable()

import lightning.pytorch.cli  # noqa: E402, F401
import pytest  # noqa: E402, F401
import torch.distributed.checkpoint  # noqa: E402, F401

if os.environ.get("SIMULATED_DEVICE"):
    from tests.support.device.libraries import introduce_to_deepspeed

    introduce_to_deepspeed()

gc.freeze()
gc.enable()
