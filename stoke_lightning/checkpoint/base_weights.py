"""Checkpoints of only what trains. They leave out the base: frozen weights that still are as the module was built."""

import copy
import warnings
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from stoke_lightning.checkpoint.checksums import checksums
from stoke_lightning.checkpoint.exchange import Exchange
from stoke_lightning.checkpoint.section import BASE, KEY, VERSION_WITHOUT_BASE, section_to_read
from stoke_lightning.checkpoint.weights import keys_of
from stoke_lightning.modules.names import plain_name, with_plain_keys
from stoke_lightning.modules.quantized import is_packed
from stoke_lightning.utils.patterns import listing

# By key: `shape`, `dtype`, and a list `crc32`, of the values as they were built and as a precision has cast them.
Description = dict[str, dict[str, Any]]

# The module's attribute for it. So no later run, in any process, takes a weight that was trained for the base.
AS_BUILT = "_stoke_as_built"


def parameter_keys(module: nn.Module) -> dict[Tensor, list[str]]:
    """Each parameter's plain keys in the state dict. Those of a 4-bit weight include its scales."""
    state = with_plain_keys(module.state_dict())
    found = keys_of(state, [param for param in module.parameters() if not param.is_meta])
    owners = {key: keys for param, keys in found.items() if is_packed(param) for key in keys}
    for key in state if owners else ():
        owners.get(f"{key.rpartition('.weight.')[0]}.weight", []).append(key)
    return found


def _describe(
    module: nn.Module, state: Mapping[str, Any], keys: Collection[str], exchange: Exchange, cast: Any = None
) -> Description:
    """Of those keys that rank 0's `state` has values for. Every rank must call it."""
    packed = {key for param, its in parameter_keys(module).items() if is_packed(param) for key in its}
    tensors = {key: state[key] for key in keys if isinstance(state.get(key), Tensor) and not state[key].is_meta}
    sums = [checksums(tensors, packed, exchange, dtype) for dtype in dict.fromkeys((None, cast))]

    def entry(key: str, tensor: Tensor) -> dict[str, Any]:
        shape, dtype = ([tensor.nbytes], torch.uint8) if key in packed else ([*tensor.shape], tensor.dtype)
        return {"shape": shape, "dtype": dtype, "crc32": [*dict.fromkeys(its[key] for its in sums)]}

    return exchange.peers.first(lambda: {key: entry(key, tensor) for key, tensor in tensors.items()})


def _is_the_same(found: Mapping[str, Any] | None, base: Mapping[str, Any] | None) -> bool:
    return bool(found and base and found["shape"] == base["shape"] and found["crc32"][0] in base["crc32"])


def note_base(module: nn.Module, exchange: Exchange, cast: torch.dtype | None) -> None:
    """Before anything loads or casts the plain module's weights. The run will give them the type `cast` for good."""
    if exchange.peers.first(lambda: AS_BUILT not in vars(module)):
        keys = [*chain(*parameter_keys(module).values())]
        vars(module)[AS_BUILT] = _describe(module, with_plain_keys(module.state_dict()), keys, exchange, cast)


def without_base(
    checkpoint: dict[str, Any], module: nn.Module, frozen: Collection[list[str]], exchange: Exchange
) -> dict[str, Any]:
    """A shallow copy. `frozen` has the keys of each parameter that may be left out. Every rank must call it."""
    state, built = checkpoint.get("state_dict", {}), vars(module).get(AS_BUILT, {})
    frozen = [[key for key in keys if key in state] for keys in frozen]
    found = _describe(module, state, [key for key in chain(*frozen) if key in built], exchange)
    unchanged = (keys for keys in frozen if all(_is_the_same(found.get(key), built.get(key)) for key in keys))
    base = {key: built[key] for key in chain(*unchanged)}
    if not base:
        if any(frozen) and exchange.peers.rank == 0:
            warnings.warn(
                "trainable_only=True leaves nothing out, since no frozen weight is as it was when the first run "
                "started. Load the base in `__init__`, `setup` or `configure_model`.",
                stacklevel=2,
            )
        return checkpoint
    state = copy.copy(state)
    for key in base:
        del state[key]
    return checkpoint | {"state_dict": state, KEY: checkpoint[KEY] | {"version": VERSION_WITHOUT_BASE, BASE: base}}


def left_out_of(checkpoint: Mapping[str, Any]) -> Description:
    """Less what a hook has put back."""
    present = {*map(plain_name, checkpoint.get("state_dict", ()))}
    return {key: entry for key, entry in section_to_read(checkpoint).get(BASE, {}).items() if key not in present}


def check_base(
    module: nn.Module, state: Mapping[str, Any], base: Description, exchange: Exchange, strict: bool
) -> None:
    """Compare the module's `state` with what a checkpoint has left out. Every rank must call it."""
    found = _describe(module, with_plain_keys(state), base, exchange)
    wrong = [key for key in base if not _is_the_same(found.get(key), base[key])]
    if not wrong:
        return
    key, own, saved = wrong[0], found.get(wrong[0]), base[wrong[0]]
    if own is None:
        cause = "is not in the module"
    elif (own["dtype"] == torch.uint8) != (saved["dtype"] == torch.uint8):
        cause = f"is quantized only in {'this module' if own['dtype'] == torch.uint8 else 'that base'}"
    elif own["shape"] != saved["shape"]:
        cause = f"has the shape {own['shape']}, and had {saved['shape']}"
    else:
        types = "" if own["dtype"] == saved["dtype"] else f" It is {own['dtype']}, and was {saved['dtype']}."
        cause = f"has other values.{types}".removesuffix(".")
    message = (
        f"The checkpoint holds only what trains, and was saved on another base: {key!r} {cause}. {len(wrong)} of the "
        f"{len(base)} tensors that it leaves out differ: {listing(wrong)}."
    )
    if strict:
        raise ValueError(
            f"{message} Build the module from the same pretrained weights, type, quantization and seed. To use this "
            "base all the same, load with strict=False or `strict_loading = False`."
        )
    if exchange.peers.rank == 0:
        warnings.warn(message, stacklevel=2)


@contextmanager
def not_missing(module: nn.Module, base: Description) -> Iterator[None]:
    """Within it, a strict `load_state_dict` does not ask for these keys."""

    def forgive(_: nn.Module, keys: Any) -> None:
        keys.missing_keys[:] = [key for key in keys.missing_keys if plain_name(key) not in base]

    with module.register_load_state_dict_post_hook(forgive):
        yield
