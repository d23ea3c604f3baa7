"""Reaching into how the Trainer saves and loads, where it has no hooks."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import AsyncCheckpointIO, CheckpointIO
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.strategies import Strategy
from lightning.pytorch.trainer.states import TrainerStatus

from stoke_lightning.checkpoint.peers import Peers
from stoke_lightning.checkpoint.section import KEY
from stoke_lightning.checkpoint.storage.reading import open_checkpoint, reusing_checks
from stoke_lightning.engines.base import Engine
from stoke_lightning.modules.names import with_keys_of
from stoke_lightning.trainer import hooks
from stoke_lightning.trainer.checkpoint_io import StokeCheckpointIO
from stoke_lightning.trainer.finetuning import loading
from stoke_lightning.trainer.hyperparameters import with_plain_modules
from stoke_lightning.trainer.patches import Patch, setting, specialize
from stoke_lightning.trainer.run import run_of
from stoke_lightning.trainer.state import SavesMasters
from stoke_lightning.utils.omega_pickles import load_with_configs
from stoke_lightning.utils.overrides import overriding


def around_saves() -> None:
    """`Trainer.save_checkpoint` calls no hook before it collects the tensors."""

    def save(original: Callable[..., None], trainer: Trainer, filepath: Any, *args: Any, **kwargs: Any) -> None:
        with hooks.saving(trainer, filepath), _saving(trainer):
            original(trainer, filepath, *args, **kwargs)

    Patch.SAVE.install(save)


@contextmanager
def _saving(trainer: Trainer) -> Iterator[None]:
    strategy: Any = trainer.strategy
    run, is_ours = run_of(trainer), hasattr(strategy, "saves_together")
    plugin = strategy.checkpoint_io if is_ours else given_checkpoint_io(strategy)
    with ExitStack() as stack:
        if is_ours:
            if trainer.state.status == TrainerStatus.RUNNING:
                _ = trainer.callback_metrics  # which may need the other ranks, so not in the middle of the save
            strategy.agree_on("`save_checkpoint`")
            stack.enter_context(overriding(strategy, saves_together=True))
            if isinstance(plugin, StokeCheckpointIO):
                stack.enter_context(plugin.saving(strategy.peers()))
        elif run is not None and run.step is not None and not run.step.view.plain:
            specialize(strategy, SavesMasters, stack)  # which a finished fit has undone
        if trainer.is_global_zero and run and run.engine and run.engine.wrapped and not run.engine.view.plain:
            Patch.DUMP_CHECKPOINT.on(trainer._checkpoint_connector, partial(_dump_plainly, run.engine), stack)
        yield
    if isinstance(plugin, StokeCheckpointIO) and trainer.state.status != TrainerStatus.RUNNING:
        plugin.wait()  # no training goes on beside it, and nothing later would raise its error


def _dump_plainly(engine: Engine, original: Callable[..., dict[str, Any]], *args: Any, **kwargs: Any) -> dict[str, Any]:
    checkpoint, key = original(*args, **kwargs), LightningModule.CHECKPOINT_HYPER_PARAMS_KEY
    if key in checkpoint:
        checkpoint[key] = with_plain_modules(checkpoint[key], engine, checkpoint.get("state_dict", {}))
    return checkpoint


def refuse_links_to_unfinished_saves(trainer: Trainer) -> None:
    links = any(isinstance(c, ModelCheckpoint) and c.save_last == "link" for c in trainer.checkpoint_callbacks)
    if links and getattr(trainer.strategy.checkpoint_io, "asynchronous", False):
        raise ValueError(
            "save_last='link' would point at a checkpoint that asynchronous=True has not finished, and a kill would "
            "leave it so. Pass save_last=True, or use stoke_lightning.callbacks.Checkpoint."
        )


def load_into_compiled_parts() -> None:
    """Let `load_from_checkpoint` load our files as a strategy does, as into a module with a compiled part."""

    def load_state(original: Callable[..., Any], cls: Any, checkpoint: Any, *args: Any, **kwargs: Any) -> Any:
        if KEY not in checkpoint or not issubclass(cls, LightningModule):
            return original(cls, checkpoint, *args, **kwargs)
        with ExitStack() as until:
            Patch.LOAD_STATE_DICT.on_class(partial(with_live_keys, checkpoint), until, cls)
            return original(cls, checkpoint, *args, **kwargs)

    def with_live_keys(
        checkpoint: Any, original: Callable[..., Any], module: Any, state: Any, *args: Any, **kwargs: Any
    ) -> Any:
        with loading(checkpoint, module, kwargs.get("strict", True), module.state_dict):
            return original(module, with_keys_of(module, state), *args, **kwargs)

    Patch.LOAD_FROM_CHECKPOINT.install(load_state)
    Patch.READ_FOR_MODULE.install(_read_with_configs)


def _read_with_configs(original: Callable[..., Any], source: Any, *args: Any, **kwargs: Any) -> Any:
    """Any other file is refused as Lightning refuses it."""
    is_path = isinstance(source, (str, Path))
    if str(source).startswith("http") or not (is_path or getattr(source, "seekable", bool)()):
        return original(source, *args, **kwargs)
    start = None if is_path else source.tell()

    def rewound() -> Any:
        if start is not None:
            source.seek(start)
        return source

    return load_with_configs(
        lambda: original(rewound(), *args, **kwargs),
        lambda: get_filesystem(source).open(source, "rb") if is_path else nullcontext(rewound()),
        applies=lambda content: isinstance(content, dict) and KEY in content,
    )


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


def load_by_default(trainer: Trainer, find: Callable[[int | None], str | None], peers: Callable[[], Peers]) -> None:
    """Under SLURM, Lightning takes the last requeue's checkpoint, however old. `find` is then given a step to beat."""
    connector = trainer._checkpoint_connector

    @reusing_checks()
    def restore(original: Callable[..., None], path: Any = None, weights_only: bool | None = None) -> None:
        def step_of_requeue() -> int | None:
            if path != connector._hpc_resume_path:
                return None
            return open_checkpoint(path, weights_only is not False).content["global_step"]

        found = None if path else find(None)
        if path and SLURMEnvironment.detect() and (step := peers().first(step_of_requeue)) is not None:
            found = find(step) or path
        with overriding(connector, found_by_itself=True) if found else nullcontext():
            original(found or path, weights_only)

    Patch.FIND_CHECKPOINT.once(connector, restore)


def edit_given_checkpoint(trainer: Trainer, edit: Callable[[dict[str, Any], object], dict[str, Any]]) -> None:
    connector = trainer._checkpoint_connector

    def start(original: Callable[..., None], path: Any = None, weights_only: bool | None = None) -> None:
        original(path, weights_only)
        if path and not getattr(connector, "found_by_itself", False):
            connector._loaded_checkpoint = edit(connector._loaded_checkpoint, path)

    Patch.OPEN_CHECKPOINT.once(connector, start)


def load_loosely(trainer: Trainer) -> None:
    """As with `strict_loading = False` on the module, but for one load."""

    def loosely(original: Callable[[], None]) -> None:
        with setting(trainer.lightning_module, _strict_loading=False):
            original()

    for patch in (Patch.RESTORE_MODEL, Patch.RESTORE_OPTIMIZERS):
        patch.once(trainer._checkpoint_connector, loosely)
