"""Flags of `torch.backends` for a whole run, for training or for validation."""

import warnings
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, ClassVar

import yaml  # type: ignore[import-untyped]
from lightning.pytorch import Callback, LightningModule, Trainer

from stoke_lightning.callbacks.reporting.run_folder import local_path
from stoke_lightning.callbacks.training.backend_flags import Pairs, Value, apply, check
from stoke_lightning.lightnings.classes import EitherLightning
from stoke_lightning.utils.config_files import count_values, naming_syntax_errors, read_json, read_text
from stoke_lightning.utils.settings import checked

# Process-wide, as torch's flags are: the callbacks whose flags are set, and how to undo that.
_in_force: list["_Flags"] = []
_undo = ExitStack()


class _Flags(Callback, EitherLightning):
    # Where two callbacks set a flag, the narrower scope wins, and then the later callback.
    _narrowness: ClassVar[int] = 1

    @checked
    def __init__(self, flags: dict[str, Any] | None = None, *, path: str | Path | None = None) -> None:
        if not isinstance(flags, (Mapping, type(None))):
            raise ValueError(
                f"flags={flags!r} is not valid: pass a dict, such as {{'cudnn.benchmark': True}}, or a file as `path`."
            )
        self.flags = ({} if path is None else _read(local_path("path", path))) | check((flags or {}).items())

    def _switch(self, on: bool) -> None:
        """Reapply all active callbacks' flags, since scopes do not nest: they end in the order in which they began."""
        if on == (self in _in_force):
            return
        _in_force.append(self) if on else _in_force.remove(self)
        _undo.close()
        for callback in sorted(_in_force, key=lambda callback: callback._narrowness):
            _undo.callback(apply(callback.flags))

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._switch(False)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._switch(False)


class GlobalFlags(_Flags):
    """Sets `torch.backends` flags for the whole of each `fit`, `validate`, `test` and `predict`.

    Args:
        flags: Values by their dotted names below `torch.backends`, such as {"cudnn.benchmark": True}.
        path: A YAML or JSON file of such flags. Those in `flags` take precedence.
    """

    _narrowness = 0

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._switch(True)


class DebugArgsPath(GlobalFlags):
    """`GlobalFlags` from a file.

    Args:
        debug_args_path: A YAML or JSON file of values by their dotted names below `torch.backends`.
    """

    @checked
    def __init__(self, debug_args_path: str | Path) -> None:
        self.flags = _read(local_path("debug_args_path", debug_args_path))


class ScopedTrainFlags(_Flags):
    """Sets `torch.backends` flags while a fit trains, and not while it validates.

    Args:
        flags: Values by their dotted names below `torch.backends`, such as {"cudnn.benchmark": True}.
        path: A YAML or JSON file of such flags. Those in `flags` take precedence.
    """

    _suspended = False

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._switch(True)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._suspended = self in _in_force
        self._switch(False)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._switch(self._suspended)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._switch(False)


class ScopedValidateFlags(_Flags):
    """Sets `torch.backends` flags for each validation: within a fit, its sanity check, and `validate`.

    Args:
        flags: Values by their dotted names below `torch.backends`, such as {"cudnn.benchmark": True}.
        path: A YAML or JSON file of such flags. Those in `flags` take precedence.
    """

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._switch(True)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._switch(False)


class _Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    """Keeps duplicate keys, so that they can be refused. YAML would silently take the last."""


_Loader.add_constructor("tag:yaml.org,2002:map", lambda loader, node: Pairs(loader.construct_pairs(node, deep=True)))


def _read(path: Path) -> dict[str, Value]:
    if is_json := path.suffix.lower() == ".json":
        content = read_json(path, Pairs)
    else:
        with naming_syntax_errors(path, text := read_text(path)):
            count_values(text, path)
            content = yaml.load(text, _Loader)
    if not content:
        warnings.warn(f"{path} holds no flags.", stacklevel=2)
    if not isinstance(content, (Pairs, type(None))):
        example = '{"cudnn.benchmark": true}' if is_json else "cudnn.benchmark: true"
        raise ValueError(f"{path} must map flags to values, as in `{example}`, and it holds {content!r:.80}.")
    try:
        return check(content or ())
    except ValueError as error:
        raise ValueError(f"In {path}: {error}") from None
