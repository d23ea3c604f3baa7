"""Checkpoints by step, which a restarted job finds by itself, and pruning them."""

import os
import re
import string
import warnings
from functools import partial
from pathlib import Path
from typing import Any

from fsspec import AbstractFileSystem
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint

from stoke_lightning.callbacks.common import peers_of
from stoke_lightning.checkpoint.foreign.kinds import is_foreign_folder
from stoke_lightning.checkpoint.peers import Peers
from stoke_lightning.checkpoint.section import NotACheckpoint
from stoke_lightning.checkpoint.storage.atomic import is_local, locate
from stoke_lightning.checkpoint.storage.folder_index import INDEX, entries
from stoke_lightning.checkpoint.storage.reading import check_checkpoint
from stoke_lightning.lightnings.classes import EitherLightning
from stoke_lightning.trainer.checkpoint_io import StokeCheckpointIO
from stoke_lightning.trainer.checkpoints import load_by_default, load_loosely, save_as
from stoke_lightning.trainer.internals import callbacks_of
from stoke_lightning.utils.settings import checked, flag, integer, text


class Checkpoint(ModelCheckpoint, EitherLightning):
    """Saves every N steps and at the end, never overwrites, and resumes from the latest checkpoint by itself.

    Args:
        dirpath: A folder or an fsspec URL. By default "checkpoints" in the Trainer's `default_root_dir`.
        every_n_steps: Optimizer steps between saves. By default it saves after each epoch.
        filename: A format string with `{step}`, and with `{epoch}` or logged names if you like. ".ckpt" is added.
        resume: Have `fit` start from the latest whole checkpoint in `dirpath`, unless it is given a `ckpt_path`.
        strict: If False, load a checkpoint that lacks some of the module's keys, or has others.
        save_initial: Also save at step 0.
    """

    @checked
    def __init__(
        self,
        dirpath: str | Path | None = None,
        *,
        every_n_steps: int | None = None,
        filename: str = "checkpoint_{step}",
        resume: bool = True,
        strict: bool = True,
        save_initial: bool = False,
    ) -> None:
        if dirpath is not None and not (isinstance(dirpath, (str, os.PathLike)) and os.fspath(dirpath)):
            raise ValueError(f"dirpath={dirpath!r} is not valid: pass a folder or a URL.")
        filename = text("filename", filename).removesuffix(self.FILE_EXTENSION)
        self._pattern = _pattern_of(filename)
        self.every_n_steps = None if every_n_steps is None else integer("every_n_steps", every_n_steps, 1)
        self.resume = flag("resume", resume)
        self.strict = flag("strict", strict)
        self.save_initial = flag("save_initial", save_initial)
        super().__init__(dirpath, filename, save_top_k=-1, auto_insert_metric_name=False)
        # How many it has saved, also before a resume, and the step of the last one.
        self._count, self._step = 0, -1

    @property
    def state_key(self) -> str:
        return type(self).__qualname__ + repr({"filename": self.filename})

    def all_checkpoints(self) -> list[str]:
        """The paths in `dirpath` that `filename` fits, from the lowest step to the highest."""
        if self.dirpath is None:
            raise RuntimeError("Checkpoint has no dirpath before a Trainer has run it. Pass one.")
        filesystem, folder = locate(self.dirpath)
        found = []
        for name in entries(filesystem, folder) if filesystem.isdir(folder) else ():
            match, path = self._pattern.fullmatch(name), f"{folder}/{name}"
            if match and (is_local(filesystem) or _is_uploaded(filesystem, path)):
                found.append((int(match["step"]), int(match["version"] or 0), name))
        return [os.path.join(self.dirpath, name) for *_, name in sorted(found)]

    def latest_checkpoint(self) -> str | None:
        """The last of `all_checkpoints` that is whole. It warns of each one that it passes over."""
        return self._latest(Peers())

    def _latest(self, peers: Peers, after_step: int | None = None) -> str | None:
        """The ranks share the reading. With `after_step`, the caller has a checkpoint of that step to fall back on."""
        errors = []
        for path in reversed(peers.first(self.all_checkpoints)):
            match = self._pattern.fullmatch(os.path.basename(path))
            if after_step is not None and match and int(match["step"]) <= after_step:
                break
            try:
                check_checkpoint(path, peers)
                return path
            except NotACheckpoint as error:
                errors.append(error)
                if peers.rank == 0:
                    warnings.warn(f"{error} An earlier one is taken.", stacklevel=2)
        if errors and after_step is None:
            raise ValueError(f"{errors[0]} No earlier one is whole. To start anew, remove them or pass resume=False.")
        return None

    # Loading

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self.dirpath is None:  # not the logger's folder, which is a new one for each start
            root = trainer.default_root_dir
            self.dirpath = os.path.join(os.path.realpath(root) if is_local(locate(root)[0]) else root, "checkpoints")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Checkpoint directory .* exists and is not empty")
            super().setup(trainer, pl_module, stage)
        if not self.strict:
            load_loosely(trainer)
        # A Trainer that has trained goes on from where it is.
        if stage == "fit" and self.resume and not _is_trial(trainer) and trainer.global_step == 0:
            load_by_default(trainer, lambda step: self._latest(peers_of(trainer), step), partial(peers_of, trainer))

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"count": self._count}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict["dirpath"] == self.dirpath:
            self._count = state_dict.get("count", 0)

    # Saving

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._step = trainer.global_step
        if self.save_initial and self._step == 0 and not self._count:
            self._save(trainer)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        # With several optimizers, a batch may go past a multiple.
        if self.every_n_steps and trainer.global_step // self.every_n_steps > self._step // self.every_n_steps:
            self._save(trainer)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        pass

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.every_n_steps is None:
            self.on_train_end(trainer, pl_module)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.global_step > self._step:
            self._save(trainer)

    def _save(self, trainer: Trainer) -> None:
        if _is_trial(trainer):
            return
        if isinstance(plugin := trainer.strategy.checkpoint_io, StokeCheckpointIO):
            plugin.wait()  # so that its name counts as taken
        self._count, self._step = self._count + 1, trainer.global_step
        path = save_as(self, trainer)
        followers = [c for c in callbacks_of(trainer) if isinstance(c, FollowsCheckpoint)]
        for follower in followers:
            follower._after_save(trainer, self, path, self._count)


def _is_uploaded(filesystem: AbstractFileSystem, path: str) -> bool:
    """A remote folder of ours is visible while it is still being written, and gets its index last."""
    return filesystem.isfile(path) or filesystem.exists(f"{path}/{INDEX}") or is_foreign_folder(filesystem, path)


def _is_trial(trainer: Trainer) -> bool:
    return bool(vars(trainer)["fast_dev_run"])


def _pattern_of(filename: str) -> re.Pattern[str]:
    """A regex that finds the step in a name made from `filename`."""
    advice = f"filename={filename!r} is not valid: pass a name without folders that has {{step}} once"
    try:
        parts = list(string.Formatter().parse(filename))
        decimal = [format(12, spec or "").strip().lstrip("0") == "12" for _, name, spec, _ in parts if name == "step"]
    except ValueError as error:
        raise ValueError(f"{advice} ({error}).") from None
    fields = [name for _, name, _, _ in parts if name is not None]
    literal = "".join(part[0] for part in parts)
    if decimal != [True] or "" in fields or set(literal) & {"/", os.sep, "{", "}"}:
        raise ValueError(f"{advice}, as in 'run_{{epoch}}_{{step:08d}}'.")
    if any(name is not None and not before.strip("0123456789") for before, name, _, _ in parts[1:]):
        raise ValueError(f"{advice}, and something other than digits between the fields.")
    values = {"step": r" *(?P<step>\d+) *", None: ""}
    number = r" *[-+]?(?:[\d.,]+(?:e[-+]?\d+)?%?|nan|inf) *"
    body = "".join(re.escape(before) + values.get(name, number) for before, name, _, _ in parts)
    return re.compile(body + r"(?:-v(?P<version>\d+))?" + re.escape(ModelCheckpoint.FILE_EXTENSION))


class FollowsCheckpoint(Callback, EitherLightning):
    """Acts after each save of a `Checkpoint` callback."""

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit" and not any(isinstance(callback, Checkpoint) for callback in trainer.checkpoint_callbacks):
            raise ValueError(
                f"{type(self).__name__} acts on the saves of stoke_lightning.callbacks.Checkpoint. Add that callback."
            )

    def _after_save(self, trainer: Trainer, saver: Checkpoint, path: str, count: int) -> None:
        raise NotImplementedError


class KeepNCheckpoints(FollowsCheckpoint):
    """Deletes the oldest checkpoints that `Checkpoint` saved in this run. Those from before a resume stay.

    Args:
        n: How many to keep.
    """

    @checked
    def __init__(self, n: int = 5) -> None:
        self.n = integer("n", n, 1)
        self._saved: dict[str, list[str]] = {}

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if stage == "fit" and trainer.global_step == 0:
            self._saved = {}

    def _after_save(self, trainer: Trainer, saver: Checkpoint, path: str, count: int) -> None:
        paths = self._saved.setdefault(saver.state_key, [])
        paths.append(path)
        while len(paths) > self.n:
            trainer.strategy.remove_checkpoint(paths.pop(0))
