"""Which `nn.Sequential` is piped, and where its layers lie."""

from collections.abc import Sequence
from contextlib import ExitStack
from itertools import accumulate, pairwise

import torch
from torch import Tensor, nn

from stoke_lightning.modules.names import plain_name
from stoke_lightning.utils.overrides import overriding
from stoke_lightning.utils.settings import suggest


def find_sequential(root: nn.Module, wanted: str | None) -> tuple[str, nn.Sequential]:
    """The one of that name, or else the only one with parameters that is not inside another."""
    found = {plain_name(name): m for name, m in root.named_modules(remove_duplicate=False) if _runs_in_order(m)}
    named = {name: module for name, module in found.items() if isinstance(module, nn.Sequential)}
    inner = {id(m) for outer in named.values() for m in outer.modules() if m is not outer}
    outermost = {id(m): name for name, m in reversed(named.items()) if id(m) not in inner and [*m.parameters()]}
    candidates = [name for name in named if name in outermost.values()]
    if wanted is None and len(candidates) == 1:
        wanted = candidates[0]
    if wanted in named:
        return wanted, named[wanted]
    if not candidates:
        raise ValueError(
            f"strategy='stoke_pipe' needs an `nn.Sequential` that has parameters and no `forward` of its own, and "
            f"{type(root).__name__} holds none. Put its layers into one, or use strategy='stoke_fsdp'."
        )
    listing = ", ".join(f"{name!r} ({len(named[name])} layers)" for name in candidates)
    if wanted is None:
        raise ValueError(
            f"{type(root).__name__} holds several `nn.Sequential`s. Pass StokePipeStrategy(sequential=...) with one "
            f"of: {listing}."
        )
    raise ValueError(
        f"sequential={wanted!r} names no `nn.Sequential` with the usual `forward`.{suggest(wanted, named)} The "
        f"candidates are: {listing}."
    )


def _runs_in_order(module: nn.Module) -> bool:
    return getattr(module.forward, "__func__", None) is nn.Sequential.forward


def even_balance(costs: Sequence[int], stages: int) -> list[int]:
    """How many layers each stage takes, so that the squares of the stages' costs have the least sum."""
    totals = [0, *accumulate(costs)]
    # For each number of leading layers, the best way to assign them to the stages so far.
    best: dict[int, tuple[int, list[int]]] = {0: (0, [])}
    for stage in range(stages):
        best = {
            stop: min(
                (cost + (totals[stop] - totals[start]) ** 2, [*sizes, stop - start])
                for start, (cost, sizes) in best.items()
                if start < stop
            )
            for stop in range(stage + 1, len(totals))
        }
    return best[len(costs)][1]


class Layout:
    """The stages of one module. All that is outside the Sequential goes with the first."""

    def __init__(
        self, root: nn.Module, wanted: str | None, balance: Sequence[int] | None, devices: Sequence[torch.device]
    ) -> None:
        self.root, self.devices = root, list(devices)
        self.name, self.sequential = find_sequential(root, wanted)
        layers = list(self.sequential)
        if len(layers) < len(devices):
            raise ValueError(f"{self.name!r} has {len(layers)} layers, too few for {len(devices)} devices. Pass fewer.")
        if balance is not None and sum(balance) != len(layers):
            raise ValueError(f"balance={list(balance)} adds up to {sum(balance)}, and {self.name!r} has {len(layers)}.")
        self._inside = {id(module): module for layer in layers for module in layer.modules()}
        outside = [module for module in root.modules() if id(module) not in self._inside]
        # The stage that holds each parameter. A tied one lies with its first user.
        self.homes: dict[Tensor, int] = {param: 0 for module in outside for param in module.parameters(recurse=False)}
        self.balance = list(balance or even_balance(self._costs(layers), len(devices)))
        self.stages = [layers[start:stop] for start, stop in pairwise(accumulate(self.balance, initial=0))]
        for index, stage in enumerate(self.stages):
            self.homes = {param: index for layer in stage for param in layer.parameters()} | self.homes
        self._refuse_shared_layers()

    def _costs(self, layers: list[nn.Module]) -> list[int]:
        """Parameters, and one more for each layer, so that layers without any are spread too."""
        costs = [1 + sum(param.numel() for param in layer.parameters()) for layer in layers]
        costs[0] += sum(param.numel() for param in self.homes)
        return costs

    def _refuse_shared_layers(self) -> None:
        stage_of: dict[int, int] = {}
        for index, stage in enumerate(self.stages):
            for module in (module for layer in stage for module in layer.modules()):
                has_state = module._parameters or module._buffers
                if has_state and stage_of.setdefault(id(module), index) != index:
                    name = next(plain_name(name) for name, its in self.root.named_modules() if its is module)
                    raise ValueError(
                        f"With balance={self.balance}, the layer {name!r} would run in two stages at once. Pass a "
                        "`balance` that keeps its uses together, or make two layers that share their parameters."
                    )

    def place(self) -> None:
        """Move each layer straight to its device: the whole module may not fit on the first."""
        for stage, device in reversed(list(zip(self.stages, self.devices, strict=True))):
            for layer in stage:
                layer.to(device)
        with ExitStack() as stack:
            for module in self._inside.values():
                stack.enter_context(overriding(module, _apply=lambda *_, module=module, **__: module))
            self.root.to(self.devices[0])
