"""Which modules form units."""

from collections import Counter
from collections.abc import Iterator, Sequence

from torch import Tensor, nn

from stoke_lightning.engines.units.policies import Policy
from stoke_lightning.modules.chains import is_chain
from stoke_lightning.modules.names import plain_name
from stoke_lightning.modules.quantized import is_packed
from stoke_lightning.utils.patterns import name_matches
from stoke_lightning.utils.settings import suggest

# Where a parameter is registered: one place, or several if it is tied.
Slots = dict[Tensor, list[tuple[nn.Module, str]]]

# Shares of all parameters. A smaller block is not worth a collective, and a larger one is split if it can be.
_LEAST, _MOST = 0.001, 0.4
_LEAST_SIBLINGS = 3
# Two like blocks that are smaller than this are not split: their layers would cost more time than they save memory.
_LEAST_SPLIT_TWIN = 2**20


def choose_blocks(root: nn.Module, wanted: Sequence[str] | Policy | None) -> list[nn.Module]:
    """The modules that match `wanted`, else those that a transformers model names, else the repeated ones."""
    if isinstance(wanted, Policy):
        return wanted.select(root, lambda module: is_called(module) and _size(module) > 0)
    if wanted is not None:
        return _matching(root, wanted)
    return list(dict.fromkeys(_blocks(root, _size(root))))


def _size(module: nn.Module) -> int:
    return sum(param.numel() for param in module.parameters())


def is_called(module: nn.Module) -> bool:
    """Containers have no `forward`, and attention reads the weights of its output layer without calling it."""
    reads_only = isinstance(module, nn.modules.linear.NonDynamicallyQuantizableLinear)
    return type(module).forward is not nn.Module.forward and not reads_only


def _outermost(blocks: Sequence[nn.Module]) -> list[nn.Module]:
    inner = {module for block in blocks for module in block.modules() if module is not block}
    return [block for block in blocks if block not in inner]


def named_blocks(model: nn.Module) -> list[nn.Module]:
    """Those of a transformers model. Some list their embeddings too, and read those weights from outside."""
    if not (names := getattr(model, "_no_split_modules", None)):
        return []
    return _outermost([m for m in model.modules() if type(m).__name__ in names and "Embedding" not in type(m).__name__])


def _blocks(parent: nn.Module, total: int, *, chain: bool = False, optional: bool = False) -> Iterator[nn.Module]:
    """`chain`: `parent` is a dict whose members all run. `optional`: it lies within a dict of alternatives."""
    if named := named_blocks(parent):
        yield from (block for block in named if block is not parent)
        return
    kinds = Counter(type(child) for child in parent.children())
    # Any other dict may hold alternatives, and ranks that call different units cannot gather them together.
    alternatives = isinstance(parent, nn.ModuleDict) and not chain
    optional = optional or alternatives
    sizes = {child: _size(child) for child in parent.children()}
    likes = Counter((type(child), size) for child, size in sizes.items())
    for name, child in parent.named_children():
        size = sizes[child]
        is_small_twin = likes[type(child), size] > 1 and size < _LEAST_SPLIT_TWIN
        repeated = kinds[type(child)] >= _LEAST_SIBLINGS and not alternatives
        candidate = (chain or repeated or isinstance(parent, (nn.ModuleList, nn.Sequential))) and is_called(child)
        inner_blocks = []
        if not candidate or (size > _MOST * total and not is_small_twin):
            is_inner_chain = isinstance(child, nn.ModuleDict) and not optional and is_chain(parent, name)
            inner_blocks = list(_blocks(child, total, chain=is_inner_chain, optional=optional))
        if inner_blocks:
            yield from inner_blocks
        elif candidate and size and size >= _LEAST * total:
            yield child


def _matching(root: nn.Module, wanted: Sequence[str]) -> list[nn.Module]:
    modules = {plain_name(name): module for name, module in root.named_modules() if is_called(module) and _size(module)}
    modules.pop("", None)
    found: set[nn.Module] = set()
    for word in wanted:
        named = [module for name, module in modules.items() if name_matches(name, plain_name(word))]
        # "blocks.*" also matches all that is inside a block.
        matches = {*_outermost(named), *(m for m in modules.values() if type(m).__name__.lower() == word.lower())}
        if not matches:
            classes = sorted({type(module).__name__ for module in modules.values()})
            raise ValueError(
                f"units names {word!r}, which is neither the class nor the name of a module that has parameters and a "
                f"`forward`.{suggest(word, [*classes, *modules])} The classes are: {', '.join(classes)}."
            )
        found |= matches
    return [module for module in modules.values() if module in found]


def assign_parameters(root: nn.Module, blocks: Sequence[nn.Module]) -> dict[nn.Module, Slots]:
    """The floating and 4-bit weights of each block and, first, of the root, which gets those that blocks share."""
    owners: dict[Tensor, nn.Module] = {}
    slots: Slots = {}
    is_block = set(blocks)

    def visit(module: nn.Module, owner: nn.Module) -> None:
        owner = module if module in is_block else owner
        for name, param in module.named_parameters(recurse=False, remove_duplicate=False):
            if (param.is_floating_point() or is_packed(param)) and param.numel():
                owners[param] = owner if owners.get(param, owner) is owner else root
                if (module, name) not in slots.setdefault(param, []):
                    slots[param].append((module, name))
        for child in module.children():
            visit(child, owner)

    visit(root, root)
    assigned: dict[nn.Module, Slots] = {root: {}}
    for param, owner in owners.items():
        assigned.setdefault(owner, {})[param] = slots[param]
    return assigned
