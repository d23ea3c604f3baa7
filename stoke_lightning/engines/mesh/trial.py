"""Before a block is first split, a copy of it runs both whole and split, and must give the same result and gradients.

Whether a split is right depends on the block's code, which may count heads or positions in any way. The copy has random
weights, since those of a new model hide faults: its attention is flat, and some of its layers are zero.
"""

import copy
import inspect
import random
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import product
from types import MethodType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.dropout import _DropoutNd
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

from stoke_lightning.distributed.mesh import Mesh
from stoke_lightning.engines.mesh.attention import AttentionLengths
from stoke_lightning.engines.mesh.block import SplitBlock
from stoke_lightning.engines.mesh.plan import Plan
from stoke_lightning.engines.mesh.sequence import LEAST_POSITIONS, Arguments, Cuts
from stoke_lightning.engines.units.recomputing import is_cache
from stoke_lightning.modules.unrounded import plain

# The types to try, for kernels that have no fp32, and the error in each as a share of a tensor's largest element.
_TOLERANCES = {torch.float32: 1e-2, torch.bfloat16: 1e-1}
# A gradient that is 0 but for rounding is measured against this share of the largest.
_FLOOR = 1e-2


class Verdict(NamedTuple):
    # None if the sequence is not split, as in a block without attention.
    cuts: Cuts | None
    # The weights that are not sliced and work on slices, such as the norm of each head. A rank has a part of their sum.
    partial: set[Tensor]
    # Whether the sequence was long enough to tell.
    is_final: bool


class Trial:
    """All ranks of the batch's group must run it."""

    def __init__(self, block: nn.Module, plan: Plan, mesh: Mesh, device: torch.device) -> None:
        self._block, self._plan, self._mesh, self._device = block, plan, mesh, device
        self._until_done = ExitStack()

    def run(self, arguments: Arguments) -> Verdict:
        with self._until_done, self._apart_from_the_step():
            whole, lengths = self._run_whole(arguments)
            axis = self._mesh.context
            cuts = Cuts.of(self._block, arguments, lengths[0]) if lengths and axis.size > 1 else None
            twins: dict[nn.Module, nn.Module] = {}
            twin = self._twin(self._block, twins)
            slicings, place = self._plan.slicings, self._mesh.tensor.place
            slices = {its: slicings[p].take(its, place) for p, its in self._weights.items() if p in slicings}
            split = SplitBlock(self._mesh, self._device, lambda: slices)
            with ExitStack() as until:
                split.slice_layers({twins[m]: style for m, style in self._plan.styles.items() if m in twins}, until)
                parts = self._results(split.call(twin.forward, self._arguments, cuts))
            partial = self._compare(whole, parts) - slicings.keys()
        return Verdict(cuts, partial, cuts is None or lengths[0] >= LEAST_POSITIONS * axis.size)

    @contextmanager
    def _apart_from_the_step(self) -> Iterator[None]:
        """The hooks take the place of those of an activation checkpoint around the block."""
        device = self._device
        with (
            _disable_current_modes(),  # such as a count of FLOPs
            torch.enable_grad(),
            torch.autocast(device.type, enabled=False),
            torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved),
            torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type),
            ExitStack() as stack,
        ):
            stack.callback(random.setstate, random.getstate())
            stack.callback(np.random.set_state, np.random.get_state())
            yield

    def _run_whole(self, arguments: Arguments) -> tuple[dict[Any, Tensor], list[int]]:
        """In training mode, unless it then draws random numbers, which would differ between the two runs."""
        errors: list[Exception] = []
        for self._dtype, self._trains in product(_TOLERANCES, (True, False)):
            self._draw(arguments)
            state = self._random_state()
            try:
                with AttentionLengths() as attention:
                    output = self._arguments.call(self._twin(self._block, {}).forward, {})
                whole = self._results(output)
                failed = self._trains and state != self._random_state()
            except (RuntimeError, ValueError, AssertionError) as error:
                errors += [error] * (not self._trains)
                failed = True
            if not self._mesh.batch.sum(torch.tensor(float(failed), device=self._device)):
                return whole, attention.lengths
        raise RuntimeError(f"A copy of it does not run with random weights: {[*errors, 'on another rank'][0]}")

    def _random_state(self) -> tuple[Any, ...]:
        modules: list[Any] = [torch, *[torch.get_device_module(self._device)] * (self._device.type != "cpu")]
        states = *np.random.get_state(), *(module.get_rng_state().numpy() for module in modules)
        return random.getstate(), *(np.asarray(state).tobytes() for state in states)

    def _random(self, shape: torch.Size, generator: torch.Generator) -> Tensor:
        """Drawn on the host, where all ranks get the same numbers."""
        return torch.randn(shape, generator=generator, device="cpu").to(self._device, self._dtype)

    def _draw(self, arguments: Arguments) -> None:
        generator, self._weights = torch.Generator().manual_seed(0), {}
        for param in (param for param in self._block.parameters() if param.is_floating_point()):
            noise = self._random(param.shape, generator)
            weight = noise / param.shape[1:].numel() ** 0.5 if param.ndim > 1 else 1 + noise / 4
            self._weights[param] = weight.requires_grad_()
        leaves = {name: None for name, leaf in arguments.leaves.items() if is_cache(leaf)}
        self._inputs: dict[str, Any] = {}
        for name, tensor in arguments.tensors.items():
            own = self._random(tensor.shape, generator) if name == arguments.hidden else self._converted(tensor)
            self._inputs[name] = own.requires_grad_(tensor.requires_grad or name == arguments.hidden)
        self._arguments = arguments.replacing(leaves | self._inputs)

    def _converted(self, tensor: Tensor) -> Tensor:
        tensor = plain(tensor).detach()
        if not tensor.is_floating_point():
            return tensor.clone()
        return tensor.to(self._dtype, copy=True).nan_to_num(neginf=torch.finfo(self._dtype).min)

    def _twin(self, module: nn.Module, twins: dict[nn.Module, nn.Module]) -> nn.Module:
        """Without the user's hooks, which may keep what they see. Unlike a deep copy, it leaves other objects alone."""
        if module in twins:
            return twins[module]
        twin = twins[module] = object.__new__(type(module))
        self._until_done.callback(vars(twin).clear)  # its methods would keep it, and its weights, until a collection
        for name, value in vars(module).items():
            value = inspect.unwrap(value) if name == "forward" else value
            if isinstance(value, MethodType) and value.__self__ is module:
                vars(twin)[name] = MethodType(value.__func__, twin)
            elif name.endswith("_hooks"):  # torch's own compute weights, as for `weight_norm`
                hooks = value.items() if isinstance(value, Mapping) else ()
                vars(twin)[name] = {key: its for key, its in hooks if type(its).__module__.startswith("torch.nn.utils")}
            elif name not in ("forward", "_compiled_call_impl", *module._parameters):
                vars(twin)[name] = copy.copy(value) if isinstance(value, (list, dict, set)) else value
        vars(twin).update(
            _parameters={name: self._weights.get(param, param) for name, param in module._parameters.items()},  # type: ignore[arg-type]
            _buffers={name: its if its is None else self._converted(its) for name, its in module._buffers.items()},
            _modules={name: its if its is None else self._twin(its, twins) for name, its in module._modules.items()},
            training=module.training
            and (not isinstance(module, _DropoutNd) if self._trains else isinstance(module, _BatchNorm)),
        )
        return twin

    def _results(self, output: Any) -> dict[Any, Tensor]:
        """The outputs by their number, and the gradients by the argument's name or by the parameter."""
        outputs = [leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor) and leaf.is_floating_point()]
        generator, sources = torch.Generator().manual_seed(1), self._inputs | self._weights
        sources = {key: tensor for key, tensor in sources.items() if tensor.requires_grad}
        loss = sum((self._random(its.shape, generator) * its).sum() for its in outputs if its.requires_grad)
        grads = torch.autograd.grad(loss, [*sources.values()], materialize_grads=True)  # type: ignore[arg-type]
        return dict(enumerate(its.detach() for its in outputs)) | dict(zip(sources, grads, strict=True))

    def _compare(self, whole: dict[Any, Tensor], parts: dict[Any, Tensor]) -> set[Tensor]:
        mesh, partial = self._mesh, set()
        names = {param: name for name, param in self._block.named_parameters()}
        sizes = {key: _largest(tensor) for key, tensor in whole.items()}
        floor = _FLOOR * max(size for key, size in sizes.items() if not isinstance(key, int))
        for key, expected in whole.items():
            found, limit = (
                parts.get(key),
                _TOLERANCES[self._dtype] * max(sizes[key], 0 if isinstance(key, int) else floor),
            )
            what = "result" if isinstance(key, int) else f"gradient for {names.get(key, key)!r}"
            if found is None or found.shape != expected.shape:
                raise RuntimeError(f"Its {what} has another shape when it is split.")
            if isinstance(key, Tensor):
                found = mesh.batch.sum(found.float().contiguous()) / mesh.batch.size
                if _largest(found * mesh.tensor.size - expected) < min(limit, _largest(found - expected)):
                    partial.add(key)
                    continue
            is_wrong = torch.tensor(float(not _largest(found - expected) <= limit), device=self._device)
            if mesh.batch.sum(is_wrong):
                raise RuntimeError(f"Its {what} differs when it is split.")
        return partial


def _largest(tensor: Tensor) -> float:
    return float(tensor.abs().max()) if tensor.numel() else 0.0
