"""XLA's devices as a Lightning accelerator."""

from typing import Any

import torch
from lightning.pytorch.accelerators import Accelerator, CPUAccelerator, XLAAccelerator

from stoke_lightning.utils.overrides import overriding


class XLAHostAccelerator(XLAAccelerator):
    """XLA's CPU devices. Under an `XLAAccelerator`, Lightning evaluates without inference mode, which XLA lacks."""

    @staticmethod
    def parse_devices(devices: Any) -> int:
        return CPUAccelerator.parse_devices(devices)

    @staticmethod
    def get_parallel_devices(devices: Any) -> list[torch.device]:
        return [torch.device("xla", index) for index in range(devices)]

    @staticmethod
    def auto_device_count() -> int:  # type: ignore[override]
        return 1

    @staticmethod
    def is_available() -> bool:  # type: ignore[override]
        return True

    def get_device_stats(self, device: Any) -> dict[str, Any]:
        return CPUAccelerator().get_device_stats(device)


def choose_accelerator(given: str | Accelerator) -> Accelerator:
    """What the Trainer's `accelerator` means under XLA."""
    from torch_xla import runtime

    _count_tpus_locally()
    if isinstance(given, XLAAccelerator):
        return given
    kind = str(runtime.device_type()).lower() if given == "auto" else given
    if kind == "cpu" or isinstance(kind, CPUAccelerator):
        return XLAHostAccelerator()
    if kind != "tpu":
        asked = f"PJRT_DEVICE={runtime.device_type()}" if given == "auto" else f"accelerator={given!r}"
        raise ValueError(
            f"strategy='stoke_xla' runs on accelerator='cpu' or 'tpu', and was given {asked}. For GPUs, use "
            "strategy='stoke_single' or 'stoke_ddp'."
        )
    if not XLAAccelerator.is_available():
        raise ValueError(
            "strategy='stoke_xla' finds no TPU on this machine. Pass accelerator='cpu' for XLA's CPU devices."
        )
    return XLAAccelerator()


def _count_tpus_locally() -> None:
    """Every Trainer counts the TPUs, and torch-xla asks a cloud's metadata server for the cores of even zero chips.

    Lightning keeps the first answer for the life of the process.
    """
    from torch_xla._internal import tpu

    if not tpu.num_available_chips():
        with overriding(tpu, num_available_devices=lambda: 0):
            XLAAccelerator.auto_device_count()
