"""Saving and resuming an own loop. Stoke 0.2.1 itself wrote `ORIGINAL`, after two steps of `ADAM`."""

import argparse
import math
import pickle
import sys
from pathlib import Path

import lightning as L
import pytest
import torch

from stoke_lightning.callbacks import CheckpointExtras
from tests.support.oracle import Net, loss_of, snapshot, train
from tests.support.ranks import rank
from tests.support.runs.own_loop import ADAM, BACKENDS, SGD, make, my_rows, train_on
from tests.support.training import assert_identical, assert_matches, make_trainer, my_batches

FIXTURES, ORIGINAL = Path(__file__).with_name("fixtures"), "stoke-original-backward-step-4.pt"


def stop(backend, folder, after, fp16=None, plan=ADAM):
    """It also trains on to the end, which the save must not disturb."""
    with make(backend, fp16, plan) as run:
        batches = my_rows(run, 8)
        train_on(run, batches[:after])
        _, tag = run.save(folder, extras={"after": after})
        average = run.ema_loss
        train_on(run, batches[after:])
    return tag, average, snapshot(run.model_access)


def resume(backend, folder, tag, after, fp16=None, plan=ADAM):
    with make(backend, fp16, plan, net=Net(seed=5)) as run:
        batches = my_rows(run, 8)
        train_on(run, batches[:1])
        extras, average = run.load(folder, tag), run.ema_loss
        run.load(*run.save(folder / "again"))
        train_on(run, batches[after:])
        _, last = run.save(folder / "again", "last")
    return extras, average, last, snapshot(run.model_access)


NAMES = list(BACKENDS)


@pytest.mark.parametrize(("first", "second"), list(zip(NAMES, NAMES[3:] + NAMES[:3], strict=True)))
def test_any_backend_resumes_any_other_also_within_a_window(on, first, second, tmp_path):
    fp16, plan = [(None, SGD), ("apex_O2", SGD), (None, ADAM)][NAMES.index(first) % 3]
    tags, averages, states = zip(*on(stop, first, tmp_path, 3, fp16, plan), strict=True)
    assert_matches(train(plan), states, fp16)
    assert len(set(tags)) == 1 and tags[0].endswith("-backward-step-3.pt")
    results = on(resume, second, tmp_path, tags[0], 3, fp16, plan)
    assert_matches(train(plan), [state for *_, state in results], fp16)
    assert results[-1][:3] == ({"after": 3}, averages[0], "stoke-last-backward-step-8.pt")


def test_a_stored_file_of_format_2_resumes_within_its_window():
    with make("single", plan=ADAM, net=Net(seed=5)) as run:
        assert run.load(FIXTURES, "stoke-version2-backward-step-3.pt") == {"after": 3}
        train_on(run, my_rows(run, 8)[3:])
    assert_matches(train(ADAM), [snapshot(run.model_access)])


def overflow_and_resume(backend, folder):
    with make(backend, "amp") as run:
        batches = my_rows(run, 8)
        train_on(run, batches[:2])
        tokens, features, labels = batches[2]
        run.backward(run.loss(run.model(tokens, features), labels) * (math.inf if rank() else 1))
        saved = run.save(folder)
    with make(backend, "amp") as run:
        run.load(*saved)
        train_on(run, batches[3:])
    return snapshot(run.model_access), run.scaler.get_scale()


def test_a_window_that_overflowed_before_the_save_is_skipped_after_the_resume(on, tmp_path):
    states, scales = zip(*on(overflow_and_resume, "sddp", tmp_path), strict=True)
    assert_matches(train(SGD, skip=[1]), states, "amp")
    assert scales == (512, 512)


class NetWithSteps(Net, L.LightningModule):
    def training_step(self, batch):
        return loss_of(self, batch)

    def configure_optimizers(self):
        return ADAM.make_optimizer(self)


def test_a_trainer_and_an_own_loop_take_each_others_files(on, tmp_path):
    tag, _, _ = on(stop, "fsdp", tmp_path, 4)[0]
    reference = train(ADAM)
    torch.testing.assert_close(snapshot(NetWithSteps.load_from_checkpoint(tmp_path / tag)), reference.weights[1])
    trainer = make_trainer("stoke_single", None, ADAM, callbacks=[extras := CheckpointExtras({})])
    trainer.fit(
        NetWithSteps(seed=5), torch.utils.data.DataLoader(list(my_batches(8))[4:6], None), ckpt_path=tmp_path / tag
    )
    trainer.save_checkpoint(tmp_path / "a.ckpt")
    assert extras.loaded == {"after": 4}
    assert_matches(reference, [state for *_, state in on(resume, "zero1", tmp_path, "a.ckpt", 6)])


def resume_the_original(backend, folder=FIXTURES, tag=ORIGINAL, **arguments):
    with make(backend, plan=ADAM, net=Net(seed=5)) as run:
        extras = run.load(folder, tag, **arguments)
        train_on(run, my_rows(run, 8)[4:])
    assert "stoke" not in sys.modules
    return extras, snapshot(run.model_access)


@pytest.mark.parametrize("backend", ["single", "sddp", "fsdp"])
def test_a_file_of_the_original_resumes(on, backend):
    extras, states = zip(*on(resume_the_original, backend), strict=True)
    assert_matches(train(ADAM), states)
    assert extras[0] == {"epoch": 3}


class RunsCode:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def edited_original(folder, **changes):
    from stoke_lightning.checkpoint.original import allowing_its_classes

    with allowing_its_classes():
        saved = torch.load(FIXTURES / ORIGINAL, weights_only=True)
    torch.save(saved | {"stoke_status": {}} | changes, folder / "edited.pt")
    return folder, "edited.pt"


def test_pickled_code_runs_only_if_the_user_opts_in(tmp_path):
    where = edited_original(tmp_path, extras={"code": RunsCode(tmp_path / "ran")})
    with pytest.raises(pickle.UnpicklingError, match=r"edited\.pt.*weights_only=False"):
        resume_the_original("single", *where)
    assert not (tmp_path / "ran").exists()
    resume_the_original("single", *where, weights_only=False)
    assert (tmp_path / "ran").exists()
    assert resume_the_original("single", weights_only=False)[0] == {"epoch": 3}


@pytest.mark.parametrize(
    "scaler", [{"scale": 256.0, "_growth_tracker": 7}, {"loss_scaler0": {"loss_scale": 256.0, "unskipped": 7}}]
)
def test_the_originals_scale_is_kept_and_its_window_starts_anew(scaler, tmp_path):
    with make("single", "amp", ADAM) as run, pytest.warns(UserWarning, match="saved no gradients"):
        run.load(*edited_original(tmp_path, scaler_state_dict=scaler, grad_accum_step=1))
        assert run.fp16_state_dict == torch.amp.GradScaler("cpu", 256).state_dict() | {"_growth_tracker": 7}


def test_names_folders_and_extras(tmp_path):
    with make("single") as run:
        assert run.save(tmp_path)[1] != run.save(tmp_path)[1]
        assert run.save(tmp_path / "new", "a b", "ckpt") == (tmp_path / "new", "stoke-a b-backward-step-0.ckpt")
        assert run.load(tmp_path / "new", "stoke-a b-backward-step-0.ckpt") is None
        scheduler = torch.optim.lr_scheduler.MultiStepLR(run.optimizer, [3]).state_dict()
        assert run.load(*run.save(tmp_path, extras={"scheduler": scheduler})) == {"scheduler": scheduler}
        with pytest.raises(FileNotFoundError, match="create_directory"):
            run.save(tmp_path / "absent", create_directory=False)
        with pytest.raises(ValueError, match="must not hold a folder"):
            run.save(tmp_path, "../up")
        with pytest.raises(TypeError, match=r"extras\['args'\] is a argparse.Namespace.*saved without extras"):
            run.save(tmp_path, "odd", extras={"args": argparse.Namespace()})
        assert run.load(tmp_path, "stoke-odd-backward-step-0.pt") is None


def test_files_that_do_not_fit(tmp_path):
    tag, _, _ = stop("single", tmp_path, 3)
    with make("single", grad_accum_steps=4, plan=ADAM) as run:
        with pytest.raises(ValueError, match=r"window of 2 batches.*grad_accum_steps=4"):
            run.load(tmp_path, tag)
        (tmp_path / "zero").mkdir()
        (tmp_path / "zero/mp_rank_00_model_states.pt").touch()
        with pytest.raises(ValueError, match="DeepSpeed's own format"):
            run.load(tmp_path, "zero")
        assert_identical(snapshot(run.model_access), snapshot(Net()))
    tag, _, _ = stop("single", tmp_path, 4)
    wider = Net(seed=5)
    wider.extra = torch.nn.Linear(2, 2)
    with make("single", plan=ADAM, net=wider) as run:
        with pytest.raises(RuntimeError, match=f"(?s){tag} does not fit.*extra.weight"):
            run.load(tmp_path, tag)
        with pytest.warns(UserWarning, match="loaded in part"):
            run.load(tmp_path, tag, strict=False)
    torch.testing.assert_close(wider.head.bias.data, train(ADAM).weights[1]["head.bias"])
