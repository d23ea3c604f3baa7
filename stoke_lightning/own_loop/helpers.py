"""The small helpers that the original Stoke had in `stoke.utils`."""

import os
from collections.abc import Sequence
from enum import Enum
from typing import Any

from torch.optim import Optimizer


class ParamNormalize(Enum):
    """The unit in which `Stoke.print_num_model_parameters` prints the count."""

    THOUSAND = 1e3
    MILLION = 1e6
    BILLION = 1e9
    TRILLION = 1e12


def zero_optimizer_grads(optimizer: Optimizer, apex: bool = False, horovod: bool = False) -> None:
    """Clear the optimizer's gradients. `apex` and `horovod` are accepted for the original's sake, and ignored."""
    optimizer.zero_grad()  # APEX's fused optimizers have no `set_to_none`, and for torch's it is the default


def unrolled_print(msg: str | Sequence[str] | Any, single_line: bool = False) -> None:
    """Print a message, or each message of a list, after the prefix "Stoke -- "."""
    parts = [str(part) for part in msg] if isinstance(msg, (list, tuple)) else [str(msg)]
    # One write, so that the lines of several ranks do not run together.
    print("".join(f"Stoke -- {line}\n" for line in ([", ".join(parts)] if single_line else parts)), end="", flush=True)


def make_folder(path: str | os.PathLike[str]) -> None:
    """Create a folder and its parents, unless it exists."""
    os.makedirs(path, exist_ok=True)
