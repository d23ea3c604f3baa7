"""Whether a strategy can run here. No Trainer is made: with torch-xla, one would ask a cloud's metadata server."""

import re

import torch
import torch.distributed as dist

from stoke_lightning.registry import STRATEGIES
from stoke_lightning.strategies.base import StokeStrategy
from stoke_lightning.strategies.families.distributed import DistributedStrategy


def obstacle(name: str, device: torch.device) -> str | None:
    """What is missing, with the command that fixes it."""
    try:
        strategy = STRATEGIES[name]()
        if isinstance(strategy, StokeStrategy):
            strategy.check_engine(device)
    except ImportError as error:
        return re.sub(r"^strategy=\S+ ", "", str(error))
    if isinstance(strategy, DistributedStrategy) and not (dist.is_available() and dist.is_gloo_available()):
        return "needs a torch with gloo. Install it with: pip install --force-reinstall torch"
    return None
