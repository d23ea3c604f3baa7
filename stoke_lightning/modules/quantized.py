"""The 4-bit layers of bitsandbytes, which is imported only by a module that has them.

Such a weight holds packed codes, in a tensor of any type. In a floating one they are still no numbers: a cast destroys
them, and some read as NaN. Their scales lie in the weight's `quant_state`, which is neither parameter nor buffer.
"""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from stoke_lightning.utils.overrides import overriding


def is_packed(tensor: Tensor | None) -> bool:
    library = sys.modules.get("bitsandbytes.nn")
    return library is not None and isinstance(tensor, library.Params4bit)


def is_quantized_layer(module: nn.Module) -> bool:
    return any(map(is_packed, module._parameters.values()))


def packed_weights(root: nn.Module) -> dict[str, Any]:
    return {name: param for name, param in root.named_parameters() if is_packed(param)}


def parameter_like(param: Any, values: Tensor) -> nn.Parameter:
    """A stand-in with other values. That of a 4-bit weight shares its scales."""
    if not is_packed(param):
        return nn.Parameter(values, param.requires_grad)
    from bitsandbytes.nn import Params4bit

    settings = ("quant_state", "blocksize", "compress_statistics", "quant_type", "quant_storage", "bnb_quantized")
    return Params4bit(values, **{name: getattr(param, name) for name in settings})


def named_scales(root: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """What must be broadcast with each packed weight, under that weight's name."""
    for name, weight in packed_weights(root).items():
        state = weight.quant_state
        for scales in (state.absmax, state.offset, state.state2.absmax) if state.nested else (state.absmax,):
            yield name, scales


def quantize(root: nn.Module, device: torch.device) -> None:
    """A layer that was built by hand is quantized by its first move. The codes stay where the weight was."""
    for weight in packed_weights(root).values():
        if not weight.bnb_quantized:
            home = weight.device
            weight.data = weight.to(device).data.to(home)


def prepare_quantized(root: nn.Module, device: torch.device, until: ExitStack) -> None:
    """Do now what bitsandbytes would do to parameters in the middle of the run, or keep it from that."""
    quantize(root, device)
    for weight in packed_weights(root).values():
        weight.quant_state.to(device)
    layers = {name: layer for name, layer in root.named_modules() if is_quantized_layer(layer)}
    for name, layer in layers.items():
        bias, dtype = layer._parameters.get("bias"), getattr(layer, "compute_dtype", None)
        if bias is None:
            continue
        if bias.requires_grad and {bias.dtype, dtype or bias.dtype} != {torch.float32}:
            raise ValueError(
                f"The 4-bit layer {name!r} would cast its trained bias to its compute type for good, and lose small "
                "updates. Freeze the bias, or make both fp32."
            )
        bias.data = bias.data.to(dtype or bias.dtype)
    # On some CPUs, evaluation would repack the weight in another shape, for a kernel that has no gradient.
    for layer in layers.values():
        until.enter_context(overriding(layer, support_avx512bf16_for_cpu=False))


@contextmanager
def packed_as_bytes(root: nn.Module) -> Iterator[None]:
    """Around code that casts every floating parameter."""
    types = {weight: weight.dtype for weight in packed_weights(root).values() if weight.bnb_quantized}
    for weight in types:
        weight.data = weight.data.view(torch.uint8)
    try:
        yield
    finally:
        for weight, dtype in types.items():
            weight.data = weight.data.view(dtype)


@contextmanager
def loading_quantized(root: nn.Module) -> Iterator[None]:
    """Within it, `load_state_dict` takes the scales, which bitsandbytes saves and does not load."""
    with ExitStack() as hooks:
        for layer in filter(is_quantized_layer, root.modules()):
            hooks.enter_context(layer.register_load_state_dict_pre_hook(_load_scales))
        yield


def _load_scales(layer: Any, state: dict[str, Any], prefix: str, *others: Any) -> None:
    from bitsandbytes.functional import QuantState

    weight, key, errors = layer._parameters["weight"], f"{prefix}weight", others[-1]
    parts = {name.removeprefix(f"{key}."): state.pop(name) for name in list(state) if name.startswith(f"{key}.")}
    if key not in state or not (parts or weight.bnb_quantized):
        return
    if not parts:
        errors.append(f"{key} is a 4-bit weight, and the checkpoint has no scales for it.")
        del state[key]
        return
    device = weight.absmax.device if weight.bnb_quantized else weight.device
    saved = QuantState.from_dict({name: part.clone() for name, part in parts.items()}, device)
    shape = weight.quant_state.shape if weight.bnb_quantized else weight.shape
    if saved.shape != shape:
        errors.append(f"{key} has the shape {tuple(saved.shape)} in the checkpoint, and {tuple(shape)} in the module.")
        del state[key]
        return
    if state[key].dtype != weight.quant_storage:
        state[key] = state[key].view(-1).view(torch.uint8).view(weight.quant_storage).view(-1, 1)
    if not weight.bnb_quantized:
        weight.data = torch.empty(state[key].shape, dtype=weight.quant_storage, device=weight.device)
    weight.quant_state = layer.quant_state = saved
    weight.quant_type, weight.blocksize, weight.compress_statistics = saved.quant_type, saved.blocksize, saved.nested
    weight.bnb_quantized = True
