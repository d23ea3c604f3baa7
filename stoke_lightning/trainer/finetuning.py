"""What saving and loading do for a module that trains a part of itself, on a base that stays as it is."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import nn

from stoke_lightning.checkpoint import base_weights
from stoke_lightning.checkpoint.adapters import add_trained, describe_adapters, keys_in
from stoke_lightning.checkpoint.exchange import Exchange, current_exchange
from stoke_lightning.checkpoint.peers import Peers
from stoke_lightning.checkpoint.section import ADAPTERS, KEY
from stoke_lightning.modules.quantized import loading_quantized, quantize
from stoke_lightning.trainer.run import Run


def saves_trainable_only(plugin: object) -> bool:
    """Also within a wrapper, such as Lightning's `AsyncCheckpointIO`."""
    return getattr(getattr(plugin, "checkpoint_io", plugin), "trainable_only", False)


def note_base(module: nn.Module, peers: Peers, device: torch.device, cast: torch.dtype | None) -> None:
    quantize(module, device)
    base_weights.note_base(module, Exchange(peers, splits_writes=False), cast)


def for_saving(checkpoint: dict[str, Any], run: Run, module: nn.Module, trainable_only: bool) -> dict[str, Any]:
    """A shallow copy that names the adapters and, with `trainable_only`, lacks the base."""
    adapters = describe_adapters(module)
    if not (adapters or trainable_only):
        return checkpoint
    trained = {shard.param for shard in run.step.view if shard.trains} if run.step else set()
    of_adapters = keys_in(adapters)  # a frozen one, too, is no part of a pretrained model
    frozen = [
        keys
        for param, keys in base_weights.parameter_keys(module).items()
        if not (param.requires_grad or param in trained) and of_adapters.isdisjoint(keys)
    ]
    if trainable_only:
        checkpoint = base_weights.without_base(checkpoint, module, frozen, current_exchange())
    if not (adapters and "state_dict" in checkpoint):
        return checkpoint
    base = base_weights.left_out_of(checkpoint) or {*chain(*frozen)}
    add_trained(adapters, [k for k, v in checkpoint["state_dict"].items() if k not in base and torch.is_tensor(v)])
    return checkpoint | {KEY: checkpoint[KEY] | {ADAPTERS: adapters}}


@contextmanager
def loading(
    checkpoint: Mapping[str, Any],
    module: nn.Module,
    strict: bool,
    state: Callable[[], Mapping[str, Any]],
    peers: Callable[[], Peers] = Peers,
    device: torch.device | None = None,
) -> Iterator[None]:
    """Around `load_state_dict`. `state` gives the module's, as for a save. Without the base, all ranks must come."""
    if base := base_weights.left_out_of(checkpoint):
        quantize(module, device or torch.device("cpu"))
        exchange = Exchange(peers(), splits_writes=False)
        with exchange.open():
            base_weights.check_base(module, state(), base, exchange, strict)
    with loading_quantized(module), base_weights.not_missing(module, base):
        yield
