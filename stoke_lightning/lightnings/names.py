"""The two packages, and what each module is called beside them."""

LIGHTNING, PYTORCH_LIGHTNING = "lightning", "pytorch_lightning"
LIGHTNING_ROOTS = (LIGHTNING, PYTORCH_LIGHTNING, "lightning_fabric")
ROOT = "stoke_lightning"
# Where our Lightning-facing modules are loaded for `pytorch_lightning`. Each copy lies within its public package,
# since jsonargparse saves a class under the first of its parent packages that has it.
TWINS = {f"{ROOT}.callbacks": f"{ROOT}.callbacks.for_pl", ROOT: f"{ROOT}.for_pl"}

_FACING = ("_public", "callbacks", "cli", "own_loop", "precision", "registry", "strategies", "trainer", "whole_model")
# They import no Lightning, so both copies share them.
_SHARED = ("own_loop.configs", "own_loop.deepspeed_configs", "own_loop.helpers", "cli.config", "cli.mistakes")
_THEIRS = {"lightning.pytorch": PYTORCH_LIGHTNING, "lightning.fabric": "lightning_fabric", LIGHTNING: PYTORCH_LIGHTNING}


def _within(module: str, package: str) -> bool:
    return module == package or module.startswith(f"{package}.")


def is_twin(module: str) -> bool:
    return any(_within(module, twin) for twin in TWINS.values())


def is_facing(module: str) -> bool:
    """Whether it is one of our modules that exist once for each Lightning."""
    root, _, path = module.partition(".")
    return root == ROOT and (is_twin(module) or (path.partition(".")[0] in _FACING and path not in _SHARED))


def lightning_of(module: str) -> str | None:
    """The Lightning that a module is part of or was loaded for."""
    if is_facing(module):
        return PYTORCH_LIGHTNING if is_twin(module) else LIGHTNING
    root = module.partition(".")[0]
    return None if root not in LIGHTNING_ROOTS else LIGHTNING if root == LIGHTNING else PYTORCH_LIGHTNING


def module_for(lightning: str, module: str) -> str:
    """The name of the module that takes this one's place beside that Lightning."""
    if lightning_of(module) in (None, lightning):
        return module
    moves = (pair if lightning == PYTORCH_LIGHTNING else pair[::-1] for pair in (_THEIRS | TWINS).items())
    return next(new + module.removeprefix(old) for old, new in moves if _within(module, old))
