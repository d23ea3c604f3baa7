"""What `stoke_xla` saves is the neutral checkpoint, and it resumes that of any strategy."""

from pathlib import Path

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import stoke_lightning as stoke
from tests.support.oracle import Recipe, loss_of, snapshot, train
from tests.support.runs.xla import Hooks, fit, xla_trainer
from tests.support.training import Model, assert_identical, assert_matches, make_trainer

RECIPE = Recipe("AdamW", batches=8, accumulate=2, clip=0.5, one_cycle=True)


def _saving(path):
    """After the first of the two epochs."""

    def save(trainer, module):
        if trainer.current_epoch == 0:
            trainer.save_checkpoint(path)

    return Hooks(on_train_epoch_end=save)


def _on_ddp(save_to, resume_from):
    """Another seed, so that the weights can only be the checkpoint's."""
    module = Model(RECIPE, seed=5 if resume_from else 0)
    callbacks = [_saving(save_to)] if save_to else []
    make_trainer("stoke_ddp", None, RECIPE, callbacks=callbacks).fit(module, ckpt_path=resume_from)
    return snapshot(module.net)


def _save(devices, folder):
    best = ModelCheckpoint(folder / f"best{devices}", monitor="val_loss")
    plugin = stoke.StokeCheckpointIO("file" if devices == 2 else "folder")
    callbacks = [best, _saving(folder / f"{devices}.ckpt")]
    fit(devices, None, RECIPE, callbacks=callbacks, enable_checkpointing=True, plugins=[plugin])
    return best.best_model_path


def test_two_ranks_of_ddp_resume_a_file_and_a_folder(xla, ranks, tmp_path):
    _, best = xla(_save, tmp_path)
    reference = train(RECIPE)
    for devices in (1, 2):
        assert_matches(reference, ranks(2)(_on_ddp, None, tmp_path / f"{devices}.ckpt"))

    for path in (best, tmp_path / "2.ckpt"):
        assert b"xla:" not in Path(path).read_bytes(), "no tensor may need torch-xla to load"
    weights = torch.load(tmp_path / "2.ckpt", weights_only=True)["state_dict"]
    assert weights["net.head.weight"].data_ptr() == weights["net.embedding.weight"].data_ptr()
    assert weights._metadata == Model().state_dict()._metadata


def _resume(devices, path):
    module = Model(RECIPE, seed=5)
    xla_trainer(devices, None, RECIPE).fit(module, ckpt_path=path)
    return snapshot(module.net)


def test_it_resumes_two_ranks_of_ddp(xla, ranks, tmp_path):
    ranks(2)(_on_ddp, tmp_path / "ddp.ckpt", None)
    for state in xla(_resume, tmp_path / "ddp.ckpt"):
        assert_matches(train(RECIPE), [state])


class Noisy(Model):
    def training_step(self, batch):
        tokens, features, labels = batch
        self.draws.append(torch.rand(3, device=self.device))
        return loss_of(self.net, (tokens, torch.nn.functional.dropout(features), labels))


def _with_dropout(devices, folder):
    def save(trainer, module, outputs, batch, index):
        if trainer.global_step == 2:
            trainer.save_checkpoint(path)

    def run(seed, callbacks=(), ckpt_path=None):
        module = Noisy(Recipe(batches=4, epochs=1))
        module.draws = draws = []
        L.seed_everything(seed, verbose=False)
        take = Hooks(on_train_batch_end=lambda *_: draws.append(draws.pop().cpu()))
        trainer = xla_trainer(devices, None, module.recipe, limit_val_batches=0, callbacks=[take, *callbacks])
        trainer.fit(module, ckpt_path=ckpt_path)
        return snapshot(module.net), torch.stack(draws)

    path = folder / f"{devices}.ckpt"
    return run(1), run(1, [Hooks(on_train_batch_end=save)]), run(2), run(2, ckpt_path=path)


def test_random_numbers_follow_the_seed_and_resume_exactly(xla, tmp_path):
    for (state, draws), (again, _), (_, other_draws), (resumed, last_draws) in xla(_with_dropout, tmp_path):
        assert_identical(state, again, resumed)
        assert_identical(draws[2:], last_draws)
        assert len(torch.cat([draws, other_draws]).unique()) == 24
