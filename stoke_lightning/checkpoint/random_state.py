"""Random generators, as plain data."""

import random
from array import array
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from lightning_utilities.core.apply_func import apply_to_collection

GENERATORS = (torch.Generator, random.Random, np.random.RandomState, np.random.Generator)
HOST = torch.device("cpu")


def collect_random_state(device: torch.device = HOST) -> dict[str, Any]:
    """The global generators, in bytes, which are quick to send and to load."""
    version, words, gauss = random.getstate()
    numpy_state: Any = np.random.get_state(legacy=True)
    name, keys, *rest = numpy_state
    state = {
        "python": (version, array("I", words).tobytes(), gauss),
        "numpy": (name, keys.tobytes(), *rest),
        "torch": torch.get_rng_state().numpy().tobytes(),
    }
    if device.type != "cpu":
        state[device.type] = torch.get_device_module(device).get_rng_state(device).numpy().tobytes()
    return state


def restore_random_state(state: Mapping[str, Any], device: torch.device = HOST) -> None:
    version, words, gauss = state["python"]
    random.setstate((version, tuple(_numbers(words, np.uint32).tolist()), gauss))
    name, keys, *rest = state["numpy"]
    numpy_state: Any = (name, _numbers(keys, np.uint32), *rest)
    np.random.set_state(numpy_state)
    torch.set_rng_state(torch.from_numpy(_numbers(state["torch"], np.uint8)))
    if device.type in state:
        torch.get_device_module(device).set_rng_state(torch.from_numpy(_numbers(state[device.type], np.uint8)), device)


def _numbers(saved: Any, dtype: type) -> np.ndarray:
    """Format version 1 has tuples, lists and tensors in place of bytes."""
    return (np.frombuffer(saved, dtype) if isinstance(saved, bytes) else np.asarray(saved, dtype)).copy()


def generator_state(generator: Any) -> Any:
    """The state of a generator of any type in `GENERATORS`, as plain data."""
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, random.Random):
        return generator.getstate()
    legacy = isinstance(generator, np.random.RandomState)
    state = generator.get_state(legacy=False) if legacy else generator.bit_generator.state
    return apply_to_collection(state, np.ndarray, np.ndarray.tolist)


def set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.from_numpy(_numbers(state, np.uint8)))
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    else:
        generator.bit_generator.state = state
