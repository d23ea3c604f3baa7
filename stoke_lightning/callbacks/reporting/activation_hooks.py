"""Seeing what modules return, on chosen batches only."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics import Metric

from stoke_lightning.distributed.statistics import named_tensors
from stoke_lightning.modules.hooks import ModuleHook
from stoke_lightning.modules.names import plain_name

_OUTSIDE_A_BATCH = ("on_train_batch_start", "on_train_batch_end", "on_validation_start", "on_train_epoch_end")


def modules_by_name(root: nn.Module) -> dict[str, nn.Module]:
    """Submodules by their uncompiled names, without metrics. A compiled one is given without its wrapper."""
    named = {plain_name(name): module for name, module in root.named_modules() if name}
    return {name: module for name, module in named.items() if not isinstance(module, Metric)}


def leaves(modules: Mapping[str, nn.Module]) -> list[str]:
    """The innermost modules. `MultiheadAttention` counts, since it uses its child's weights without calling it."""
    return [
        n for n, m in modules.items() if isinstance(m, nn.MultiheadAttention) or not any(True for _ in m.children())
    ]


class _Eager:
    """Forces eager mode until the last watcher exits. They are counted, since they do not exit in reverse order."""

    def __init__(self) -> None:
        self._watchers, self._stance = 0, ExitStack()

    def __enter__(self) -> None:
        if not self._watchers:
            self._stance.enter_context(torch.compiler.set_stance("force_eager"))
        self._watchers += 1

    def __exit__(self, *_: object) -> None:
        self._watchers -= 1
        if not self._watchers:
            self._stance.close()


_EAGER = _Eager()


class Activations:
    """Hooks the modules for one training batch at a time, so that other batches run as if nothing watched."""

    def __init__(self, modules: Mapping[str, nn.Module], take: Callable[[str, Tensor], None], until: ExitStack) -> None:
        self._modules, self._take = modules, take
        self._hooks = until.enter_context(ExitStack())

    def follow(self, hook: str, wanted: bool) -> None:
        """Call it before each of Lightning's hooks."""
        # Keep the hooks through backward, where activation checkpointing must rerun the modules in the same way.
        if hook in _OUTSIDE_A_BATCH:
            self._hooks.close()
        if hook == "on_train_batch_start" and wanted and self._modules:
            self._hooks.enter_context(_EAGER)  # compiled code ignores new hooks
            for name, module in self._modules.items():
                self._hooks.enter_context(module.register_forward_hook(ModuleHook(partial(self._see, name))))

    def _see(self, name: str, module: nn.Module, args: Any, output: Any) -> None:
        if torch._C._current_graph_task_id() == -1:
            with torch.no_grad():
                for key, tensor in named_tensors(name, output):
                    self._take(key, tensor)
