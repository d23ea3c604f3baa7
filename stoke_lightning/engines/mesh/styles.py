"""How one linear layer is sliced, and which layers of a model are."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch import nn

from stoke_lightning.modules.names import plain_name
from stoke_lightning.utils.patterns import name_matches
from stoke_lightning.utils.settings import suggest


class Style(NamedTuple):
    # Whether a rank has some of the output features. If not, it has some of the input features.
    is_column: bool
    # Whether the layer takes and returns whole tensors, which is right whatever the code around it does.
    is_closed: bool = False
    # How many projections of one size are fused in its output.
    fused: int = 1


_STYLES = {
    "column": Style(True),
    "row": Style(False),
    "column_gather": Style(True, is_closed=True),
    "row_split": Style(False, is_closed=True),
}
_OF_TRANSFORMERS = {
    "colwise": Style(True),
    "rowwise": Style(False),
    **dict.fromkeys(("colwise_gather_output", "colwise_rep"), Style(True, is_closed=True)),
    **dict.fromkeys(("rowwise_split_input", "rowwise_rep"), Style(False, is_closed=True)),
    "packed_colwise": Style(True, fused=2),
}
_FUSED = re.compile(r"column:([1-9]\d{0,3})")


def parse_plan(plan: Any) -> dict[str, Style]:
    if not (isinstance(plan, Mapping) and plan and all(isinstance(pattern, str) for pattern in plan)):
        raise ValueError(f"tensor_plan={plan!r} is not valid: pass a dict such as {{'blocks.*.up': 'column'}}.")
    return {pattern.strip(): _parse_style(pattern, word) for pattern, word in plan.items()}


def _parse_style(pattern: str, word: Any) -> Style:
    text = str(word).strip().lower()
    if fused := _FUSED.fullmatch(text):
        return Style(True, fused=int(fused[1]))
    if (style := _STYLES.get(text) or _OF_TRANSFORMERS.get(text)) is None:
        raise ValueError(
            f"tensor_plan gives {pattern!r} the style {word!r}, which is not known.{suggest(text, _STYLES)} The styles "
            f"are: {', '.join(_STYLES)}, and 'column:3' for three fused projections."
        )
    return style


def planned_layers(root: nn.Module, plan: Mapping[str, Style]) -> dict[nn.Module, Style]:
    """A pattern may leave out the first parts of a name. Where several match a layer, the last one counts."""
    modules = {plain_name(name): module for name, module in root.named_modules() if name}
    found: dict[nn.Module, Style] = {}
    for pattern, style in plan.items():
        named = [name for name in modules if name_matches(name, pattern) or name_matches(name, f"*.{pattern}")]
        if not (layers := [layer for name in named for layer in _linear_parts(modules[name], style)]):
            linear = [name for name, module in modules.items() if isinstance(module, nn.Linear)]
            raise ValueError(
                f"tensor_plan names {pattern!r}, which matches no `nn.Linear`.{suggest(pattern, linear)} The first "
                f"ones are: {', '.join(linear[:12])}."
            )
        found |= dict.fromkeys(layers, style)
    return found


def own_plan(root: nn.Module) -> dict[nn.Module, Style]:
    """That of each transformers model within it, for its linear layers. Its experts and embeddings are not sliced."""
    found: dict[nn.Module, Style] = {}
    for model in root.modules():
        plan = getattr(getattr(model, "config", None), "base_model_tp_plan", None)
        if not isinstance(plan, Mapping) or getattr(model, "base_model", None) is not model:
            continue
        for name, module in model.named_modules():
            word = plan.get(re.sub(r"(?<=\.)\d+(?=\.|$)", "*", plain_name(name)))
            if style := _OF_TRANSFORMERS.get(str(word)):
                found |= dict.fromkeys(_linear_parts(module, style), style)
    return found


def _linear_parts(module: nn.Module, style: Style) -> Iterator[nn.Module]:
    """Of peft's LoRA layer: the base, and the factor that has the sliced side."""
    if isinstance(base := getattr(module, "base_layer", None), nn.Linear):
        yield base
        yield from getattr(module, "lora_B" if style.is_column else "lora_A", {}).values()
    elif isinstance(module, nn.Linear) and not isinstance(module, nn.modules.linear.NonDynamicallyQuantizableLinear):
        yield module
