"""Checkpoints that leave out the frozen base."""

import zlib

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import WeightAveraging
from lightning.pytorch.plugins import AsyncCheckpointIO

from stoke_lightning import StokeCheckpointIO, export_safetensors
from stoke_lightning.callbacks import LoadCheckpointStates
from stoke_lightning.checkpoint.storage.reading import open_checkpoint
from tests.support.oracle import FP32, Recipe, between, snapshot
from tests.support.runs import own_loop
from tests.support.runs.checkpoints import FIXTURES
from tests.support.training import STRATEGIES, Model, assert_identical, make_trainer

RECIPE = Recipe("AdamW", batches=2, batchnorm=True)
BASE = ["net.embedding.weight", "net.head.weight", "net.hidden.0.bias"]


class Partly(Model):
    """Besides `BASE`, it has a frozen weight that it edits, and one that it freezes after a step."""

    def __init__(self, seed=0):
        super().__init__(RECIPE, seed)
        self.net.embedding.requires_grad_(False)
        self.net.hidden[0].weight.requires_grad_(False)

    def on_train_batch_start(self, batch, index):
        self.net.features.requires_grad_(self.global_step == 0)
        if self.global_step == 1:
            self.net.hidden[0].weight.data[-1, -1] += 0.25  # in the last rank's shard


def fit(strategy, precision=None, save=None, resume=None, module=None, kind="file", **arguments):
    module = module or Partly()
    trainer = make_trainer(
        strategy, precision, RECIPE, plugins=[StokeCheckpointIO(kind, trainable_only=True)], **arguments
    )
    module.on_train_epoch_end = lambda: save and trainer.current_epoch == 0 and trainer.save_checkpoint(save)
    trainer.fit(module, ckpt_path=resume)
    return snapshot(module.net)


def assert_leaves_out(path, keys):
    saved, built = open_checkpoint(path).content, Partly().state_dict()
    assert saved["stoke"]["version"] == 3 and sorted(saved["stoke"]["base"]) == keys
    assert sorted([*saved["state_dict"], *keys]) == sorted(built)
    for key, entry in saved["stoke"]["base"].items():
        assert entry["crc32"][0] == zlib.crc32(built[key].numpy())


@pytest.mark.pairwise("none")
@pytest.mark.parametrize("kind", ["file", "folder"])
@pytest.mark.parametrize("precision", [None, "stoke_deepspeed_bf16", "bf16-true"])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_resume_is_exact(run, strategy, precision, kind, tmp_path):
    first, second = tmp_path / "a.ckpt", tmp_path / "b.ckpt"
    straight = run(fit, strategy, precision, save=first, kind=kind)
    assert_leaves_out(first, BASE)
    assert_identical(*straight, *run(fit, strategy, precision, resume=first))
    # What was changed stays in the checkpoints of a resumed run, whatever its precision and world size.
    trainer = make_trainer("stoke_single", plugins=[StokeCheckpointIO(trainable_only=True)])
    trainer.validate(Partly(), ckpt_path=first, verbose=False)
    trainer.save_checkpoint(second, weights_only=True)
    assert_leaves_out(second, BASE)


def test_a_stored_file_of_format_3_resumes():
    assert_leaves_out(FIXTURES / "version3.ckpt", BASE)
    unbroken = between(snapshot(Partly().net), fit("stoke_single"))
    # Another seed would change the base, so the weights that train are cleared instead.
    (module := Partly()).net.hidden[2].weight.data.zero_()
    assert unbroken.error(fit("stoke_single", resume=FIXTURES / "version3.ckpt", module=module)) < FP32


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    fit("stoke_single", save=(path := tmp_path_factory.mktemp("saved") / "a.ckpt"))
    return path


def test_a_weight_that_an_earlier_trainer_has_trained_is_kept(tmp_path):
    fit("stoke_single", module=(module := Partly()))
    module.on_train_batch_start = lambda *_: None
    fit("stoke_single", module=module, save=tmp_path / "a.ckpt")
    assert_leaves_out(tmp_path / "a.ckpt", BASE)


def test_a_weight_that_a_hook_edits_in_the_checkpoint_is_kept(tmp_path):
    module = Partly()
    module.on_save_checkpoint = lambda saved: saved["state_dict"].update({BASE[2]: torch.ones(17)})
    fit("stoke_single", module=module, save=tmp_path / "a.ckpt")
    assert_leaves_out(tmp_path / "a.ckpt", BASE[:2])


def test_a_base_that_came_from_a_checkpoint_is_kept_with_a_warning(tmp_path):
    trainer = make_trainer("stoke_single", recipe=RECIPE, max_steps=1)
    trainer.fit(Partly(seed=1))
    trainer.save_checkpoint(tmp_path / "whole.ckpt")
    with pytest.warns(UserWarning, match="leaves nothing out"):
        fit("stoke_single", None, tmp_path / "a.ckpt", tmp_path / "whole.ckpt", callbacks=[LoadCheckpointStates()])
    for saved in map(torch.load, (tmp_path / "whole.ckpt", tmp_path / "a.ckpt")):
        assert saved["stoke"]["version"] == 2 and set(BASE) < set(saved["state_dict"])


def nudged(net):
    net.hidden[0].bias.data[3].nextafter_(torch.tensor(9.0))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (nudged, "'net.hidden.0.bias' has other values. 1 of the 3"),
        (lambda net: net.embedding.half(), "other values. It is torch.float16, and was torch.float32. 2 of the 3"),
        (lambda net: setattr(net.hidden[0], "bias", None), "'net.hidden.0.bias' is not in the module"),
        (lambda net: setattr(net, "embedding", torch.nn.Embedding(12, 13)), r"shape \[12, 13\], and had \[11, 13\]"),
    ],
)
def test_another_base_is_named(path, change, cause):
    change((module := Partly()).net)
    with pytest.raises(ValueError, match=f"a.ckpt does not fit this run.* another base.*{cause}"):
        fit("stoke_single", module=module, resume=path)


def resume_on_another_base(strategy, path):
    with pytest.raises((ValueError, RuntimeError), match="another base"):
        fit(strategy, module=Partly(seed=1), resume=path)


def test_every_rank_learns_of_another_base(run, path):
    run(resume_on_another_base, "stoke_fsdp", path)


def test_load_from_checkpoint_checks_the_base_and_the_other_keys(path, tmp_path):
    saved = torch.load(path)
    assert_identical(Partly().state_dict() | saved["state_dict"], dict(Partly.load_from_checkpoint(path).state_dict()))
    with pytest.raises(ValueError, match="another base"):
        Partly.load_from_checkpoint(path, seed=1)
    with pytest.warns(UserWarning, match="another base"):
        Partly.load_from_checkpoint(path, seed=1, strict=False)
    del saved["state_dict"]["net.shift"]
    torch.save(saved, tmp_path / "b.ckpt")
    with pytest.raises(RuntimeError, match=r'Missing key\(s\) in state_dict: "net.shift"\.'):
        Partly.load_from_checkpoint(tmp_path / "b.ckpt")


def load_while_sharded(path):
    with own_loop.make("fsdp", "apex_O2", net=Partly()) as stoke:
        stoke.load(str(path.parent), path.name)
    with own_loop.make("fsdp", net=Partly(seed=1)) as other, pytest.raises(ValueError, match="another base"):
        other.load(str(path.parent), path.name)
    return snapshot(stoke.model_access)


def test_a_sharded_module_checks_its_shards(ranks, path, tmp_path):
    saved = torch.load(path) | {"optimizer_states": []}
    torch.save(saved, tmp_path / "b.ckpt")
    expected = dict(Partly().state_dict() | saved["state_dict"])
    assert_identical(expected, *ranks(2)(load_while_sharded, tmp_path / "b.ckpt"))


def test_a_part_of_the_weights_is_not_exported_as_all(path, tmp_path):
    with pytest.raises(ValueError, match=r"holds only what trains, and lacks net\.embedding\.weight"):
        export_safetensors(path, tmp_path / "a", prefix="net")
    export_safetensors(path, tmp_path / "a", prefix="net.features")


def save_in_the_background(strategy, path):
    trainer = make_trainer(strategy, recipe=RECIPE, plugins=[AsyncCheckpointIO(StokeCheckpointIO(trainable_only=True))])
    module = Partly()
    module.on_train_end = lambda: trainer.save_checkpoint(path)
    trainer.fit(module)


def test_within_lightnings_asynchronous_plugin(run, tmp_path):
    run(save_in_the_background, "stoke_fsdp", tmp_path / "a.ckpt")
    assert_leaves_out(tmp_path / "a.ckpt", BASE)


def test_where_it_could_not_take_effect_it_is_refused():
    with pytest.raises(ValueError, match="trainable_only=True cannot run under SingleDeviceStrategy"):
        L.Trainer(accelerator="cpu", plugins=[StokeCheckpointIO(trainable_only=True)])
    with pytest.raises(ValueError, match=r"WeightAveraging .* cannot resume from trainable_only=True"):
        fit("stoke_single", callbacks=[WeightAveraging()])
