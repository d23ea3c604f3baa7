"""An import hook that attaches us to each Lightning when the user imports it, and loads our second copy."""

import builtins
import logging
import sys
import warnings
from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from types import ModuleType
from typing import Any

from stoke_lightning.lightnings.names import (
    LIGHTNING,
    PYTORCH_LIGHTNING,
    ROOT,
    TWINS,
    is_facing,
    is_twin,
    lightning_of,
    module_for,
)

SERIES = "2.6."

# The Lightnings that know our names, in the order in which they came.
attached: list[str] = []
# Called when the first one comes.
waiting: list[Callable[[], object]] = []
_seen: set[str] = set()
_executing: list[str] = []


def install() -> None:
    if TWINS[ROOT] not in sys.modules:
        for package, twin in TWINS.items():
            spec = ModuleSpec(twin, None, is_package=True)
            spec.submodule_search_locations = list(sys.modules[package].__path__)
            sys.modules[twin] = module_from_spec(spec)
        sys.meta_path.insert(0, _Finder())
    _attach()


def load(lightning: str, module: str) -> ModuleType:
    return import_module(module_for(lightning, module))


def in_use() -> str:
    """The Lightning whose code is calling, as when LightningCLI reads a `class_path`. Else the first one."""
    if not attached:
        import_module(LIGHTNING)
    frame: Any = sys._getframe() if len(attached) > 1 else None
    while frame is not None:
        if calling := lightning_of(str(frame.f_globals.get("__name__"))):
            return calling
        frame = frame.f_back
    return attached[0] if attached else LIGHTNING


def _attach() -> None:
    for name in [name for name in list(sys.modules) if name in (LIGHTNING, PYTORCH_LIGHTNING)]:
        if name in _seen:
            continue
        _seen.add(name)
        # Another library may have imported it, in a program that trains with the other one.
        if name == PYTORCH_LIGHTNING and not (version := sys.modules[name].__version__).startswith(SERIES):
            warnings.warn(
                f"stoke-lightning needs {name} {SERIES}x, so {version} will not know its names.", stacklevel=2
            )
            continue
        attached.append(name)
        load(name, f"{ROOT}._public")
        if attached[0] == name:
            logger = "lightning.pytorch"
            logging.getLogger(f"{logger}.stoke").parent = logging.getLogger(module_for(name, logger))
            while waiting:
                waiting.pop()()


def _import_for_twin(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
    return builtins.__import__(module_for(PYTORCH_LIGHTNING, name), globals, locals, fromlist, level)


class _Finder:
    def find_spec(self, name: str, path: Sequence[str] | None = None, target: Any = None) -> ModuleSpec | None:
        if name not in (LIGHTNING, PYTORCH_LIGHTNING) and not is_facing(name):
            return None
        specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, specs), None)
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        if is_twin(module.__name__):
            module.__builtins__ = {**vars(builtins), "__import__": _import_for_twin}
        _executing.append(module.__name__)
        try:
            self._loader.exec_module(module)
        finally:
            _executing.pop()
        if not _executing:  # attaching imports all of these, so none may be half done
            _attach()
