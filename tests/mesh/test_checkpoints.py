"""The checkpoint of a mesh is the usual one."""

from unittest import mock

import pytest
import torch
import torchmetrics
from lightning.pytorch.callbacks import ModelCheckpoint
from safetensors.torch import save_file

import stoke_lightning as stoke
from stoke_lightning.checkpoint.storage import reading
from tests.support.models.decoders import Case
from tests.support.oracle import snapshot
from tests.support.runs.checkpoints import net_state
from tests.support.runs.mesh import BOTH, CONTEXT, DATA_TENSOR, MESHED, TENSOR, Grid, LanguageModel, fit_on, trainer_on
from tests.support.training import assert_identical, assert_matches

CASE = Case(optimizer="AdamW")


def save_each_step(strategy, grid, case, folder, **settings):
    saving = ModelCheckpoint(folder, "{step}", every_n_train_steps=1, save_top_k=-1)
    plugins = [stoke.StokeCheckpointIO(**settings)]
    return fit_on(strategy, grid, case, callbacks=[saving], enable_checkpointing=True, plugins=plugins)


def resume(strategy, grid, case, path):
    """Each rank reads only its part of every tensor, as it does of large ones."""
    with mock.patch.object(reading, "LARGE_BYTES", 0):
        return fit_on(strategy, grid, case, ckpt_path=path)


@pytest.mark.pairwise("none")
@pytest.mark.parametrize("format", ["file", "folder"])
@pytest.mark.parametrize("strategy", MESHED)
def test_it_holds_whole_tensors_and_resumes_on_any_mesh(ranks, strategy, format, tmp_path):
    end, *_ = ranks(4)(save_each_step, strategy, DATA_TENSOR, CASE, tmp_path, format=format)
    reference, first = CASE.reference(), tmp_path / "step=1.ckpt"
    saved = reading.open_checkpoint(tmp_path / "step=3.ckpt").content
    assert_identical(end, net_state(saved))
    torch.testing.assert_close(
        saved["optimizer_states"][0]["state"], reference.optimizer["state"], atol=1e-5, rtol=1e-3
    )
    assert_identical(end, *ranks(4)(resume, strategy, DATA_TENSOR, CASE, first))
    for other, grid in (("stoke_fsdp", BOTH), ("stoke_ddp", TENSOR), ("stoke_oss_sddp", Grid(data=2))):
        assert_matches(reference, ranks(grid.size)(resume, other, grid, CASE, first))
    assert_matches(reference, [resume("stoke_single", Grid(), CASE, first)])


@pytest.mark.all_variants_only
def test_a_checkpoint_of_data_parallel_ranks_resumes_on_a_mesh(ranks, tmp_path):
    ranks(2)(save_each_step, "stoke_fsdp", Grid(data=2), CASE, tmp_path)
    for grid in (DATA_TENSOR, CONTEXT):
        assert_matches(CASE.reference(), ranks(grid.size)(resume, "stoke_fsdp", grid, CASE, tmp_path / "step=2.ckpt"))


@pytest.mark.all_variants_only
def test_a_checkpoint_of_lora_alone(ranks, tmp_path):
    case = Case("lora")
    ranks(2)(save_each_step, "stoke_ddp", TENSOR, case, tmp_path, trainable_only=True)
    assert all("lora" in key for key in torch.load(tmp_path / "step=1.ckpt")["state_dict"])
    assert_matches(case.reference(), [resume("stoke_single", Grid(), case, tmp_path / "step=1.ckpt")])


def fit_from_safetensors(path):
    module = LanguageModel(CASE, DATA_TENSOR)
    module.net.blocks.to("meta")
    stoke.load_safetensors(module.net.blocks, path)
    trainer_on("stoke_fsdp", DATA_TENSOR, CASE).fit(module)
    return snapshot(module.net)


@pytest.mark.all_variants_only
def test_each_rank_reads_its_slices_from_safetensors(ranks, tmp_path):
    save_file(CASE.make_net().blocks.state_dict(), tmp_path / "model.safetensors")
    assert_matches(CASE.reference(), ranks(4)(fit_from_safetensors, tmp_path / "model.safetensors"))


class CountsTokens(LanguageModel):
    def __init__(self, case, grid):
        super().__init__(case, grid)
        self.tokens = torchmetrics.SumMetric()

    def training_step(self, batch):
        self.tokens(batch["attention_mask"].sum())
        self.log("tokens", self.tokens, on_step=False, on_epoch=True)
        return super().training_step(batch)


def count_tokens(grid, folder, path=None):
    saving = ModelCheckpoint(folder, "{step}", every_n_train_steps=1, save_top_k=-1)
    trainer = trainer_on("stoke_fsdp", grid, CASE, callbacks=[saving], enable_checkpointing=True)
    trainer.fit(CountsTokens(CASE, grid), ckpt_path=path)
    return trainer.callback_metrics["tokens"].item()


@pytest.mark.all_variants_only
@pytest.mark.parametrize("grids", [(Grid(data=2), TENSOR), (TENSOR, Grid(data=2)), (TENSOR, CONTEXT)], ids=str)
def test_an_epochs_metric_goes_on_after_a_resume(ranks, grids, tmp_path):
    ranks(2)(count_tokens, grids[0], tmp_path / "first")
    found = ranks(2)(count_tokens, grids[1], tmp_path / "second", tmp_path / "first/step=2.ckpt")
    assert found == [sum(sample["attention_mask"].sum() for sample in CASE.data())] * 2
