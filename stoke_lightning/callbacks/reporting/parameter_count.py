"""The size of the whole model."""

from collections.abc import Sequence

from lightning.pytorch import Callback, LightningModule, Trainer

from stoke_lightning.callbacks.common import Printer, engine_of
from stoke_lightning.lightnings.classes import EitherLightning
from stoke_lightning.sharding.shards import Shard
from stoke_lightning.trainer import internals
from stoke_lightning.utils.settings import checked, choice, flag

_UNITS = {"one": 1, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}


class ParameterCount(Callback, EitherLightning):
    """Prints and logs the number of parameters when training starts. Tied weights count once.

    Args:
        unit: "one", "thousand", "million", "billion" or "trillion". By default the largest that the total reaches.
        table: Also list each parameter's name, shape, device and type.
        ranks: Where to print: a rank, a list of ranks (which may be empty) or "all".
    """

    worker_results = ("total", "trainable")

    @checked
    def __init__(self, unit: str = "auto", *, table: bool = False, ranks: int | Sequence[int] | str = 0) -> None:
        singular = str(unit).lower().removesuffix("s")
        self.unit = choice("unit", singular if singular in _UNITS else unit, ["auto", *_UNITS])
        self.table = flag("table", table)
        self.total = 0
        self.trainable = 0
        self._print = Printer(ranks)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._print.check(trainer)
        shards = list(engine_of(trainer, self).view)
        self.total = sum(shard.shape.numel() for shard in shards)
        self.trainable = sum(shard.shape.numel() for shard in shards if shard.param.requires_grad)
        summary = f"Parameters: {self._spell(self.total)} in all, {self._spell(self.trainable)} trainable"
        self._print(trainer, [*(_table(shards) if self.table else []), summary])
        internals.log_metrics(trainer, {"parameters/total": self.total, "parameters/trainable": self.trainable})

    def _spell(self, count: int) -> str:
        unit = self.unit
        if unit == "auto":
            unit = [name for name, size in _UNITS.items() if size <= max(self.total, 1)][-1]
        if unit == "one":
            return f"{count:,}"
        scaled = count / _UNITS[unit]
        return f"{scaled:,.2f} {unit}" if scaled >= 1 else f"{scaled:.3g} {unit}"


def _table(shards: Sequence[Shard]) -> list[str]:
    rows = [("Name", "Shape", "Device", "Type", "Trainable")]
    for shard in shards:
        dtype = str(shard.weight.dtype).removeprefix("torch.")
        trainable = "yes" if shard.param.requires_grad else "no"
        rows.append((shard.name, str(tuple(shard.shape)), str(shard.weight.device), dtype, trainable))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows]
