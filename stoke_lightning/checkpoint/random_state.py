"""A rank's random generators, as plain data."""

import random
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch


def collect_random_state(device: torch.device) -> dict[str, Any]:
    numpy_state: Any = np.random.get_state(legacy=True)
    name, keys, *rest = numpy_state
    state = {"python": random.getstate(), "numpy": (name, keys.tolist(), *rest), "torch": torch.get_rng_state()}
    if device.type != "cpu":
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    return state


def restore_random_state(state: Mapping[str, Any], device: torch.device) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type], device)
