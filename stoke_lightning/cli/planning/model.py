"""A config's module without memory for its weights, run by a Trainer up to its first batch."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.strategies import SingleDeviceStrategy
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._pytree import tree_leaves

from stoke_lightning.cli.job import Job
from stoke_lightning.cli.mistakes import Mistake
from stoke_lightning.modules.meta import replace_tensors
from stoke_lightning.utils.overrides import environment, overriding


@contextmanager
def _parameters_on_meta() -> Iterator[None]:
    """Not `torch.device("meta")`, which would take the data too, and in which `from_pretrained` refuses to run."""

    def to_meta(module: nn.Module, name: str, param: nn.Parameter) -> Any:
        is_real = type(param) is nn.Parameter and not param.is_meta
        return nn.Parameter(torch.empty_like(param, device="meta"), param.requires_grad) if is_real else param

    # `from_pretrained` would look for kernels for the meta device, and fail.
    without_kernels = environment({"USE_HUB_KERNELS": "0"})
    with without_kernels, nn.modules.module.register_module_parameter_registration_hook(to_meta):
        yield


class _OnFakeTensors(SingleDeviceStrategy):
    """Unlike meta tensors they are on a device, so that autocast and the choice of attention's kernel apply."""

    def __init__(self, mode: FakeTensorMode, dtype: torch.dtype | None) -> None:
        super().__init__("cpu")
        self._mode, self._dtype = mode, dtype

    def model_to_device(self) -> None:
        assert self.lightning_module is not None
        module = self.lightning_module
        meta = [tensor for tensor in (*module.parameters(), *module.buffers()) if tensor.is_meta]
        with self._mode:
            types = {its: self._dtype if its.requires_grad else None for its in meta}
            fake = {its: torch.empty(its.shape, dtype=types[its] or its.dtype, device="cpu") for its in meta}
        replace_tensors(module, fake.get)

    def teardown(self) -> None:
        """Fake parameters cannot be moved."""


class _Stop(BaseException):
    pass


class Step(Callback):
    """Hands itself to `use` at the first batch, and ends the run."""

    module: LightningModule
    batch: Any

    def __init__(self, use: Callable[["Step"], None], autocast: torch.dtype | None) -> None:
        self._use, self._autocast = use, autocast
        self.mode = FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv())

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if not pl_module.automatic_optimization:
            raise Mistake("plan needs automatic optimization, so that `training_step` returns the loss.")
        self.module, self.batch = pl_module, batch
        with overriding(pl_module, log=lambda *_, **__: None, log_dict=lambda *_, **__: None):
            self._use(self)
        raise _Stop

    def loss(self) -> Tensor:
        takes_number = is_param_in_hook_signature(self.module.training_step, "batch_idx", min_args=2)
        with torch.autocast("cpu", self._autocast, enabled=self._autocast is not None):
            output: Any = self.module.training_step(self.batch, *[0] * takes_number)
        return output["loss"] if isinstance(output, dict) else output

    def state_elements(self) -> dict[Tensor, int]:
        """Of each parameter's optimizer state, after a step on the gradients that are there."""
        (optimizer,) = self.module.trainer.optimizers
        optimizer.step()
        entries = {param: tree_leaves(state) for param, state in optimizer.state.items()}
        return {param: sum(its.numel() for its in each if isinstance(its, Tensor)) for param, each in entries.items()}


def with_first_batch(
    job: Job, folder: Path, weights: torch.dtype | None, autocast: torch.dtype | None, use: Callable[[Step], None]
) -> None:
    step = Step(use, autocast)
    off: dict[str, Any] = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    trainer = Trainer(
        strategy=_OnFakeTensors(step.mode, weights),
        accelerator="cpu",
        callbacks=[step],
        max_epochs=1,
        limit_val_batches=0,
        default_root_dir=folder,
        enable_model_summary=False,
        **off,
    )
    with _parameters_on_meta(), suppress(_Stop):
        job.build()
        job.model.configure_callbacks = list
        trainer.fit(job.model, datamodule=job.datamodule)
        raise Mistake("The training loader has no batch.")
