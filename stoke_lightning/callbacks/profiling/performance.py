"""One JSON file of what the profilers found."""

import json
import math
import warnings
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from stoke_lightning.callbacks.reporting.run_folder import artifact_dir, as_plain_data, local_path, write_json
from stoke_lightning.lightnings.classes import EitherLightning
from stoke_lightning.trainer.internals import callbacks_of
from stoke_lightning.utils.settings import checked, number

_TOTALS = ("total_samples", "total_time", "total_flops", "available_flops")


@dataclass
class PerfData:
    """Totals, which add up over runs, and the rates that follow from them.

    Args:
        total_samples: The samples that all ranks trained on.
        total_time: Seconds of training.
        total_flops: What the model computed.
        available_flops: What the devices could have computed in that time.
        attrs: All else that the profilers gave.
    """

    total_samples: float = 0.0
    total_time: float = 0.0
    total_flops: float = 0.0
    available_flops: float = 0.0
    attrs: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name in _TOTALS:
            total = number(name, getattr(self, name), "a finite number from 0 up", lambda x: 0 <= x < math.inf)
            setattr(self, name, total)
        if not isinstance(self.attrs, Mapping):
            raise ValueError(f"attrs={self.attrs!r} is not valid: pass a dict.")

    @property
    def samples_per_sec(self) -> float | None:
        """The throughput of all ranks together, or None if nothing was timed."""
        return self.total_samples / self.total_time if self.total_time else None

    @property
    def flop_utilization(self) -> float | None:
        """`total_flops` as a percentage of `available_flops`, or None if that is 0."""
        return 100 * self.total_flops / self.available_flops if self.available_flops else None

    def merge(self, other: "PerfData") -> "PerfData":
        """Add a later run to this one, and return this one. Where both have a key of `attrs`, the later one's stays."""
        for name in _TOTALS:
            setattr(self, name, getattr(self, name) + getattr(other, name))
        self.attrs = {**self.attrs, **other.attrs}
        return self

    def save(self, path: str | Path) -> None:
        """Write the totals, the rates and `attrs` to a JSON file."""
        rates = {"samples_per_sec": self.samples_per_sec, "flop_utilization": self.flop_utilization}
        write_json(local_path("path", path), {**rates, **asdict(self)})

    @classmethod
    def load(cls, path: str | Path) -> "PerfData":
        """Read a file that `save` or `SavePerformanceData` wrote."""
        try:
            content = json.loads(local_path("path", path).read_bytes())
            if missing := [name for name in _TOTALS if not isinstance(content, dict) or name not in content]:
                raise ValueError(f"it has no {', '.join(missing)}.")
            return cls(**{name: content[name] for name in _TOTALS}, attrs=content.get("attrs", {}))
        except ValueError as error:
            raise ValueError(f"{path} is not a file of performance data: {error}") from None


class SavePerformanceData(Callback, EitherLightning):
    """Writes the `perf_metrics` of all callbacks as a `PerfData` when a fit ends or fails.

    Args:
        path: The file. By default "performance.json" in the run folder, or in "artifacts" in the Trainer's `log_dir`.
    """

    worker_results = ("_metrics",)

    @checked
    def __init__(self, path: str | Path | None = None) -> None:
        self.path = None if path is None else local_path("path", path)
        self._metrics: dict[str, Any] | None = None
        # Set while a fit trains.
        self._file: Path | None = None

    @property
    def data(self) -> PerfData | None:
        """The data of the latest fit."""
        if self._metrics is None:
            return None
        attrs = dict(self._metrics)
        return PerfData(**{name: attrs.pop(name, 0.0) for name in _TOTALS}, attrs=attrs)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit" and not _profilers(trainer):
            raise ValueError(
                "SavePerformanceData has nothing to save. Add RateProfiler, FlopUtilization, OpProfiler or another "
                "callback that has `perf_metrics`."
            )

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        file = self.path or artifact_dir(trainer) / "performance.json"
        if file.is_dir():
            raise ValueError(
                f"path={str(file)!r} is a folder: pass a file, such as {str(file / 'performance.json')!r}."
            )
        file.parent.mkdir(parents=True, exist_ok=True)
        self._file = file

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._save(trainer)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        """Save the values of the last report, since a new one would need all ranks."""
        try:
            self._save(trainer)
        except OSError as error:  # which must not take the place of the run's own error
            warnings.warn(f"SavePerformanceData could not write its file: {error}", stacklevel=2)

    def _save(self, trainer: Trainer) -> None:
        file, self._file = self._file, None
        if file is None:
            return
        found = {key: value for source in _profilers(trainer) for key, value in source.perf_metrics.items()}
        self._metrics = as_plain_data(found)
        if trainer.is_global_zero and (data := self.data) is not None:
            data.save(file)


def _profilers(trainer: Trainer) -> list[Any]:
    return [callback for callback in callbacks_of(trainer) if hasattr(callback, "perf_metrics")]
