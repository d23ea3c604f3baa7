"""XLA's runtime, of which a process has one: its devices, its graphs and its random state."""

import os
import zlib
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor


def start(kind: str, devices: list[torch.device]) -> None:
    """Start the runtime on these devices of the `kind` "CPU" or "TPU", or check that it runs on them."""
    import torch_xla
    from torch_xla import runtime

    count = len(devices)
    if not torch_xla._XLAC._xla_runtime_is_initialized():
        runtime.set_device_type(kind)
        if kind == "CPU":
            os.environ["CPU_NUM_DEVICES"] = str(count)
    if count > 1 and not runtime.is_spmd() and not torch_xla._XLAC._xla_get_spmd_config_is_locked():
        runtime.use_spmd()
    running = runtime.global_runtime_device_count() if runtime.is_spmd() else 1
    if (runtime.device_type(), running) != (kind, count):
        raise RuntimeError(
            f"XLA runs on {running} {runtime.device_type()} device(s) in this process, and the Trainer asks for "
            f"{count} {kind} device(s). XLA cannot change its devices once it is in use: pass the same ones, or use a "
            "new process and leave XLA to the first Trainer."
        )
    torch_xla.device(devices[0].index)  # which makes it the default one
    if not hasattr(torch, "xla"):
        torch._register_device_module("xla", _DeviceModule)


def mark_step() -> None:
    """Run the operations that were recorded since the last call, without waiting for them."""
    import torch_xla

    # XLA would reseed here. Then the random numbers would depend on the count of these calls, which a resume changes.
    state = _DeviceModule.get_rng_state()
    torch_xla.sync()
    _DeviceModule.set_rng_state(state)


def seed_from_host() -> None:
    """`torch.manual_seed` does not reach XLA. The host's generator is only read, so its numbers stay the same."""
    _DeviceModule.set_rng_state(torch.tensor([zlib.crc32(torch.get_rng_state().numpy().tobytes())]).view(torch.uint8))


class _DeviceModule:
    """`torch.xla`, which torch-xla leaves out. Our checkpoints, our clocks and `torch.utils.checkpoint` use it."""

    _initialized = True

    @staticmethod
    def device(index: int) -> AbstractContextManager[None]:
        return nullcontext()  # the process has one device, which under SPMD stands for all

    @staticmethod
    def synchronize(device: object = None) -> None:
        from torch_xla.core import xla_model

        mark_step()
        xla_model.wait_device_ops()

    @staticmethod
    def get_rng_state(device: object = None) -> Tensor:
        from torch_xla.core import xla_model

        return torch.tensor([*xla_model.get_rng_state().to_bytes(8, "little")], dtype=torch.uint8, device="cpu")

    @staticmethod
    def set_rng_state(state: Tensor, device: object = None) -> None:
        import torch_xla

        torch_xla._XLAC._xla_set_rng_seed(int.from_bytes(bytes(state.tolist()), "little"), "")
