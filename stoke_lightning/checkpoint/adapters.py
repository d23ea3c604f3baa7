"""What a checkpoint notes of a module's peft adapters, so that they can be exported without the module or peft."""

import json
import sys
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from stoke_lightning.modules.names import plain_name, uncompiled, with_plain_keys

# By the name of the peft model and then of the adapter: `config` and `keys`, or the `problem` that hinders its export.
Adapters = dict[str, dict[str, dict[str, Any]]]

# How an adapter file names the model that `PeftModel` wraps.
_WRAPPED = "base_model.model."


def describe_adapters(root: nn.Module) -> Adapters:
    """`keys` maps each key of an adapter's file to that in the root's state dict."""
    found: Adapters = {}
    for prefix, model in _peft_models(root, "") if "peft" in sys.modules else ():
        for name in model.peft_config:
            try:
                entry = {"config": _config(model.peft_config[name]), "keys": _keys(model, name, prefix)}
            except Exception as error:  # whatever peft makes of an adapter, the checkpoint must be saved
                entry = {"problem": f"{type(error).__name__}: {error}"}
            found.setdefault(prefix.removesuffix("."), {})[name] = entry
    return found


def keys_in(adapters: Adapters) -> set[str]:
    return {key for named in adapters.values() for entry in named.values() for key in entry.get("keys", {}).values()}


def add_trained(adapters: Adapters, keys: Collection[str]) -> None:
    """Of these keys, add a peft model's own, such as unfrozen norms and buffers. peft loads them with the adapter."""
    taken = keys_in(adapters)
    for prefix, named in adapters.items():
        start = f"{prefix}." if prefix else ""
        own = {key.removeprefix(start): key for key in keys if key.startswith(start) and key not in taken}
        for entry in (entry for entry in named.values() if "keys" in entry):
            entry["keys"] = {_in_file(key): there for key, there in own.items()} | entry["keys"]


def _peft_models(module: nn.Module, prefix: str) -> Iterator[tuple[str, Any]]:
    """The outermost: a `PeftModel`, or a module into which adapters were injected."""
    module = uncompiled(module)
    if isinstance(module, sys.modules["peft"].PeftModel) or isinstance(vars(module).get("peft_config"), Mapping):
        yield prefix, module
        return
    for name, child in module.named_children():
        yield from _peft_models(child, f"{prefix}{name}.")


def _config(config: Any) -> str:
    if config.is_prompt_learning:
        raise ValueError("peft computes a learned prompt as it saves it")
    return json.dumps(config.to_dict() | {"inference_mode": True}, indent=2, sort_keys=True, default=sorted)


def _keys(model: nn.Module, name: str, prefix: str) -> dict[str, str]:
    """peft chooses and renames them. It gets tensors without values, since the real ones may be sharded."""
    from peft import get_peft_model_state_dict

    state = with_plain_keys(model.state_dict())
    blanks = {k: torch.empty(v.shape, device="meta") for k, v in state.items() if isinstance(v, Tensor)}
    origins = {blank: key for key, blank in blanks.items()}
    chosen = get_peft_model_state_dict(model, blanks, name, save_embedding_layers=False)
    if computed := [key for key, value in chosen.items() if value not in origins]:
        raise ValueError(f"peft computes {computed[0]!r} as it saves it")
    return {_in_file(plain_name(key)): prefix + origins[value] for key, value in chosen.items()}


def _in_file(key: str) -> str:
    return key if key.startswith("base_model.") else _WRAPPED + key
