"""Loading the OmegaConf containers of a checkpoint under `weights_only=True`.

Allowing their classes would not be safe: a file could have an interpolation call any resolver, and projects register
`eval` as one. So the pickle fills classes that do nothing, and new containers are made of the plain values in those.
"""

import pickle
import re
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from importlib.util import find_spec
from pathlib import Path
from typing import IO, Any

import torch

_DICT, _LIST = "omegaconf.dictconfig.DictConfig", "omegaconf.listconfig.ListConfig"
# Their metadata holds one, which the pickle fills as only a real dict can be.
_CACHE = "collections.defaultdict"
# An interpolation that names another key. One that is anything more may call a resolver.
_REFERENCE = re.compile(r"\$\{[\w.\[\]-]+\}")
_MISSING, _UNRESOLVABLE = "???", "${__not_loaded__}"
_PLAIN = (type(None), bool, int, float, str, bytes)


class _Inert:
    """Stands in for a class or function that `torch.load` does not allow, and keeps what the pickle gives it."""

    name: str
    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


def load_with_configs(
    load: Callable[[], Any],
    reopen: Callable[[], AbstractContextManager[IO[bytes]]],
    applies: Callable[[Any], bool] = lambda content: True,
) -> Any:
    """`load` calls `torch.load`, and `reopen` gives the file that it reads. Any other object is refused as before.

    So is content of which `applies` is false.
    """
    try:
        return load()
    except pickle.UnpicklingError as error:
        if _DICT not in str(error) and _LIST not in str(error):
            raise
        refusal = error
    rebuilder = _Rebuilder()
    try:
        with reopen() as file:
            names = torch.serialization.get_unsafe_globals_in_checkpoint(file)
        stand_ins: list[Any] = [
            (rebuilder.new_cache if name == _CACHE else type("Inert", (_Inert,), {"name": name}), name)
            for name in names
        ]
        with torch.serialization.safe_globals(stand_ins):
            content = load()
        if not applies(content):
            raise refusal
        content = rebuilder.rebuild(content)
    except _Foreign as foreign:
        raise pickle.UnpicklingError(f"GLOBAL {foreign} is not allowed with weights_only=True.") from None
    except Exception:  # they are not as OmegaConf pickles them
        raise refusal from None
    if rebuilder.lost:
        warnings.warn(
            f"The checkpoint's OmegaConf values {', '.join(dict.fromkeys(rebuilder.lost))} call a resolver or are not "
            f"plain data, so they load as missing ({_MISSING}). If you trust it, you may pass weights_only=False.",
            stacklevel=2,
        )
    return content


class _Foreign(Exception):
    """Something that is not allowed lies outside the containers."""


class _Rebuilder:
    def __init__(self) -> None:
        self.lost: list[str] = []
        self._caches: dict[int, dict[Any, Any]] = {}
        self._seen: set[int] = set()
        self._configs: dict[_Inert, Any] = {}
        self._has_omegaconf = find_spec("omegaconf") is not None

    def new_cache(self, *_: Any) -> dict[Any, Any]:
        cache: dict[Any, Any] = {}
        return self._caches.setdefault(id(cache), cache)

    def rebuild(self, value: Any) -> Any:
        """Dicts and lists are changed in place."""
        if isinstance(value, _Inert) and value.name in (_DICT, _LIST):
            return self._container(value)
        if isinstance(value, type) and issubclass(value, _Inert) and value.name == _DICT:  # Lightning's `hparams_type`
            return type(self._create({})) if self._has_omegaconf else None
        if isinstance(value, _Inert) or (isinstance(value, type) and issubclass(value, _Inert)):
            raise _Foreign(value.name)
        if id(value) in self._caches or (callable(value) and value == self.new_cache):
            raise _Foreign(_CACHE)
        if type(value) in (tuple, set):
            return type(value)(map(self.rebuild, value))
        if isinstance(value, (dict, list)) and id(value) not in self._seen:
            self._seen.add(id(value))
            for key in list(value) if isinstance(value, dict) else range(len(value)):
                self.rebuild(key)
                value[key] = self.rebuild(value[key])
        return value

    def _create(self, data: Any) -> Any:
        from omegaconf import OmegaConf

        return OmegaConf.create(data)

    def _container(self, node: _Inert) -> Any:
        if not self._has_omegaconf:
            return _data(node, set())
        return self._create(self._resolved(self._with_parents(node), ""))

    def _with_parents(self, node: _Inert) -> Any:
        """A part of a config is pickled with the whole, to which its interpolations refer."""
        from omegaconf import OmegaConf

        if node not in self._configs:
            parent, data = node.state["_parent"], _data(node, set())
            if not isinstance(data, (dict, list)):
                raise ValueError("the container is None, missing or an interpolation")
            self._configs[node] = OmegaConf.create(data, None if parent is None else self._with_parents(parent))
        return self._configs[node]

    def _resolved(self, config: Any, prefix: str) -> Any:
        """Without any interpolation, since Lightning makes a config of the values again."""
        from omegaconf import Container, DictConfig, OmegaConf
        from omegaconf.errors import OmegaConfBaseException

        values = {}
        for key in config if isinstance(config, DictConfig) else range(len(config)):
            try:
                value = _MISSING if OmegaConf.is_missing(config, key) else config[key]
            except OmegaConfBaseException:
                value = _UNRESOLVABLE
            if isinstance(value, Container):
                value = self._resolved(value, f"{prefix}{key!s}.")
            elif isinstance(value, str) and "${" in value:
                self.lost.append(f"{prefix}{key!s}")
                value = _MISSING
            values[key] = value
        return values if isinstance(config, DictConfig) else list(values.values())


def _data(node: _Inert, seen: set[_Inert]) -> Any:
    """The plain values of a node, in which an interpolation can only refer to another key."""
    if node in seen:
        raise ValueError("a node lies in two places")
    seen.add(node)
    value = node.state["_content" if node.name in (_DICT, _LIST) else "_val"]
    if node.name == _DICT and isinstance(value, dict):
        if any(type(key) not in _PLAIN for key in value):
            raise ValueError("a key is not plain data")
        return {key: _data(item, seen) for key, item in value.items()}
    if node.name == _LIST and isinstance(value, list):
        return [_data(item, seen) for item in value]
    if isinstance(value, _Inert) and value.name.startswith("pathlib.") and "${" not in str(Path(*value.arguments)):
        return Path(*value.arguments)
    is_plain = type(value) in _PLAIN and not (isinstance(value, str) and "${" in _REFERENCE.sub("", value))
    return value if is_plain else _UNRESOLVABLE
