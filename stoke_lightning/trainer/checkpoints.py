"""Reaching into how the Trainer saves and loads, where it has no hooks."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.core import saving
from lightning.pytorch.plugins import AsyncCheckpointIO, CheckpointIO
from lightning.pytorch.strategies import Strategy

from stoke_lightning.checkpoint.section import KEY
from stoke_lightning.modules.names import with_keys_of
from stoke_lightning.trainer.internals import extend
from stoke_lightning.utils.overrides import overriding, overriding_class


def around_saves(*contexts: Callable[[Trainer, Any], AbstractContextManager[None]]) -> None:
    """Enter them around each `Trainer.save_checkpoint`, which calls no hook before it collects the tensors."""

    def save_checkpoint(original: Callable[..., None], self: Trainer, filepath: Any, *args: Any, **kwargs: Any) -> None:
        with ExitStack() as stack:
            for context in contexts:
                stack.enter_context(context(self, filepath))
            original(self, filepath, *args, **kwargs)

    extend(Trainer, "save_checkpoint", save_checkpoint)


def load_into_compiled_parts() -> None:
    """Let `load_from_checkpoint` give the plain keys of our files to a module that compiles a part of itself."""

    def load_state(original: Callable[..., Any], cls: Any, checkpoint: Any, *args: Any, **kwargs: Any) -> Any:
        if KEY not in checkpoint or not issubclass(cls, LightningModule):
            return original(cls, checkpoint, *args, **kwargs)
        load = cls.load_state_dict

        def load_state_dict(self: Any, state: Any, *rest: Any, **options: Any) -> Any:
            return load(self, with_keys_of(self, state), *rest, **options)

        with overriding_class(cls, load_state_dict=load_state_dict):
            return original(cls, checkpoint, *args, **kwargs)

    extend(saving, "_load_state", load_state)


def given_checkpoint_io(strategy: Strategy) -> CheckpointIO | None:
    return strategy._checkpoint_io


def wait_for_saves(strategy: Strategy) -> None:
    """Return when no checkpoint is being written in the background. Every rank must call it."""
    plugin: Any = given_checkpoint_io(strategy)
    if isinstance(plugin, AsyncCheckpointIO):
        if plugin._executor is not None:
            plugin._executor.submit(int).result()  # it has one thread
        strategy.barrier()
        if plugin._error:
            raise plugin._error
    elif hasattr(plugin, "wait"):
        plugin.wait()


def save_as(callback: ModelCheckpoint, trainer: Trainer) -> str:
    """Save under the callback's next free name, and return that."""
    values = callback._monitor_candidates(trainer)
    values |= {"step": torch.tensor(trainer.global_step), "epoch": torch.tensor(trainer.current_epoch)}
    callback.best_model_path = path = callback._get_metric_interpolated_filepath_name(values, trainer)
    callback._save_checkpoint(trainer, path)
    return path


# A callback calls these in `setup`. They hold for the one checkpoint that this run starts from.


def _once(owner: object, name: str, wrapper: Callable[..., None]) -> None:
    original, before = getattr(owner, name), vars(owner).get(name)

    def call(*args: Any, **kwargs: Any) -> None:
        vars(owner).pop(name, None)
        if before is not None:
            vars(owner)[name] = before
        wrapper(original, *args, **kwargs)

    vars(owner)[name] = call


def load_by_default(trainer: Trainer, find: Callable[[], str | None]) -> None:
    def restore(original: Callable[..., None], path: Any = None, weights_only: bool | None = None) -> None:
        found = None if path else find()
        with overriding(trainer._checkpoint_connector, found_by_itself=True) if found else nullcontext():
            original(path or found, weights_only)

    _once(trainer._checkpoint_connector, "_restore_modules_and_callbacks", restore)


def edit_given_checkpoint(trainer: Trainer, edit: Callable[[dict[str, Any], object], dict[str, Any]]) -> None:
    connector = trainer._checkpoint_connector

    def start(original: Callable[..., None], path: Any = None, weights_only: bool | None = None) -> None:
        original(path, weights_only)
        if path and not getattr(connector, "found_by_itself", False):
            connector._loaded_checkpoint = edit(connector._loaded_checkpoint, path)

    _once(connector, "resume_start", start)


def load_loosely(trainer: Trainer) -> None:
    """As with `strict_loading = False` on the module, but for one load."""

    def loosely(original: Callable[[], None]) -> None:
        with overriding(trainer.lightning_module, _strict_loading=False):
            original()

    for name in ("restore_model", "restore_training_state"):
        _once(trainer._checkpoint_connector, name, loosely)
