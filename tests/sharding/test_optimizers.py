"""Optimizers that need whole tensors, or all of them, under strategies that shard."""

import copy

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from tests.support.oracle import HALF
from tests.support.ranks import rank
from tests.support.training import SHARDED, assert_identical, make_trainer
from tests.support.users.modules import User, assert_as_in_one_process, fit_user
from tests.support.users.optimizers import (
    OPTIMIZERS,
    Optimizes,
    Own,
    fit_with,
    in_one_process,
    tolerance,
)


def fit_and_save(strategy, name, folder):
    saves = ModelCheckpoint(folder, "{epoch}", save_top_k=-1, save_on_train_epoch_end=True)
    return fit_with(strategy, name, callbacks=[saves], enable_checkpointing=True)


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("strategy", SHARDED)
def test_it_trains_as_in_one_process_and_resumes_anywhere(run, strategy, name, tmp_path):
    reference, path = in_one_process(name), tmp_path / "epoch=0.ckpt"
    assert_as_in_one_process(run(fit_and_save, strategy, name, tmp_path), reference, tolerance(name))
    assert_as_in_one_process([fit_with("auto", name, ckpt_path=path)], reference, tolerance(name))
    other = "stoke_oss_sddp" if strategy == "stoke_fsdp" else "stoke_fsdp"
    assert_as_in_one_process(run(fit_with, other, name, ckpt_path=path), reference, tolerance(name))


def work_and_state(strategy):
    """The products of real bf16 matrices that this rank computes, and the elements of state that it holds."""
    module = Optimizes("Muon")
    trainer = make_trainer(strategy, max_steps=3, limit_val_batches=0)
    products = []

    def addmm(*args, **kwargs):
        products.append(args[0].dtype == torch.bfloat16)
        return torch.mm(args[1], args[2]) * kwargs.get("alpha", 1) + args[0] * kwargs.get("beta", 1)

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("addmm", addmm, "CPU")
        trainer.fit(module)
    buffers = [state["momentum_buffer"] for state in trainer.optimizers[0].state.values()]
    return sum(products), sum((b.value.local if hasattr(b, "value") else b).numel() for b in buffers)


@pytest.mark.filterwarnings("ignore:Warning only once for all operators")
@pytest.mark.parametrize("strategy", ["stoke_oss_sddp", "stoke_fsdp"])
def test_ranks_share_muons_work_and_state(ranks, strategy):
    (alone,), shared = ranks(1)(work_and_state, "stoke_single"), ranks(2)(work_and_state, strategy)
    for total, parts in zip(alone, zip(*shared, strict=True), strict=True):
        assert sum(parts) == total
        assert 0 < max(parts) < 0.7 * total


class HooksItsOptimizer(User):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        optimizer.register_step_post_hook(self.look)
        return optimizer

    def look(self, optimizer, *_):
        weight = optimizer.param_groups[0]["params"][4]
        weight.data[0] = 0
        if rank() == 0:
            self.see("state", optimizer.state_dict()["state"][4]["momentum_buffer"].clone())


@pytest.mark.parametrize("strategy", ["stoke_oss_sddp", "stoke_fsdp"])
def test_step_hooks_see_whole_weights_and_state(run, strategy):
    assert_as_in_one_process(run(fit_user, strategy, HooksItsOptimizer), fit_user("auto", HooksItsOptimizer))


class SharesOutItsWork(Own):
    """As the reference Muon does."""

    def update(self, params, group, loss):
        for pair in zip(params[4:6], params[9:11], strict=True):
            pair[rank()].sub_(pair[rank()].grad)
            torch.distributed.all_gather(list(pair), pair[rank()])


def share_out(strategy):
    module = User()
    module.configure_optimizers = lambda: SharesOutItsWork(module.parameters())
    with pytest.raises(RuntimeError, match=r"not run the same operations.*test_optimizers.py.*single device"):
        make_trainer(strategy).fit(module)
    return module.global_step


@pytest.mark.parametrize("strategy", ["stoke_oss", "stoke_fsdp"])
def test_an_optimizer_that_divides_its_work_among_ranks_is_stopped(run, strategy):
    assert run(share_out, strategy) == [0, 0]


@pytest.mark.parametrize("strategy", ["stoke_oss_sddp", "stoke_fsdp", "stoke_deepspeed_zero1"])
def test_it_steps_on_the_masters_of_half_precision_weights(run, strategy):
    results = run(fit_with, strategy, "Adafactor", precision="stoke_deepspeed_bf16", max_epochs=1)
    assert_as_in_one_process(
        results, run(fit_with, "stoke_ddp", "Adafactor", precision="stoke_deepspeed_bf16", max_epochs=1)[0], HALF
    )


class ReloadsItsState(User):
    def on_train_epoch_end(self):
        optimizer = self.trainer.optimizers[0]
        optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))


@pytest.mark.parametrize("strategy", ["stoke_ddp", "stoke_oss_sddp", "stoke_fsdp"])
def test_loading_its_own_state_beside_half_precision_weights_changes_nothing(run, strategy):
    reloaded, plain = (run(fit_user, strategy, kind, "stoke_deepspeed_bf16") for kind in (ReloadsItsState, User))
    assert_identical(reloaded[0][1], plain[0][1])
