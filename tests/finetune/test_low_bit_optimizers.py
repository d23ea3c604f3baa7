"""The optimizers of bitsandbytes and torchao: the weights, memory and checkpoint of one process."""

import sys
from functools import partial

import bitsandbytes as bnb
import pytest
import torch
import torchao.optim
from torch import nn

from stoke_lightning import StokeCheckpointIO, folder_to_file
from stoke_lightning.callbacks import Sparsity
from tests.support import scripts
from tests.support.models.matrices import Model, Net, batches, train_plainly
from tests.support.oracle import snapshot
from tests.support.ranks import rank, world_size
from tests.support.training import SHARDED, assert_identical, assert_matches, held_of, make_trainer

OPTIMIZERS = {
    "bnb AdamW8bit": partial(bnb.optim.AdamW8bit, eps=1e-4),
    "bnb AdEMAMix8bit": partial(bnb.optim.AdEMAMix8bit, eps=1e-4),
    "bnb SGD8bit": partial(bnb.optim.SGD8bit, momentum=0.9),
    "ao AdamW8bit": partial(torchao.optim.AdamW8bit, eps=1e-4),
    "ao AdamW4bit": partial(torchao.optim.AdamW4bit, eps=1e-4),
    "ao AdamFp8": partial(torchao.optim.AdamFp8, eps=1e-4, block_size=64),
}
MAIN = ["bnb AdamW8bit", "ao AdamW8bit"]
# torchao compiles its step for each shape, which takes seconds. One test has that.
eager = partial(torch.compiler.set_stance, "force_eager")


def new_net(seed=0):
    """Matrices of an odd number of blocks, of no whole number, and one that is 8-bit only if it counts as a whole."""
    return Net(128, (70, 35, 34, 3), seed)


def make(name, net):
    vectors, matrices = ([param for param in net.parameters() if param.ndim == ndim] for ndim in (1, 2))
    kind = bnb.optim.LAMB8bit if name == "bnb LAMB8bit" else OPTIMIZERS[name]
    return kind([{"params": matrices}, {"params": vectors, "weight_decay": 0.0}], lr=0.01)


def plain_loop(name, net=None, **arguments):
    with eager():
        return train_plainly(net or new_net(), partial(make, name), **arguments)


def leaves(value, path=()):
    if isinstance(value, dict):
        return {key: leaf for name, item in value.items() for key, leaf in leaves(item, (*path, name)).items()}
    if hasattr(value, "codes"):
        return {path: (type(value), value.shape, value.dtype), **leaves(vars(value), path)}
    return {path: value}


def state_bytes(state):
    tables = ("qmap", "qmap1", "qmap2")
    tensors = [leaf for path, leaf in leaves(state).items() if torch.is_tensor(leaf) and path[-1] not in tables]
    return sum(held_of(tensor).untyped_storage().nbytes() for tensor in tensors)


def assert_same_state(found, expected):
    found, expected = leaves(found["state"]), leaves(expected["state"])
    assert found.keys() == expected.keys()
    for path, leaf in expected.items():
        if torch.is_tensor(leaf):
            torch.testing.assert_close(found[path], leaf, rtol=0, atol=0, msg=lambda text, p=path: f"{p}: {text}")
        else:
            assert found[path] == leaf


def fit(strategy, name, precision=None, *, resume=None, save=None, format="file", epochs=1, model=Model, **arguments):
    model = model(new_net(seed=int(resume is not None)), partial(make, name))
    trainer = make_trainer(strategy, precision, max_epochs=epochs, plugins=[StokeCheckpointIO(format)], **arguments)
    with eager():
        trainer.fit(model, ckpt_path=resume)
    if save is not None:
        trainer.save_checkpoint(save)
    return snapshot(model.net), state_bytes(dict(enumerate(trainer.optimizers[0].state.values())))


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("strategy", ["stoke_ddp", *SHARDED])
def test_weights_memory_and_saved_state_are_those_of_one_process(run, strategy, name, tmp_path):
    """Two ranks add their gradients as the loop adds its two parts, so not one code may differ."""
    reference = plain_loop(name, parts=2)
    states, held = zip(*run(fit, strategy, name, save=tmp_path / "a.ckpt"), strict=True)
    assert_matches(reference, states)
    whole = state_bytes(reference.optimizer["state"])
    print(f"{strategy}, {name}: error {reference.error(states[0]):.1e}, state {sum(held) / whole:.3f}")
    params = [param for group in make(name, new_net()).param_groups for param in group["params"]]
    # Both ranks may keep one block of a parameter, with its scales and its step count.
    twice = [state_bytes(reference.optimizer["state"][i]) * min(256 / p.numel(), 1) + 16 for i, p in enumerate(params)]
    assert sum(held) <= whole + (sum(twice) if strategy in SHARDED else whole)
    assert_same_state(torch.load(tmp_path / "a.ckpt", weights_only=True)["optimizer_states"][0], reference.optimizer)


@pytest.mark.parametrize("name", [*MAIN, "bnb AdEMAMix8bit", "ao AdamW4bit"])
@pytest.mark.parametrize("format", ["file", "folder"])
@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("stoke_fsdp", "stoke_oss_sddp"),
        ("stoke_oss_sddp", "stoke_deepspeed_zero2"),
        ("stoke_ddp", "stoke_fsdp"),
        ("stoke_deepspeed_zero1", "stoke_fairscale_fsdp"),
    ],
)
def test_a_resume_under_another_strategy(run, first, second, format, name, tmp_path):
    run(fit, first, name, save=tmp_path / "a.ckpt", format=format)
    states = [state for state, _ in run(fit, second, name, resume=tmp_path / "a.ckpt", epochs=2)]
    assert_matches(plain_loop(name, parts=2, epochs=2), states)


def test_lamb_which_needs_whole_tensors_resumes_as_the_unbroken_run_goes_on(run, tmp_path):
    run(fit, "stoke_fsdp", "bnb LAMB8bit", save=tmp_path / "a.ckpt")
    states = [state for state, _ in run(fit, "stoke_fsdp", "bnb LAMB8bit", resume=tmp_path / "a.ckpt", epochs=2)]
    assert_identical(run(fit, "stoke_fsdp", "bnb LAMB8bit", epochs=2)[0][0], *states)


class OneRankCounts(Model):
    """The mean of the ranks' gradients is exactly that of one process, on 1, 2 and 4 ranks."""

    def train_dataloader(self):
        return torch.utils.data.DataLoader(batches(), batch_size=None)

    def training_step(self, words):
        return self.net(words) * (world_size() if rank() == 0 else 0)


@pytest.mark.parametrize("name", [*MAIN, "bnb AdEMAMix8bit"])
def test_a_resume_at_other_world_sizes(ranks, name, tmp_path):
    stages = [(2, "stoke_fsdp", None), (4, "stoke_fsdp", None), (4, "stoke_fsdp", {"shard_group_size": 2})]
    stages += [(4, "stoke_deepspeed_zero2", None), (1, "stoke_single", None)]
    for epoch, (size, strategy, settings) in enumerate(stages):
        paths = {"resume": tmp_path / f"{epoch - 1}" if epoch else None, "save": tmp_path / f"{epoch}"}
        arguments = {"format": "folder", "epochs": epoch + 1, "model": OneRankCounts, "settings": settings}
        states = [state for state, _ in ranks(size)(fit, strategy, name, **paths, **arguments)]
        assert_matches(reference := plain_loop(name, epochs=epoch + 1), states)
        folder_to_file(paths["save"], tmp_path / "file")
        assert_same_state(torch.load(tmp_path / "file", weights_only=True)["optimizer_states"][0], reference.optimizer)


def test_stock_lightning_resumes_the_checkpoint(run, tmp_path):
    """It cannot open one with torchao's state, even its own."""
    run(fit, "stoke_fsdp", name := "bnb AdamW8bit", save=tmp_path / "a.ckpt", model=OneRankCounts)
    model = Model(new_net(seed=1), partial(make, name))
    make_trainer("auto").fit(model, ckpt_path=tmp_path / "a.ckpt")
    assert_matches(plain_loop(name, epochs=2), [snapshot(model.net)])


@pytest.mark.parametrize("name", MAIN)
def test_a_checkpoint_of_stock_lightning_resumes(run, name, tmp_path):
    with eager():
        (trainer := make_trainer("auto", max_epochs=1)).fit(Model(new_net(), partial(make, name)))
    trainer.save_checkpoint(tmp_path / "a.ckpt")
    results = run(fit, "stoke_fsdp", name, resume=tmp_path / "a.ckpt", epochs=2, model=OneRankCounts)
    assert_matches(plain_loop(name, epochs=2), [state for state, _ in results])


def test_a_process_that_has_not_imported_torchao_opens_the_checkpoint(tmp_path):
    fit("stoke_single", "ao AdamW8bit", save=tmp_path / "a.ckpt")
    scripts.run(sys.executable, "-m", "stoke_lightning", "inspect", tmp_path / "a.ckpt")


class LoadsItsOwn(OneRankCounts):
    def configure_optimizers(self):
        reference = train_plainly(self.net, self.make_optimizer)
        (optimizer := super().configure_optimizers()).load_state_dict(reference.optimizer)
        return optimizer


@pytest.mark.parametrize("name", MAIN)
@pytest.mark.parametrize("strategy", ["stoke_fsdp", "stoke_oss_sddp"])
def test_whole_state_from_before_the_run_is_sharded(run, strategy, name):
    assert_matches(plain_loop(name, epochs=2), [state for state, _ in run(fit, strategy, name, model=LoadsItsOwn)])


def test_state_of_another_size_is_refused(tmp_path):
    fit("stoke_single", "bnb AdamW8bit", save=(path := tmp_path / "a.ckpt"))
    checkpoint = torch.load(path, weights_only=True)
    checkpoint["optimizer_states"][0]["state"][0] = checkpoint["optimizer_states"][0]["state"][1]
    torch.save(checkpoint, path)
    with pytest.raises(ValueError, match=r"'net.embedding.weight' is for 8960 elements.*16768"):
        fit("stoke_single", "bnb AdamW8bit", resume=path, epochs=2)


@pytest.mark.filterwarnings("ignore:OptimState8bit does not implement _stable_hash_for_caching")
def test_torchaos_compiled_step(run):
    make_optimizer = partial(make, "ao AdamW8bit")
    assert_matches(train_plainly(Net(128, (70,)), make_optimizer, parts=2), run(fit_compiled, "stoke_fsdp"))


def fit_compiled(strategy):
    make_trainer(strategy, max_epochs=1).fit(model := Model(Net(128, (70,)), partial(make, "ao AdamW8bit")))
    return snapshot(model.net)


class WithConvolution(Net):
    """Its embedding asks for 32-bit state, and its convolution is channels-last."""

    def __init__(self):
        super().__init__(128, ())
        self.embedding = bnb.nn.Embedding(*self.embedding.weight.shape)
        self.blocks.append(Convolution(128, 128, (1, 3), padding="same").to(memory_format=torch.channels_last))


class Convolution(nn.Conv2d):
    def forward(self, rows):
        return super().forward(rows.mT.unsqueeze(2)).squeeze(2).mT


def with_overrides(net):
    bnb.optim.GlobalOptimManager.get_instance().override_config(net.head.weight, "lr", 0.002)
    return bnb.optim.AdamW8bit(net.parameters(), lr=0.01, eps=1e-4)


def fit_with_overrides(strategy, precision=None):
    manager = bnb.optim.GlobalOptimManager.get_instance()
    try:
        if strategy is None:
            return train_plainly(WithConvolution(), with_overrides, parts=2)
        model, trainer = Model(WithConvolution(), with_overrides), make_trainer(strategy, precision, max_epochs=1)
        trainer.fit(model)
        state = trainer.optimizers[0].state.get(model.net.embedding.weight)
        assert not state or state["state1"].dtype == torch.float32
        return snapshot(model.net)
    finally:
        manager.initialize()


@pytest.mark.parametrize("strategy", ["stoke_oss", "stoke_oss_sddp", "stoke_fsdp"])
def test_a_parameters_own_settings_and_memory_format(run, strategy):
    assert_matches(fit_with_overrides(None), run(fit_with_overrides, strategy))


def test_a_parameters_own_settings_reach_its_master():
    fit_with_overrides("stoke_single", "stoke_apex_o2")


class Scheduled(OneRankCounts):
    def configure_optimizers(self):
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer := super().configure_optimizers(), 0.5)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


def fit_with_everything(strategy, name):
    return fit(strategy, name, "stoke_deepspeed_bf16", model=Scheduled, callbacks=[Sparsity(0.5)])[0]


@pytest.mark.parametrize("name", MAIN)
@pytest.mark.parametrize("strategy", ["stoke_fsdp", "stoke_deepspeed_zero2"])
def test_masters_schedulers_and_masks(run, strategy, name):
    alone = fit_with_everything("stoke_single", name)
    assert alone["blocks.0.up.weight"].count_nonzero() == 128 * 70 // 2
    assert_identical(alone, *run(fit_with_everything, strategy, name))
