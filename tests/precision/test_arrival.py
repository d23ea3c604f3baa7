"""A module that arrives in half precision: frozen weights keep their type, and those that train get fp32 masters."""

import lightning as L
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from tests.support.oracle import snapshot
from tests.support.training import STRATEGIES, assert_identical, held_of, make_trainer

STEPS, RATE, UNFREEZES_AT = 6, 1e-3, 2


class Adapted(nn.Module):
    """LoRA as people write it, with no casts."""

    def __init__(self):
        super().__init__()
        self.base = nn.Linear(12, 12).requires_grad_(False)
        self.down, self.up = nn.Parameter(torch.randn(12, 3) / 4), nn.Parameter(torch.randn(3, 12) / 4)

    def forward(self, x):
        return (self.base(x) + x @ self.down @ self.up).tanh()


class Tuned(L.LightningModule):
    """Every rank has the same batch. A step is smaller than bf16's resolution."""

    def __init__(self, unfreezes=False, frozen=True):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(Adapted(), Adapted(), Adapted()).bfloat16()
        self.batch, self.unfreezes = torch.randn(8, 12).bfloat16(), unfreezes
        if not frozen:
            self.requires_grad_()

    def on_train_batch_start(self, *_):
        self.net[2].base.requires_grad_(self.net[0].base.weight.requires_grad or self.is_unfrozen(self.global_step))

    def is_unfrozen(self, step):
        return self.unfreezes and step >= UNFREEZES_AT

    def training_step(self, batch):
        self.held = held_of(self.net[0].base._parameters["weight"]).dtype
        return (self.net(batch).float() - 1).square().mean()

    def train_dataloader(self):
        return DataLoader([self.batch] * STEPS, batch_size=None)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=RATE)


def plain_loop(unfreezes):
    """With masters of its own."""
    module = Tuned(unfreezes)
    masters = {name: param.detach().float() for name, param in module.named_parameters()}
    start = {name: master.clone() for name, master in masters.items()}
    for step in range(STEPS):
        module.net[2].base.requires_grad_(module.is_unfrozen(step))
        module.zero_grad()
        module.training_step(module.batch).backward()
        for name, param in module.named_parameters():
            if param.grad is not None:
                param.data.copy_(masters[name].sub_(param.grad.float(), alpha=RATE))
    return start, masters


def tune(strategy, precision, folder, unfreezes=False, frozen=True, steps=STEPS, start=None):
    """What a save in the last batch holds, what one after the fit does, and the module."""
    module, path = Tuned(unfreezes, frozen), folder / f"{steps}_{start is None}.ckpt"
    trainer = make_trainer(strategy, precision, max_steps=steps)
    trainer.callbacks.append(
        L.pytorch.callbacks.LambdaCallback(on_train_batch_end=lambda *_: trainer.save_checkpoint(path))
    )
    trainer.fit(module, ckpt_path=start)
    trainer.save_checkpoint(later := path.with_suffix(".later"))
    saved, after = (torch.load(file, weights_only=True)["state_dict"] for file in (path, later))
    assert_identical(saved, after)
    assert module.held == (torch.bfloat16 if frozen else module.held)
    assert module.net(module.batch.to(module.net[0].up.dtype)).isfinite().all()
    return saved, snapshot(module)


@pytest.mark.parametrize("unfreezes", [False, True])
@pytest.mark.parametrize("precision", [None, "stoke_bf16", "stoke_deepspeed_bf16", "stoke_apex_o2"])
@pytest.mark.parametrize("strategy", [*STRATEGIES, "auto"])
def test_the_base_keeps_its_type_and_small_updates_are_kept(run, strategy, precision, unfreezes, tmp_path):
    start, end = plain_loop(unfreezes)
    for saved, state in run(tune, strategy, precision, tmp_path, unfreezes):
        for name, value in saved.items():
            moved = (end[name] - start[name]).norm()
            assert value.dtype == (torch.float32 if moved else torch.bfloat16)
            # fp16 arithmetic is as far from the plain loop's bf16 as that is from the truth.
            assert (value - end[name]).norm() <= (0.05 if precision == "stoke_apex_o2" else 0.01) * moved
            assert_identical(state[name], value.bfloat16())


@pytest.mark.parametrize("kind", [{}, {"unfreezes": True}, {"frozen": False}], ids=str)
@pytest.mark.parametrize("strategy", [*STRATEGIES, "auto"])
def test_a_resumed_run_has_the_exact_masters(run, strategy, kind, tmp_path):
    unbroken = run(tune, strategy, "stoke_bf16", tmp_path, **kind)
    run(tune, strategy, "stoke_bf16", tmp_path, steps=4, **kind)
    assert_identical(unbroken, run(tune, strategy, "stoke_bf16", tmp_path, start=tmp_path / "4_True.ckpt", **kind))


def test_a_second_fit_goes_on_from_the_masters(tmp_path):
    module = Tuned()
    for _ in range(2):
        (trainer := make_trainer("stoke_single", max_steps=STEPS // 2)).fit(module)
    trainer.save_checkpoint(tmp_path / "twice.ckpt")
    twice = torch.load(tmp_path / "twice.ckpt", weights_only=True)["state_dict"]
    assert_identical(twice, tune("stoke_single", None, tmp_path)[0])


def with_batchnorm(strategy, precision):
    module = Tuned()
    module.net.append(nn.BatchNorm1d(12, dtype=torch.bfloat16))
    make_trainer(strategy, precision, max_steps=STEPS).fit(module)
    return snapshot(module)


@pytest.mark.parametrize("strategy", ["stoke_single", "stoke_fsdp"])
def test_batchnorm_that_trains_keeps_the_type_of_its_statistics(run, strategy):
    assert_identical(run(with_batchnorm, strategy, "stoke_deepspeed_bf16"), run(with_batchnorm, strategy, None))
