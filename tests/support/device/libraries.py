"""Introduces the device to Lightning, FairScale's Pipe and DeepSpeed, so that they treat it as they treat CUDA."""

import os
import types

import torch
from fairscale.nn.pipe import stream as pipe_streams
from lightning.pytorch.accelerators import Accelerator, AcceleratorRegistry

from tests.support.device.group import BACKEND
from tests.support.device.runtime import TYPE, module


class SimulatedAccelerator(Accelerator):
    name = staticmethod(lambda: TYPE)
    is_available = staticmethod(module.is_available)
    auto_device_count = staticmethod(module.device_count)
    setup_device = staticmethod(module.set_device)
    parse_devices = staticmethod(lambda devices: devices if isinstance(devices, list) else list(range(int(devices))))
    get_parallel_devices = staticmethod(lambda indices: [torch.device(TYPE, index) for index in indices])

    def teardown(self):
        pass


AcceleratorRegistry.register(TYPE, SimulatedAccelerator)

# Pipe has no interface for other devices. It compares their type with "cuda".
pipe_streams.torch = types.SimpleNamespace(cuda=module, device=torch.device)
for function in (pipe_streams.new_stream, pipe_streams.current_stream, pipe_streams.default_stream):
    constants = tuple(TYPE if value == "cuda" else value for value in function.__code__.co_consts)
    function.__code__ = function.__code__.replace(co_consts=constants)


def introduce_to_deepspeed():
    """Apart, since importing it takes seconds."""
    os.environ["DS_ACCELERATOR"] = "cpu"
    from deepspeed.accelerator import cuda_accelerator, set_accelerator

    class Simulated(cuda_accelerator.CUDA_Accelerator):
        def __init__(self):
            self._name, self._communication_backend_name, self._compile_backend = TYPE, BACKEND, "eager"

        Stream, Event = module.Stream, module.Event
        device_name = staticmethod(lambda index=None: TYPE if index is None else f"{TYPE}:{index}")
        current_device_name = staticmethod(lambda: f"{TYPE}:{module.current_device()}")
        on_accelerator = staticmethod(lambda tensor: tensor.device.type == TYPE)
        range_push = range_pop = reset_peak_memory_stats = staticmethod(lambda *_, **__: None)
        available_memory = staticmethod(lambda index=None: 2**34)
        is_current_stream_capturing = staticmethod(lambda: False)

    for name in vars(module).keys() & vars(cuda_accelerator.CUDA_Accelerator).keys() - {"Stream", "Event"}:
        setattr(Simulated, name, staticmethod(getattr(module, name)))
    set_accelerator(Simulated())
