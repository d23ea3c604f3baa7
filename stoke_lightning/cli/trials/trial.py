"""A few steps of a config on this machine, which touch none of its folders."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from jsonargparse import Namespace
from lightning.pytorch import Callback, LightningModule, Trainer, callbacks, seed_everything
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import Precision
from lightning.pytorch.plugins.environments import ClusterEnvironment, LightningEnvironment

from stoke_lightning.callbacks import _public as ours
from stoke_lightning.callbacks.checkpointing.checkpoint import FollowsCheckpoint
from stoke_lightning.cli.job import Job
from stoke_lightning.cli.mistakes import Mistake
from stoke_lightning.lightnings.names import LIGHTNING_ROOTS
from stoke_lightning.trainer.internals import callbacks_of

_CHANGE_TRAINING = (callbacks.BaseFinetuning, ours.GlobalFlags, ours.ScopedTrainFlags)
_NEED_OUR_STEP = (ours.WeightEMA, ours.Sparsity, ours.SelectiveGrad, ours.WeightCompression)
_NEVER = (callbacks.Checkpoint, callbacks.EarlyStopping, callbacks.ProgressBar, FollowsCheckpoint)
_QUIET = {
    **dict.fromkeys(("enable_checkpointing", "enable_progress_bar", "enable_model_summary", "fast_dev_run"), False),
    **dict.fromkeys(("min_epochs", "min_steps", "max_time", "profiler", "val_check_interval"), None),
    **{"limit_val_batches": 0, "num_sanity_val_steps": 0, "num_nodes": 1, "max_epochs": -1, "barebones": False},
}
_LAUNCH = {"start_method": "popen", "init_method": None, "main_address": None, "main_port": None}
MESH_CLASSES = {"stoke_ddp": "stoke_lightning.StokeDDPStrategy", "stoke_fsdp": "stoke_lightning.StokeFSDPStrategy"}


def tensor_plan_of(job: Job) -> dict[str, str] | None:
    strategy = job.config["trainer"]["strategy"]
    return strategy.get("init_args.tensor_plan") if isinstance(strategy, Namespace) else None


class _WithoutValidation(Callback):
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for config in trainer.lr_scheduler_configs:
            config.strict = False  # a plateau scheduler's metric may never be logged


@dataclass(frozen=True)
class Trial:
    """`strategy`, `precision` and `devices` replace the config's. `timed` keeps the callbacks that need our step."""

    arguments: list[str]
    steps: int
    strategy: str | None = None
    precision: str | None = None
    devices: Any = None
    timed: bool = False
    # The sizes of a tensor and a context group, for the `strategy`.
    mesh: tuple[int, int] | None = None
    on_host: bool = False

    def parse(self) -> Job:
        job = Job("fit", ["--seed_everything=0", *self.arguments])
        if job.config["seed_everything"] is False:  # the ranks must build the same data
            seed_everything(0, verbose=False)
        trainer = job.config["trainer"]
        trainer["logger"] = False
        if isinstance(strategy := trainer["strategy"], Namespace) and (settings := strategy.get("init_args")):
            settings.update(Namespace({key: value for key, value in _LAUNCH.items() if key in settings}))
        if self.mesh is not None:
            trainer["strategy"] = self._on_mesh(job, *self.mesh)
        return job

    def _on_mesh(self, job: Job, tensor: int, context: int) -> Namespace:
        """The config's settings stay if they are this strategy's."""
        given, path = job.config["trainer"]["strategy"], MESH_CLASSES[str(self.strategy)]
        settings = given["init_args"].clone() if has_class(job, path) else Namespace()
        settings["tensor_parallel"], settings["context_parallel"] = tensor, context
        settings["tensor_plan"] = tensor_plan_of(job) if tensor > 1 else None
        return Namespace(class_path=path, init_args=settings)

    def trainer(self, job: Job, folder: Path, *added: Callback) -> Trainer:
        given = job.trainer_arguments()
        plugins = [p for p in given["plugins"] if not isinstance(p, ClusterEnvironment)]
        if self.precision is not None:
            given["precision"], plugins = self.precision, [p for p in plugins if not isinstance(p, Precision)]
        if self.strategy is not None and self.mesh is None:
            given["strategy"] = self.strategy
        if self.on_host:
            given["accelerator"] = "cpu"
        if self.devices is not None:
            given["devices"] = self.devices
        if self.strategy in ("auto", "stoke_single"):  # one device sees the whole batch
            given["sync_batchnorm"] = False
        given |= _QUIET | {"max_steps": self.steps, "default_root_dir": folder, "logger": CSVLogger(folder)}
        given["callbacks"] = [*added, *filter(self.keeps, given["callbacks"])]
        given["plugins"] = [*plugins, LightningEnvironment()]
        trainer = Trainer(**given)
        if (launcher := trainer.strategy.launcher) and "MultiProcessing" in type(launcher).__name__:
            raise Mistake("The strategy spawns its own ranks, which this command cannot follow. Use 'stoke_ddp'.")
        return trainer

    def fit(self, job: Job, trainer: Trainer) -> None:
        job.model.configure_callbacks = partial(self._kept, job.model.configure_callbacks)
        callbacks_of(trainer).append(_WithoutValidation())
        trainer.fit(job.model, datamodule=job.datamodule)

    def _kept(self, configure_callbacks: Any) -> list[Callback]:
        given = configure_callbacks() or []
        return list(filter(self.keeps, [given] if isinstance(given, Callback) else given))

    def keeps(self, callback: Callback) -> bool:
        if isinstance(callback, _NEED_OUR_STEP):
            return self.timed
        users = type(callback).__module__.partition(".")[0] not in (*LIGHTNING_ROOTS, "stoke_lightning")
        return isinstance(callback, _CHANGE_TRAINING) or (users and not isinstance(callback, _NEVER))

    def plan(self, job: Job, folder: Path) -> Trainer:
        """The Trainer that the ranks will make, without the model."""
        job.build_trainer_arguments()
        return self.trainer(job, folder)


def has_class(job: Job, path: str) -> bool:
    """Whether the config's strategy is given as that class."""
    given = job.config["trainer"]["strategy"]
    return isinstance(given, Namespace) and given["class_path"].rpartition(".")[2] == path.rpartition(".")[2]
