"""torch's profiler over a range of optimizer steps."""

import warnings
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.profilers import PyTorchProfiler

from stoke_lightning.callbacks.profiling.rate import untimed, wait_for
from stoke_lightning.callbacks.reporting.run_folder import artifact_dir, local_path
from stoke_lightning.lightnings.classes import EitherLightning
from stoke_lightning.utils.settings import checked, flag, integer


class OpProfiler(Callback, EitherLightning):
    """Writes a Chrome trace of the chosen steps for each rank, also if training ends or fails among them.

    Args:
        start_step: The first optimizer step in the trace, counted from 1.
        end_step: The last one. By default the trace has three.
        dirpath: Where the traces go. By default the run folder, or "artifacts" in the Trainer's `log_dir`.
        record_shapes: Record the shapes of each operation's inputs.
        profile_memory: Record allocations.
        with_stack: Record the Python calls.
        top: How many of the operations that took the longest are listed in `operations`. With 0, the time that it
            takes to add up a long trace is saved.
    """

    worker_results = ("_trace", "operations")

    @checked
    def __init__(
        self,
        start_step: int = 3,
        end_step: int | None = None,
        *,
        dirpath: str | Path | None = None,
        record_shapes: bool = False,
        profile_memory: bool = False,
        with_stack: bool = False,
        top: int = 10,
    ) -> None:
        self.start_step = integer("start_step", start_step, 1)
        self.end_step = self.start_step + 2 if end_step is None else integer("end_step", end_step, self.start_step)
        self.dirpath = None if dirpath is None else local_path("dirpath", dirpath)
        self.record_shapes = flag("record_shapes", record_shapes)
        self.profile_memory = flag("profile_memory", profile_memory)
        self.with_stack = flag("with_stack", with_stack)
        self.top = integer("top", top, 0)
        # This rank's, each with its name, its calls, and its own seconds on the host and on the device.
        self.operations: list[dict[str, Any]] = []
        self._trace: str | None = None
        self._folder = Path()
        self._profile: Any = None
        self._first_step = 0
        self._due = False

    @property
    def trace(self) -> Path | None:
        """This rank's file, once it is written."""
        return None if self._trace is None else Path(self._trace)

    @property
    def perf_metrics(self) -> dict[str, Any]:
        return {} if self._trace is None else {"trace": self._trace, "operations": self.operations}

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        if isinstance(vars(trainer)["profiler"], PyTorchProfiler):
            raise ValueError("torch runs one profiler at a time. Leave out OpProfiler or Trainer(profiler='pytorch').")
        self._folder = self.dirpath or artifact_dir(trainer)
        self._folder.mkdir(parents=True, exist_ok=True)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._trace, self.operations, self._due = None, [], trainer.global_step < self.end_step
        if not self._due:
            self._warn_of_no_trace(trainer, "starts after")

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if not self._due or trainer.global_step + 1 < self.start_step:
            return
        if torch.autograd._profiler_enabled():
            raise RuntimeError(
                f"OpProfiler cannot start at step {trainer.global_step + 1}: torch runs one profiler at a time, and "
                "another is running. Choose steps that do not overlap."
            )
        from torch.profiler import ProfilerActivity, profile

        device = trainer.strategy.root_device
        activities = [ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if device.type == "cuda" else [])]
        options = {name: getattr(self, name) for name in ("record_shapes", "profile_memory", "with_stack")}
        with untimed(trainer):
            wait_for(device)  # or the kernels of earlier steps would be in the trace
            started = profile(activities=activities, **options)
            started.start()
        self._profile, self._first_step, self._due = started, trainer.global_step + 1, False

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._profile is not None and trainer.global_step >= self.end_step:
            with untimed(trainer):
                self._finish(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._due:
            self._warn_of_no_trace(trainer, "ended at")
        if self._profile is not None:
            with untimed(trainer):
                self._finish(trainer)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if self._profile is not None:
            try:
                self._finish(trainer)
            except Exception as error:  # which must not take the place of the run's own error
                warnings.warn(f"OpProfiler could not write its trace: {error}", stacklevel=2)

    def _finish(self, trainer: Trainer) -> None:
        profile, self._profile = self._profile, None
        profile.stop()
        path = self._folder / f"trace_step{self._first_step}_rank{trainer.global_rank}.json"
        path.write_bytes(b"")  # torch only logs that it could not open the file
        profile.export_chrome_trace(str(path))
        self._trace = str(path)
        rows = [
            {
                "name": event.key,
                "calls": event.count,
                "host_seconds": event.self_cpu_time_total / 1e6,
                "device_seconds": event.self_device_time_total / 1e6,
            }
            # A kernel's time is also in the operation that launched it.
            for event in (profile.key_averages() if self.top else ())
            if event.device_type == torch.autograd.DeviceType.CPU
        ]
        rows.sort(key=lambda row: (row["device_seconds"], row["host_seconds"]), reverse=True)
        self.operations = rows[: self.top]

    def _warn_of_no_trace(self, trainer: Trainer, when: str) -> None:
        if trainer.is_global_zero:
            warnings.warn(
                f"OpProfiler writes no trace of steps {self.start_step} to {self.end_step}: this fit {when} step "
                f"{trainer.global_step}.",
                stacklevel=2,
            )
