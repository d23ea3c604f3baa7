"""A folder for each run, which says what ran, with what, and how it ended."""

import importlib.metadata
import itertools
import json
import math
import os
import platform
import sys
import traceback
import warnings
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.trainer.states import TrainerStatus
from lightning.pytorch.utilities.exceptions import SIGTERMException

from stoke_lightning.callbacks.common import peers_of
from stoke_lightning.lightnings.classes import EitherLightning
from stoke_lightning.trainer.internals import callbacks_of, is_tearing_down
from stoke_lightning.utils.omega import without_omegaconf
from stoke_lightning.utils.settings import checked

_PACKAGES = (
    "stoke-lightning",
    "lightning",
    "pytorch-lightning",
    "torchmetrics",
    "fairscale",
    "deepspeed",
    "horovod",
    "numpy",
)
_TRAINER_SETTINGS = (
    *("num_nodes", "world_size", "max_epochs", "max_steps", "accumulate_grad_batches", "gradient_clip_val"),
    *("gradient_clip_algorithm", "limit_train_batches", "limit_val_batches", "val_check_interval"),
    *("check_val_every_n_epoch", "log_every_n_steps"),
)


def artifact_dir(trainer: Trainer) -> Path:
    """Where a callback's files go by default: the run folder, or else "artifacts" in the Trainer's `log_dir`.

    It exists, and is the same on all ranks. Every rank must call it, so ask in `setup` and keep the answer.
    """
    for callback in callbacks_of(trainer):
        if isinstance(callback, ArtifactDirCallback):
            return callback._folder(trainer)
    folder = local_path("The Trainer's log_dir", trainer.log_dir or trainer.default_root_dir) / "artifacts"
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def local_path(name: str, value: Any) -> Path:
    """Absolute, so that a change of the working directory does not move it."""
    if not (isinstance(value, (str, os.PathLike)) and os.fspath(value)):
        raise ValueError(f"{name}={value!r} is not valid: pass a path.")
    if "://" in (spelt := str(os.fspath(value)).removeprefix("file://")):
        raise ValueError(
            f"{name} is the URL {spelt!r}, and this needs a local path. Give the callback one, or give one to "
            "ArtifactDirCallback(dirpath=...)."
        )
    return Path(spelt).expanduser().absolute()


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    """A reader sees the old file or the new one, never half of one."""
    temporary = path.with_name(f".{path.name}.{platform.node()}.{os.getpid()}")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        temporary.write_text(json.dumps(as_plain_data(content), indent=2) + "\n", encoding="utf-8")
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def as_plain_data(value: Any) -> Any:
    """The value as JSON data. Whatever JSON cannot hold becomes a string."""
    if getattr(value, "shape", None) == ():  # a number of torch or NumPy
        value = value.item()
    value = without_omegaconf(value, resolve=False)  # an interpolation may stand for a secret, or for nothing yet
    if isinstance(value, Mapping):
        return {str(key): as_plain_data(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [as_plain_data(item) for item in value]
    if value is None or isinstance(value, (str, int)) or (isinstance(value, float) and math.isfinite(value)):
        return value
    return str(value)


class ArtifactDirCallback(Callback, EitherLightning):
    """Makes a new folder for each `fit`, `validate`, `test` and `predict`, with its versions, settings and status.

    Args:
        dirpath: Where the run folders go. By default "runs" in the Trainer's `default_root_dir`.
    """

    worker_results = ("_path",)

    @checked
    def __init__(self, dirpath: str | Path | None = None) -> None:
        self.dirpath = None if dirpath is None else local_path("dirpath", dirpath)
        self._path: str | None = None
        # When the run began, while it lasts.
        self._started: str | None = None

    @property
    def path(self) -> Path | None:
        """The folder of the present or latest run."""
        return None if self._path is None else Path(self._path)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._folder(trainer)

    def _folder(self, trainer: Trainer) -> Path:
        """A callback that comes earlier in the list may ask before this one's `setup`."""
        if self._started is None and trainer.state.status == TrainerStatus.RUNNING and not is_tearing_down(trainer):
            self._path, self._started = peers_of(trainer).first(lambda: self._create(trainer))
            Path(self._path).mkdir(parents=True, exist_ok=True)  # on machines that share no disk
        if self.path is None:
            raise RuntimeError("ArtifactDirCallback has no folder before a Trainer has run it.")
        return self.path

    def _create(self, trainer: Trainer) -> tuple[str, str]:
        root = self.dirpath or local_path("default_root_dir", trainer.default_root_dir) / "runs"
        root.mkdir(parents=True, exist_ok=True)
        assert trainer.state.fn is not None
        started = _now()
        name = f"{datetime.fromisoformat(started):%Y%m%d_%H%M%S}_{trainer.state.fn.value}"
        for version in itertools.count():
            folder = root / (f"{name}-v{version}" if version else name)
            with suppress(FileExistsError):  # only one of the jobs that start together can make it
                folder.mkdir()
                break
        write_json(folder / "versions.json", _versions())
        write_json(folder / "settings.json", _settings(trainer))
        write_json(folder / "status.json", {"status": "running", "started": started, **_process()})
        return str(folder), started

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if trainer.is_global_zero:
            self._end(trainer, "finished")
        self._started = None

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        """Any rank writes, since rank 0 may be killed before it hears of the failure."""
        if self._started is None or self.path is None:
            return
        stopped, rank = isinstance(exception, (KeyboardInterrupt, SIGTERMException)), trainer.global_rank
        cause = f"{type(exception).__name__}: {exception}".removesuffix(": ")
        try:
            self._end(trainer, "interrupted" if stopped else "failed", cause=cause, rank=rank)
            lines = "".join(traceback.format_exception(exception))
            (self.path / f"error_rank{rank}.txt").write_text(lines, encoding="utf-8", errors="backslashreplace")
        except OSError as error:  # which must not take the place of the run's own error
            warnings.warn(f"ArtifactDirCallback could not record how the run ended: {error}", stacklevel=2)
        self._started = None

    def _end(self, trainer: Trainer, status: str, **details: Any) -> None:
        if self._started is None or self.path is None:
            return
        file = self.path / "status.json"
        with suppress(FileNotFoundError, ValueError):
            # Keep the first failure. Later ones tend to say only that contact was lost.
            if "cause" in json.loads(file.read_bytes()):
                return
        times = {"started": self._started, "ended": _now()}
        write_json(file, {"status": status, **details, "step": trainer.global_step, **times, **_process()})


def _now() -> str:
    return datetime.now().astimezone().isoformat(timespec="seconds")


def _process() -> dict[str, Any]:
    return {"host": platform.node(), "pid": os.getpid()}


def _versions() -> dict[str, Any]:
    versions = {"python": platform.python_version(), "torch": torch.__version__, "cuda": torch.version.cuda}
    for package in _PACKAGES:
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return versions


def _settings(trainer: Trainer) -> dict[str, Any]:
    strategy, precision, device = trainer.strategy, trainer.precision_plugin, trainer.strategy.root_device
    return {
        "command": sys.argv,
        "seed": int(seed) if (seed := os.environ.get("PL_GLOBAL_SEED", "")).isdigit() else None,
        "strategy": getattr(strategy, "strategy_name", type(strategy).__name__),
        "precision": getattr(precision, "name", precision.precision),
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        **{name: getattr(trainer, name) for name in _TRAINER_SETTINGS},
        "callbacks": [type(callback).__name__ for callback in callbacks_of(trainer)],
        "module": type(trainer.lightning_module).__name__,
        "hparams": trainer.lightning_module.hparams,
        "data_hparams": getattr(vars(trainer).get("datamodule"), "hparams", {}),
    }
