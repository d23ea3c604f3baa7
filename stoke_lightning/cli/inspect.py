"""`stoke inspect`. It checks every tensor, and holds no large one in memory."""

from argparse import Namespace
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor

from stoke_lightning.checkpoint.base_weights import left_out_of
from stoke_lightning.checkpoint.foreign.neutral import problem_of
from stoke_lightning.checkpoint.section import ADAPTERS, CONVERTED_FROM, section_to_read
from stoke_lightning.checkpoint.storage.atomic import locate
from stoke_lightning.checkpoint.storage.reading import check_checkpoint, open_checkpoint
from stoke_lightning.checkpoint.tree import tensors_in
from stoke_lightning.cli.text import print_table


def run(options: Namespace) -> int:
    check_checkpoint(options.checkpoint)
    content = open_checkpoint(options.checkpoint).content
    filesystem, name = locate(options.checkpoint)
    section, state = section_to_read(content), content.get("state_dict", {})
    kind = "sharded folder" if filesystem.isdir(name) else "file"
    origin = f"format version {section['version']}" if section else "not written by stoke-lightning"
    if CONVERTED_FROM in section:
        source = section[CONVERTED_FROM]
        origin = source if filesystem.isdir(name) else f"{origin}, converted from {source}"
    rows: list[tuple[str, Any]] = [("checkpoint", f"{kind}, {filesystem.du(name):,} bytes, {origin}")]
    labels = {"pytorch-lightning_version": "lightning", "epoch": "epoch", "global_step": "step"}
    rows += [(label, content[key]) for key, label in labels.items() if key in content]
    rows.append(("weights", _describe(tensors_in(state))))
    if base := left_out_of(content):
        rows.append(("left out", f"{len(base)} tensors of the frozen base"))
    adapters = section.get(ADAPTERS, {})
    rows.append(("adapters", ", ".join(f"{name} of {its!r}" for its, named in adapters.items() for name in named)))
    rows.append(("prefixes", ", ".join(dict.fromkeys(str(key).partition(".")[0] for key in state))))
    for number, optimizer in enumerate(content.get("optimizer_states", ())):
        if problem := problem_of(optimizer):
            rows.append((f"optimizer {number}", f"cannot be resumed: {problem}"))
            continue
        rates = [group.get("lr") for group in optimizer.get("param_groups", ())]
        rows.append((f"optimizer {number}", f"lr {rates}; {_describe(tensors_in(optimizer.get('state', {})))}"))
    if "weight_ema" in section:
        rows.append(("weight EMA", f"{section['weight_ema']['updates']} updates"))
    rows.append(("callbacks", ", ".join(str(key).partition("{")[0] for key in content.get("callbacks", ()))))
    rows.append(("stoke entries", ", ".join(map(str, section))))
    for label, values in (("hparams", content.get("hyper_parameters")), ("extras", section.get("extras"))):
        if isinstance(values, Mapping):
            rows += [(f"{label}.{key}", f"{value!r:.100}") for key, value in values.items() if key != "_instantiator"]
    print_table(row for row in rows if row[1] != "")
    if options.tensors:
        print()
        print_table([key, list(value.shape), value.dtype] for key, value in state.items() if isinstance(value, Tensor))
    return 0


def _describe(tensors: Iterable[Tensor]) -> str:
    distinct = {id(tensor): tensor for tensor in tensors}.values()
    types = sorted({str(tensor.dtype).removeprefix("torch.") for tensor in distinct})
    return ", ".join([f"{len(distinct)} tensors", f"{sum(t.numel() for t in distinct):,} elements", *types])
