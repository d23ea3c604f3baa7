"""Which blocks and weights of a module are split over a mesh, and the refusal of what cannot be. It needs no ranks."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import gcd

from torch import Tensor, nn

from stoke_lightning.engines.mesh.styles import Style, own_plan, planned_layers
from stoke_lightning.engines.units.choice import is_called, named_blocks
from stoke_lightning.modules.names import plain_name
from stoke_lightning.modules.quantized import is_packed
from stoke_lightning.sharding.layout import Slicing


@dataclass(frozen=True)
class Plan:
    blocks: Sequence[nn.Module]
    styles: Mapping[nn.Module, Style]
    slicings: Mapping[Tensor, Slicing]


def make_plan(
    root: nn.Module,
    tensor: int,
    context: int,
    wanted: Mapping[str, Style] | None,
    units: Sequence[nn.Module] | None = None,
) -> Plan:
    names = {module: plain_name(name) for name, module in root.named_modules()}
    if packed := [name for name, param in root.named_parameters() if is_packed(param)]:
        raise ValueError(f"The 4-bit weight {packed[0]!r} cannot run with tensor or context parallelism.")
    styles = {} if tensor == 1 else own_plan(root) if wanted is None else planned_layers(root, wanted)
    if tensor > 1 and not styles:
        raise ValueError(
            f"tensor_parallel={tensor} found no transformers model that has a plan. Pass one, as in "
            "tensor_plan={'blocks.*.up': 'column', 'blocks.*.down': 'row'}."
        )
    blocks = list(dict.fromkeys(_blocks(root, styles) if units is None else units))
    if not blocks:
        raise ValueError(
            "Tensor and context parallelism found no blocks to work on. Keep the model's layers in an `nn.ModuleList`, "
            "or name them in the `units` of StokeFSDPStrategy."
        )
    _check_blocks(root, blocks, styles, names)
    _check_sizes(root, styles, tensor, context, names)
    slicings = {param: its for layer, style in styles.items() for param, its in _slicings(layer, style, tensor)}
    return Plan(blocks, styles, slicings)


def _slicings(layer: nn.Module, style: Style, slices: int) -> Iterator[tuple[Tensor, Slicing]]:
    weight, bias = layer._parameters["weight"], layer._parameters.get("bias")
    assert weight is not None
    yield weight, Slicing(weight.shape, 0 if style.is_column else 1, slices, style.fused)
    if style.is_column and bias is not None:
        yield bias, Slicing(bias.shape, 0, slices, style.fused)


def _blocks(root: nn.Module, styles: Mapping[nn.Module, Style]) -> list[nn.Module]:
    """The repeated layers, and the parent of any other sliced layer."""
    blocks = list(_repeated(root, least=2)) or list(_repeated(root, least=1))
    covered = {module for block in blocks for module in block.modules()}
    for parent in root.modules():
        holds = any(styles.keys() & {child, getattr(child, "base_layer", None)} for child in parent.children())
        if holds and parent is not root and parent not in covered and is_called(parent):
            inner = set(parent.modules())
            blocks, covered = [*(block for block in blocks if block not in inner), parent], covered | inner
    return blocks


def _repeated(parent: nn.Module, least: int) -> Iterator[nn.Module]:
    if named := named_blocks(parent):
        yield from named
        return
    kinds = Counter(map(type, parent.children()))
    is_list = isinstance(parent, (nn.ModuleList, nn.Sequential, nn.ModuleDict))
    for child in parent.children():
        has_layers = any(any(True for _ in inner.parameters()) for inner in child.children())
        if is_list and is_called(child) and has_layers and kinds[type(child)] >= least:
            yield child
        else:
            yield from _repeated(child, least)


def _check_blocks(
    root: nn.Module, blocks: Sequence[nn.Module], styles: Mapping[nn.Module, Style], names: Mapping[nn.Module, str]
) -> None:
    inside = Counter(module for block in blocks for module in block.modules())
    if nested := [block for block in blocks if inside[block] > 1]:
        raise ValueError(
            f"The unit {names[nested[0]]!r} lies within another. With tensor or context parallelism, name only the "
            "outer ones in `units`."
        )
    owners = Counter(param for module in root.modules() for param in module.parameters(recurse=False))
    for layer in styles:
        if layer._parameters.get("weight") is None:
            problem = "computes its weight from others"
        elif inside[layer] > 1 or any(owners[param] > 1 for param in layer.parameters(recurse=False)):
            problem = "shares its weights"
        elif not inside[layer] or layer in blocks:
            problem = f"does not lie within a block such as {names[blocks[0]]!r}"
        else:
            continue
        raise ValueError(f"{names[layer]!r} {problem}, so it cannot be sliced. Pass a tensor_plan without it.")


def _check_sizes(
    root: nn.Module, styles: Mapping[nn.Module, Style], tensor: int, context: int, names: Mapping[nn.Module, str]
) -> None:
    """A transformers model states its heads. Those of any other show in the trial of each block."""
    sliced: dict[str, int] = {}
    for layer, style in styles.items():
        side = layer._parameters["weight"].shape[0 if style.is_column else 1]  # type: ignore[union-attr]
        if side % style.fused:
            raise ValueError(f"{names[layer]!r} has {side} output features, which are not {style.fused} equal parts.")
        sliced[f"features of {names[layer]!r}"] = side // style.fused
    left: dict[str, int] = {}
    for attention in root.modules():
        config, has_heads = getattr(attention, "config", None), hasattr(attention, "head_dim")
        if has_heads and isinstance(heads := getattr(config, "num_attention_heads", None), int):
            is_sliced = any(not styles[layer].is_closed for layer in attention.modules() if layer in styles)
            if is_sliced:
                keys = getattr(config, "num_key_value_heads", None) or heads
                sliced = {"attention heads": heads, "key and value heads": keys} | sliced
            left[f"{heads} attention heads" + f" over tensor_parallel={tensor}" * is_sliced] = (
                heads // tensor if is_sliced else heads
            )
    for what, count in sliced.items():
        if count % tensor:
            works = listed_divisors(gcd(*sliced.values()))
            raise ValueError(f"tensor_parallel={tensor} does not divide the {count} {what}. These do: {works}.")
    for what, count in left.items():
        if count % context:
            works = listed_divisors(gcd(*left.values()))
            raise ValueError(f"context_parallel={context} does not divide the {what}. These do: {works}.")


def divisors(number: int) -> list[int]:
    return [each for each in range(1, min(number, 256) + 1) if number % each == 0]


def listed_divisors(number: int) -> str:
    return ", ".join(map(str, divisors(number)))
