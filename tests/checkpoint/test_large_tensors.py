"""Large tensors are fetched late on their way out and in. Hooks and other tools must not notice."""

import copy
import math
import random
import shutil

import lightning as L
import pytest
import torch
import torch.distributed.checkpoint as dcp
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn

from stoke_lightning import StokeCheckpointIO, folder_to_file
from stoke_lightning.callbacks import WeightEMA
from stoke_lightning.checkpoint.storage.chunks import boxes, flat_range
from tests.support.oracle import snapshot
from tests.support.ranks import rank
from tests.support.training import assert_identical, make_trainer, my_batches

FORMATS = ["file", "folder"]


class Wide(L.LightningModule):
    def __init__(self, seed=0, rows=131):
        super().__init__()
        torch.manual_seed(seed)
        self.first, self.middle, self.last = nn.Linear(7, 131), nn.Linear(131, 131), nn.Linear(131, 131)
        self.last.weight = self.middle.weight
        self.conv = nn.Conv2d(131, 15, 3, padding=1).to(memory_format=torch.channels_last)
        self.scale = nn.Parameter(torch.tensor(0.5))
        self.table = nn.Parameter(torch.randn(rows, 129), requires_grad=False)
        self.register_buffer("mask", torch.rand(300, 300) > 0.5)

    def training_step(self, batch):
        rows = self.last(self.middle(self.first(batch[1]).tanh()))
        return (self.conv(rows[..., None, None]) * self.scale).square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW([param for param in self.parameters() if param.requires_grad], eps=1e-3)


def fit(strategy, format, epochs, source=None, target=None, model=Wide, precision=None, callbacks=()):
    def save(trainer, _):
        if target is not None:
            trainer.save_checkpoint(target)

    module, average = model(seed=0 if source is None else 5), WeightEMA(0.5)
    callbacks = [average, LambdaCallback(on_train_end=save), *callbacks]
    plugins = [StokeCheckpointIO(format, asynchronous=format == "folder")]
    trainer = make_trainer(strategy, precision, max_epochs=epochs, plugins=plugins, callbacks=callbacks)
    trainer.fit(module, my_batches(2), ckpt_path=source)
    return snapshot(module), average.averaged_state_dict(module), getattr(module, "kept", None)


def read(path):
    folder_to_file(path, path.with_name("converted"))
    return torch.load(path.with_name("converted"))


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    ("strategy", "precision"),
    [("stoke_ddp", None), ("stoke_oss", "stoke_apex_o2"), ("stoke_fsdp", None), ("stoke_deepspeed_zero2", None)],
)
def test_a_resume_is_exact_and_reshards(ranks, strategy, precision, format, tmp_path):
    whole = ranks(2)(fit, strategy, format, 2, precision=precision)[0]
    ranks(2)(fit, strategy, format, 1, target=tmp_path / "a.ckpt", precision=precision)
    assert_identical(whole, *ranks(2)(fit, strategy, format, 2, tmp_path / "a.ckpt", precision=precision))
    if precision is None:
        torch.testing.assert_close(ranks(3)(fit, "stoke_fairscale_fsdp", format, 2, tmp_path / "a.ckpt")[0], whole)


class Meddles(Wide):
    def on_save_checkpoint(self, checkpoint):
        state = checkpoint["state_dict"]
        if self.global_rank == 0:  # and then a collective of its own
            checkpoint["sum"] = float(state["middle.weight"].numpy().sum())
            state["conv.weight"].mul_(2)
            state["first.weight"] = state["first.weight"].double()
            checkpoint["copy"] = copy.deepcopy(checkpoint["optimizer_states"])
        self.trainer.strategy.barrier()
        state["renamed"] = state.pop("table")
        self.kept = state["renamed"]

    def on_load_checkpoint(self, checkpoint):
        state = checkpoint["state_dict"]
        state["table"] = self.kept = state.pop("renamed")
        state["conv.weight"].numpy()[:] /= 2
        state["middle.weight"].data += 1  # which is read twice, as it is tied


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("strategy", ["stoke_oss_sddp", "stoke_fsdp"])
def test_hooks_may_read_edit_and_keep_tensors_on_any_rank(run, strategy, format, tmp_path):
    path = tmp_path / "a.ckpt"
    results = run(fit, strategy, format, 1, target=path, model=Meddles)
    weights, saved = results[0][0], read(path)
    assert_identical(weights, run(fit, strategy, format, 1)[0][0])
    assert_identical(weights["table"], saved["state_dict"]["renamed"], *(kept for *_, kept in results))
    assert saved["sum"] == weights["middle.weight"].numpy().sum()
    assert_identical(saved["state_dict"]["conv.weight"], 2 * weights["conv.weight"])
    assert_identical(saved["state_dict"]["first.weight"], weights["first.weight"].double())
    assert_identical(saved["copy"][0]["state"], saved["optimizer_states"][0]["state"])

    expected = weights | dict.fromkeys(("middle.weight", "last.weight"), weights["middle.weight"] + 1)
    assert_identical(expected, run(fit, strategy, format, 1, path, model=Meddles)[0][0])


@pytest.mark.parametrize("format", FORMATS)
def test_nothing_depends_on_the_checkpoint_once_training_starts(format, tmp_path):
    def destroy(*_):
        if path.is_file():
            path.write_bytes(bytes(path.stat().st_size))
        shutil.rmtree(path, ignore_errors=True)

    path = tmp_path / "a.ckpt"
    table = fit("stoke_single", format, 1, target=path, model=Meddles)[0]["table"]
    callbacks = [LambdaCallback(on_train_batch_start=destroy)]
    assert_identical(table, fit("stoke_single", format, 2, path, model=Meddles, callbacks=callbacks)[2])


def fail_in_a_hook_then_save(strategy, path):
    def fail(*_):
        raise KeyError("in a hook")

    trainer = make_trainer(strategy, max_epochs=1)
    trainer.fit(model := Wide(), my_batches(1))
    model.on_save_checkpoint = fail
    with pytest.raises(KeyError, match="in a hook"):
        trainer.save_checkpoint(path)
    del model.on_save_checkpoint
    trainer.save_checkpoint(path)
    return rank()


def test_a_save_can_follow_one_whose_hook_failed(run, tmp_path):
    run(fail_in_a_hook_then_save, "stoke_fsdp", tmp_path / "a.ckpt")
    assert torch.load(tmp_path / "a.ckpt")["global_step"] == 1


def with_a_long_table(seed):
    return Wide(seed, rows=33001)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("strategy", ["stoke_ddp", "stoke_fsdp"])
def test_ranks_share_the_writing_of_a_folder_that_torch_can_read(run, strategy, tmp_path):
    weights = run(fit, strategy, "folder", 1, target=tmp_path / "a.ckpt", model=with_a_long_table)[0][0]
    first, second = (path.stat().st_size for path in (tmp_path / "a.ckpt").glob("*/*.distcp"))
    assert 0.8 < first / second < 1.25
    del weights["last.weight"]  # a tied weight is stored once
    found = {f"state_dict.{key}": torch.empty_like(value) for key, value in weights.items()}
    dcp.load(found, checkpoint_id=tmp_path / "a.ckpt", no_dist=True)
    assert_identical(list(weights.values()), list(found.values()))


def test_boxes_cover_any_range_exactly():
    draw = random.Random(0)
    for _ in range(500):
        shape = [draw.randint(1, 4) for _ in range(draw.randint(0, 4))]
        start, stop = sorted(draw.randint(0, math.prod(shape)) for _ in range(2))
        numbers, found = torch.arange(math.prod(shape)).view(shape), []
        for offsets, sizes in boxes(shape, start, stop):
            box = numbers[tuple(slice(o, o + s) for o, s in zip(offsets, sizes, strict=True))].flatten().tolist()
            assert box == list(range(*flat_range(shape, offsets, sizes)))
            found += box
        assert found == list(range(start, stop))
