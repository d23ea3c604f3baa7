"""Quantization-aware training: low-bit weights in forward and backward."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer

from stoke_lightning.callbacks.base import StokeCallback
from stoke_lightning.callbacks.common import engine_of, weight_matrices
from stoke_lightning.callbacks.compression.quantizer import FORMATS, Compression, Quantiser
from stoke_lightning.checkpoint.weights import keys_of
from stoke_lightning.distributed.ranks import Ranks
from stoke_lightning.engines.base import RUNNING, Engine
from stoke_lightning.modules.names import uncompiled
from stoke_lightning.optim.optimizers import needs_closure
from stoke_lightning.sharding.shards import Shard
from stoke_lightning.trainer import internals
from stoke_lightning.trainer.callbacks import refuse_plain_steps
from stoke_lightning.utils.overrides import overriding
from stoke_lightning.utils.patterns import Patterns
from stoke_lightning.utils.settings import checked, choice, integer


class WeightCompression(StokeCallback):
    """Forward and backward use chosen weights in a low-bit format. The masters keep full precision.

    Args:
        format: "int8", "int4", "fp8_e4m3" or "fp8_e5m2".
        params: Patterns of parameter names. By default the trained weight matrices, less embeddings.
        block_size: How many elements of the flattened weight share a scale. By default a row.
    """

    # It exists while a loop runs.
    _compression: Compression | None = None

    @checked
    def __init__(
        self, format: str = "int8", params: str | Sequence[str] | None = None, *, block_size: int | None = None
    ) -> None:
        size = None if block_size is None else integer("block_size", block_size, 1)
        self._quantiser = Quantiser(choice("format", format, FORMATS), size)
        self.params = None if params is None else Patterns("params", params)

    def compressed_state_dict(self, module: LightningModule) -> dict[str, Any]:
        """The state dict of a plain module, with the values that forward uses in the place of the chosen weights."""
        module = uncompiled(module)
        if any(engine.module is module and not engine.has_full_weights for engine in RUNNING):
            raise RuntimeError("During a run, call `compressed_state_dict` within `stoke_lightning.full_weights`.")
        engine = Engine(Ranks(module.device))
        engine.describe(module)
        state, shards = module.state_dict(), weight_matrices(engine, self, self.params)
        keys = keys_of(state, [shard.param for shard in shards])
        for shard in shards:
            whole = shard.param.detach()
            low = self._quantiser.rounded(whole, self._quantiser.peaks(whole, shard.shape), shard.shape)
            state.update(dict.fromkeys(keys[shard.param], low))
        return state

    def _start(self, trainer: Trainer, stack: ExitStack) -> list[Shard]:
        engine = engine_of(trainer, self)
        shards = weight_matrices(engine, self, self.params)
        for other in internals.callbacks_of(trainer):
            if isinstance(other, WeightCompression) and other is not self:
                theirs = weight_matrices(engine, other, other.params)
                if both := [shard.name for shard in shards if shard in theirs]:
                    raise ValueError(f"Two WeightCompression callbacks have {both}. Give them other `params`.")
        compression = Compression(engine, shards, self._quantiser)
        stack.enter_context(overriding(self, _compression=compression))
        stack.callback(compression.undo_alone)
        return shards

    def on_enter_train(self, trainer: Trainer, pl_module: LightningModule, stack: ExitStack) -> None:
        if not pl_module.automatic_optimization and any(map(needs_closure, trainer.optimizers)):
            raise ValueError("WeightCompression needs automatic optimization for an optimizer such as LBFGS.")
        refuse_plain_steps(trainer, self, [shard.param for shard in self._start(trainer, stack)], stack)

    def _enter_evaluation(self, trainer: Trainer, pl_module: LightningModule, stack: ExitStack) -> None:
        if self._compression is None:
            self._start(trainer, stack)
        assert self._compression is not None
        compression = self._compression
        stack.push(lambda failure, *_: compression.undo() if failure is None else compression.undo_alone())
        self._compression.apply()

    def on_before_forward(self, trainer: Trainer, pl_module: LightningModule, batch: Any) -> None:
        if trainer.training and self._compression is not None:
            self._compression.apply()

    def on_after_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer, skipped: Tensor
    ) -> None:
        if not pl_module.automatic_optimization and self._compression is not None:  # another forward may follow
            self._compression.apply()
            self._compression.engine.weights_changed()

    def _before_callbacks(self, trainer: Trainer, pl_module: LightningModule, hook: str) -> None:
        if hook in ("on_before_optimizer_step", "on_train_batch_end") and self._compression is not None:
            self._compression.undo()

    def _enter_save(self, trainer: Trainer, pl_module: LightningModule, stack: ExitStack) -> None:
        stack.enter_context(self._paused())

    @contextmanager
    def _paused(self) -> Iterator[None]:
        compression = self._compression
        if compression is None or not compression.applied:
            yield
            return
        compression.undo()
        yield
        compression.apply()
        compression.engine.weights_changed()


@contextmanager
def uncompressed(callbacks: Sequence[Callback]) -> Iterator[None]:
    """Within it the parameters hold their true values. Every rank must enter it."""
    with ExitStack() as stack:
        for callback in callbacks:
            if isinstance(callback, WeightCompression):
                stack.enter_context(callback._paused())
        yield
