"""The `compile` setting: `torch.compile` of each block's `forward`.

The block's hooks, its casts and its activation checkpointing stay outside. So a unit is gathered between two graphs,
and each block's gradients can be reduced while the blocks before it are still in backward.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from copy import deepcopy
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch._dynamo import callback_handler, config
from torch._dynamo.exc import FailOnRecompileLimitHit, InvalidBackend

from stoke_lightning.modules.forwards import replace_forward
from stoke_lightning.modules.unrounded import OneType
from stoke_lightning.sharding.shards import put_back_grad
from stoke_lightning.utils.settings import flag, passed_on

# `CastModule.within_a_call`, of the engine that runs the module.
WithinACall = Callable[[], AbstractContextManager[torch.dtype | None]]

_RESERVED = {"model": "each block is compiled", "disable": "pass compile=False"}
_BY_CODE = (FunctionType, MethodType)


def compile_arguments(setting: Any) -> dict[str, Any] | None:
    """Those of `torch.compile`, or None if the setting is off."""
    if not isinstance(setting, Mapping):
        try:
            return {} if flag("compile", setting) else None
        except ValueError:
            wanted = "True, False or a dict of `torch.compile`'s arguments"
            raise ValueError(f"compile={setting!r} is not valid: pass {wanted}.") from None
    arguments = passed_on("compile", setting, torch.compile, _RESERVED)
    for name in ("fullgraph", "dynamic"):
        if arguments.get(name) is not None:
            arguments[name] = flag(f"compile[{name!r}]", arguments[name])
    try:
        _compiled(nn.Module, arguments)  # which compiles nothing until it is called
    except (InvalidBackend, RuntimeError, TypeError) as error:
        raise ValueError(f"compile={setting!r} is not valid: {error}") from None
    return arguments


def compile_blocks(
    blocks: Sequence[nn.Module], arguments: Mapping[str, Any], within_a_call: WithinACall, until: ExitStack
) -> None:
    counts = Counter(map(type, blocks))
    compiled = {kind: _compiled(kind, arguments) for kind in counts}
    for block in blocks:
        calls = _Calls(block, compiled[type(block)], _compiler_settings(counts[type(block)]), within_a_call)
        replace_forward(block, partial(_Calls.run, calls), until)


class _Calls:
    def __init__(
        self, block: nn.Module, compiled: Callable[..., Any], settings: dict[str, Any], within_a_call: WithinACall
    ) -> None:
        self._block, self._layers = block, [layer for layer in block.modules() if layer is not block]
        self._hidden: dict[Tensor, Tensor] = {}
        self._compiled, self._settings, self._within_a_call = compiled, config.patch(settings), within_a_call

    @torch.compiler.disable  # the user may have compiled the code that calls the block
    def run(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if isinstance(forward, MethodType):  # older versions of dynamo tie a graph to the identity of a bound method
            args = (forward.__self__, *args)
            forward = forward.__func__
        callback_handler.register_start_callback(self._hide_gradients)
        callback_handler.register_end_callback(self._show_gradients)
        try:
            with self._settings, _forwards_as_methods(self._layers), self._within_a_call() as rounded:
                return self._compiled(forward, rounded, *args, **kwargs)
        except FailOnRecompileLimitHit as error:
            raise RuntimeError(
                "The setting `compile` has reached torch's limit of recompilations, beyond which a block would run "
                "uncompiled. TORCH_LOGS=recompiles shows what changes between its calls. Keep that constant, or raise "
                "`torch._dynamo.config.recompile_limit` before the run."
            ) from error
        finally:
            callback_handler.remove_start_callback(self._hide_gradients)
            callback_handler.remove_end_callback(self._show_gradients)

    def _hide_gradients(self, _: Any) -> None:
        """While dynamo traces. It breaks the graph at a half-precision weight that has an fp32 gradient."""
        for param in self._block.parameters():
            if (grad := param.grad) is not None and grad.dtype != param.dtype:
                self._hidden[param], param.grad = grad, None

    def _show_gradients(self, _: Any) -> None:
        while self._hidden:
            put_back_grad(*self._hidden.popitem())


def _compiler_settings(blocks: int) -> dict[str, Any]:
    settings = {
        # Blocks of one class may differ in their sizes or their layer number, and each may need its own graphs.
        "recompile_limit": blocks * config.recompile_limit,
        "accumulated_recompile_limit": max(blocks * config.recompile_limit, config.accumulated_recompile_limit),
        "fail_on_recompile_limit_hit": True,
        # A block with a hook on one of its layers must not run the graph of a block that has none.
        "skip_nnmodule_hook_guards": False,
        # A checkpoint within a block would run uncompiled if it sets any attribute, as our casts and transformers do.
        "skip_fwd_side_effects_in_bwd_under_checkpoint": True,
        # It would split a block's graph at DDP's buckets, for the overlap that separate blocks have already.
        "optimize_ddp": False,
    }
    return {name: value for name, value in settings.items() if hasattr(config, name)}  # torch 2.9 lacks one


def _compiled(kind: type, arguments: Mapping[str, Any]) -> Callable[..., Any]:
    """Dynamo keeps graphs with the code object, and the sizes that it has seen with its name: one for each class."""
    name = f"{kind.__module__}.{kind.__qualname__}".replace(".", "_")
    function = FunctionType(_traced.__code__.replace(co_name=name), globals())
    arguments = {**arguments, "options": deepcopy(arguments.get("options"))}  # torch takes some out
    return torch.compile(function, **arguments)


def _traced(forward: Callable[..., Any], rounded: torch.dtype | None, /, *args: Any, **kwargs: Any) -> Any:
    if rounded is None:
        return forward(*args, **kwargs)
    with OneType(rounded):
        return forward(*args, **kwargs)


@contextmanager
def _forwards_as_methods(layers: Sequence[nn.Module]) -> Iterator[None]:
    """Dynamo ties a graph to the identity of an object that replaces a layer's `forward`, as our casts do.

    Of a method it checks only the code, so that other blocks can run the same graph.
    """
    found = ((layer, vars(layer).get("forward")) for layer in layers)
    objects = [(layer, its) for layer, its in found if its is not None and type(its) not in _BY_CODE]
    for layer, forward in objects:
        vars(layer)["forward"] = MethodType(_call, forward)
    try:
        yield
    finally:
        for layer, forward in objects:
            vars(layer)["forward"] = forward


def _call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)
