"""Checkpoints that Lightning's `deepspeed`, `fsdp` and `ModelParallelStrategy` wrote."""

import contextlib
import os
import pickle
import shutil
import sys
from dataclasses import replace
from unittest import mock

import fsspec
import pytest
import torch
from lightning.pytorch.callbacks import Callback, ModelCheckpoint
from lightning.pytorch.utilities.consolidate_checkpoint import _format_checkpoint, _load_distributed_checkpoint
from safetensors.torch import load_file

from _stoke_command import main
from stoke_lightning import folder_to_file
from stoke_lightning.callbacks import Checkpoint, KeepNCheckpoints, LoadCheckpointStates
from stoke_lightning.checkpoint.storage import reading
from stoke_lightning.checkpoint.storage.reading import open_checkpoint
from tests.support.oracle import FP32, Recipe, between, global_batches, loss_of
from tests.support.ranks import RankGroup
from tests.support.runs.checkpoints import PLUGINS, net_state
from tests.support.runs.foreign import ADAM, FIXTURES, FP16, FROZEN, KEPT, Case, Counts, OneGroup, resume, write
from tests.support.training import STRATEGIES, Model, assert_matches, make_trainer

EXACT = [name for name, case in KEPT.items() if not case.half]
FOLDERS = [name for name in EXACT if not name.endswith("-file")]
RANK_1 = "checkpoint/zero_pp_rank_1_mp_rank_00_optim_states.pt"


def kept(name):
    return FIXTURES / f"{name}.ckpt"


def copy_of(name, path):
    return shutil.copytree(kept(name), path)


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_resumes(case, path, precision=None, strategy="stoke_single", **arguments):
    assert_matches(case.reference(), [resume(strategy, precision, case.recipe, path, **arguments)], precision)


# Resuming


def resume_by_shards(*arguments):
    """Each rank reads only its part of every tensor, as it does of large ones."""
    with mock.patch.object(reading, "LARGE_BYTES", 0):
        return resume(*arguments)


@pytest.mark.pairwise("none")
@pytest.mark.parametrize("name", EXACT)
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_resumed_run_ends_as_the_unbroken_one(run, strategy, name):
    assert_matches(KEPT[name].reference(), run(resume_by_shards, strategy, None, KEPT[name].recipe, kept(name)))


@pytest.mark.all_variants_only
@pytest.mark.parametrize("name", EXACT)
def test_three_ranks_resume_what_two_saved(ranks, name):
    assert_matches(
        KEPT[name].reference(), ranks(3)(resume_by_shards, "stoke_fsdp", None, KEPT[name].recipe, kept(name))
    )


def test_half_precision_resumes_from_the_masters_and_the_loss_scale():
    case, path = KEPT["zero1-fp16"], kept("zero1-fp16")
    weights = net_state(open_checkpoint(path).content)
    for key in ("embedding.weight", "head.weight", "norm.bias"):
        assert weights[key].dtype == torch.float32 and not torch.equal(weights[key], weights[key].half().float())
    module = Model(ADAM, seed=5)
    trainer = make_trainer("stoke_single", "stoke_apex_o2", ADAM, callbacks=[Counts()])
    trainer.fit(module, ckpt_path=path)
    assert_matches(case.reference(), [module.net.state_dict()], "stoke_apex_o2")
    assert trainer.scaler.state_dict() == [{"scale": 512.0, "clean_steps": 6}]


@pytest.mark.parametrize("name", ["zero3", "fsdp"])
def test_validation_takes_the_weights(name):
    net = KEPT[name].net()
    net.load_state_dict(KEPT[name].reference().weights[2])
    (found,) = make_trainer("stoke_single", callbacks=[Counts()]).validate(
        Model(seed=5), ckpt_path=kept(name), verbose=False
    )
    assert found["val_loss"] == pytest.approx(loss_of(net, global_batches(1)[0]).item(), rel=1e-5)


@pytest.mark.parametrize("name", ["zero3", "fsdp"])
def test_a_remote_folder_is_found_and_resumed(name, tmp_path):
    store, folder = fsspec.filesystem("memory"), f"memory://{tmp_path.name}"
    for file, content in contents(kept(name)).items():
        store.pipe_file(f"{folder}/checkpoint_3.ckpt/{file}", content)
    try:
        assert_resumes(KEPT[name], None, callbacks=[Checkpoint(folder)], enable_checkpointing=True)
    finally:
        store.rm(folder, recursive=True)


@pytest.fixture(scope="module")
def writers():
    with contextlib.closing(RankGroup(2)) as two, contextlib.closing(RankGroup(3)) as three:
        yield {2: two, 3: three}


class HasScale(Callback):
    def on_train_start(self, trainer, module):
        assert trainer.scaler.state_dict() == [{"scale": 512.0, "clean_steps": 3}]


OFFLOAD = {"offload_optimizer": True}
WRITTEN = KEPT | {
    "zero0": Case("deepspeed", {"zero_optimization": False}),
    "zero1-sgd": Case("deepspeed", {"stage": 1}, recipe=Recipe(batches=4, accumulate=2, one_cycle=True)),
    "zero1-aligned": Case("deepspeed", {"stage": 1}, zero={"parameter_alignment": True}),
    "zero2-nadam": Case("deepspeed", {"stage": 2}, recipe=Recipe("NAdam", {"eps": 1e-3}, batches=3)),
    "zero2-offload": Case("deepspeed", {"stage": 2, **OFFLOAD}),
    "zero2-bf16": Case("deepspeed", {"stage": 2}, "bf16-true"),
    "zero3-frozen": Case("deepspeed", {"stage": 3}, recipe=FROZEN),
    "zero3-offload": Case("deepspeed", {"stage": 3, "offload_parameters": True, **OFFLOAD}),
    "zero3-fp16": Case("deepspeed", {"stage": 3, **FP16}, "16-true"),
    "fsdp-fp16": replace(KEPT["fsdp"], precision="16-mixed"),
    "fsdp-file-fp16": Case("fsdp", precision="16-mixed"),
    "fsdp-frozen": replace(KEPT["fsdp"], recipe=FROZEN),
    "fsdp-file-groups": Case("fsdp", recipe=FROZEN),
    "fsdp2": Case("parallel", recipe=FROZEN),
    "fsdp2-file-one-group": replace(KEPT["fsdp2-file"], recipe=OneGroup(batches=3)),
}


@pytest.mark.all_variants_only
@pytest.mark.parametrize(
    ("name", "size"), [(name, size) for name in WRITTEN for size in (2, 3) if (name, size) != ("tensor-parallel", 3)]
)
def test_what_the_installed_libraries_write_resumes(writers, name, size, tmp_path):
    case = WRITTEN[name]
    writers[size](write, case, tmp_path, "a.ckpt")
    precision = {torch.float16: "stoke_apex_o2", torch.bfloat16: "stoke_deepspeed_bf16"}.get(case.half)
    assert_resumes(case, tmp_path / "a.ckpt", precision, callbacks=[HasScale()] if case.half == torch.float16 else [])


# The order of a single file's optimizer state


def edited(name, path, edit):
    checkpoint = torch.load(kept(name))
    edit(checkpoint)
    torch.save(checkpoint, path)
    return path


def test_an_order_that_cannot_be_told_is_refused_until_it_is_named(tmp_path):
    def forget_the_wrappers(checkpoint):  # as a hook does that filters the weights
        checkpoint["state_dict"] = dict(checkpoint["state_dict"])

    def name_them(checkpoint):
        forget_the_wrappers(checkpoint)
        checkpoint["stoke"] = {"version": 2, "optimizer_parameters": [[name for name, _ in Model().named_parameters()]]}

    with pytest.raises(ValueError, match="does not show whether its optimizer's state is in the order"):
        assert_resumes(KEPT["fsdp-file"], edited("fsdp-file", tmp_path / "a.ckpt", forget_the_wrappers))
    assert_resumes(KEPT["fsdp-file"], edited("fsdp-file", tmp_path / "b.ckpt", name_them))


@pytest.mark.parametrize("container", [lambda weights: weights, dict], ids=["as saved", "rebuilt by a hook"])
def test_a_file_of_one_process_stays_in_the_optimizers_order(container, tmp_path):
    case = KEPT["fsdp-file"]
    trainer = make_trainer("auto", recipe=case.recipe, max_epochs=1, callbacks=[Counts()])
    trainer.fit(Model(case.recipe))
    trainer.save_checkpoint(path := tmp_path / "a.ckpt")
    checkpoint = torch.load(path)
    torch.save(checkpoint | {"state_dict": container(checkpoint["state_dict"])}, path)
    assert_resumes(case, path)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_file_that_lightning_has_consolidated_resumes(tmp_path):
    torch.save(_format_checkpoint(_load_distributed_checkpoint(kept("fsdp"))), tmp_path / "a.ckpt")
    assert_resumes(KEPT["fsdp"], tmp_path / "a.ckpt")


# The commands


@pytest.mark.parametrize("name", FOLDERS)
def test_convert_writes_the_oracles_state_without_deepspeed(name, tmp_path, monkeypatch):
    for module in ["deepspeed", *(module for module in sys.modules if module.startswith("deepspeed."))]:
        monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.setattr(reading, "LARGE_BYTES", 0)  # so that every tensor is deferred, as large ones are
    case, source = KEPT[name], copy_of(name, tmp_path / "source.ckpt")
    for trust in ("true", "false"):
        assert main(["convert", str(source), str(tmp_path / "a.ckpt"), "--weights_only", trust]) == 0
    assert contents(source) == contents(kept(name))
    saved, reference = torch.load(tmp_path / "a.ckpt", weights_only=True), case.reference()
    weights = net_state(saved)
    assert between(reference.start, reference.weights[2]).error({key: weights[key] for key in reference.end}) < FP32
    assert {float(entry["step"]) for entry in saved["optimizer_states"][0]["state"].values()} == {3}
    # The frozen weight, which ZeRO does not list, leaves the training as it is.
    assert_matches(reference, [resume("auto", None, ADAM, tmp_path / "a.ckpt")])


def test_inspect_and_export_take_a_zero_folder(tmp_path, capsys):
    assert main(["inspect", str(kept("zero3"))]) == 0
    assert "a ZeRO folder of 2 ranks" in capsys.readouterr().out
    assert main(["export", str(kept("zero3")), str(tmp_path / "a.safetensors"), "--prefix", "net"]) == 0
    weights, reference = load_file(tmp_path / "a.safetensors"), KEPT["zero3"].reference()
    assert between(reference.start, reference.weights[2]).error({key: weights[key] for key in reference.end}) < FP32


def test_convert_does_not_write_over_a_part_of_its_source(tmp_path):
    source = copy_of("fsdp", tmp_path / "a.ckpt")
    for target in (source, source / "meta.pt"):
        assert main(["convert", str(source), str(target)]) == 2
    assert contents(source) == contents(kept("fsdp"))


@pytest.mark.parametrize("source", ["fsdp-file.ckpt", "zero2.ckpt/checkpoint/mp_rank_00_model_states.pt"])
def test_convert_does_not_pass_a_copy_off_as_converted(source, tmp_path, capsys):
    assert main(["convert", str(FIXTURES / source), str(tmp_path / "a.ckpt")]) == 2
    assert "is a file, and convert takes a folder" in capsys.readouterr().err and not os.listdir(tmp_path)


# What is refused


def cut_off(path):
    path.write_bytes(path.read_bytes()[:-100])


def flip_a_bias(folder):
    bias = open_checkpoint(folder).content["state_dict"]["net.head.bias"][:1].numpy().tobytes()
    for name, content in contents(folder).items():
        if bias in content:
            (folder / name).write_bytes(content.replace(bias, bytes([bias[0] ^ 1]) + bias[1:]))


class Evil:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def rewrite(path, edit):
    saved = torch.load(path, weights_only=False)
    edit(saved)
    torch.save(saved, path)


def base_state(saved):
    return saved["optimizer_state_dict"]["base_optimizer_state"]["state"][0]


@pytest.mark.parametrize(
    ("name", "spoil", "cause"),
    [
        ("zero2", lambda path: (path / RANK_1).unlink(), "rank_1_mp_rank_00_optim_states.pt is missing"),
        ("zero2", lambda path: cut_off(path / RANK_1), "rank_1_mp_rank_00_optim_states.pt, it is truncated"),
        ("zero2", flip_a_bias, "states.pt, .* is damaged: its checksum"),
        ("zero2", lambda path: shutil.copy(kept("zero3") / RANK_1, path / RANK_1), "layout is not known"),
        ("zero2", lambda path: rewrite(path / RANK_1, lambda s: base_state(s)["step"].add_(1)), "different saves"),
        ("zero3", lambda path: next(path.glob("*/*rank_1*model*")).unlink(), "rank_1.*model_states.pt is missing"),
        ("zero2", lambda path: (path / "checkpoint/layer_0_expert_0_mp_rank_00_model_states.pt").touch(), "experts"),
        ("zero2", lambda path: (path / "checkpoint/layer_01-model_00-model_states.pt").touch(), "pipeline"),
        ("zero2", lambda path: (path / "checkpoint/mp_rank_01_model_states.pt").touch(), "tensor parallelism"),
        ("zero3", lambda path: (path / "checkpoint/offloaded_tensors").mkdir(), "NVMe"),
        ("fsdp", lambda path: (path / "__1_0.distcp").unlink(), "__1_0.distcp is missing"),
        ("fsdp", lambda path: cut_off(path / "__1_0.distcp"), "__1_0.distcp is truncated"),
        ("fsdp", flip_a_bias, "net.head.bias in __0_0.distcp is damaged"),
        ("fsdp", lambda path: (path / "meta.pt").unlink(), "meta.pt is missing"),
        ("fsdp", lambda path: (path / ".metadata").unlink(), "without a .metadata"),
        ("fsdp", lambda path: (path / ".metadata").write_bytes(pickle.dumps(Evil(path / "ran"))), "it names"),
    ],
)
def test_a_damaged_or_unknown_folder_is_named_with_the_cause(name, spoil, cause, tmp_path):
    spoil(path := copy_of(name, tmp_path / "bad.ckpt"))
    with pytest.raises(ValueError, match=f"bad.ckpt is .*{cause}"):
        folder_to_file(path, tmp_path / "a.ckpt")
    assert os.listdir(tmp_path) == ["bad.ckpt"] and not (path / "ran").exists()


@pytest.mark.parametrize(("name", "file"), [("zero2", "checkpoint/mp_rank_00_model_states.pt"), ("fsdp", "meta.pt")])
def test_a_pickled_object_runs_only_if_the_user_opts_out(name, file, tmp_path):
    path = copy_of(name, tmp_path / "a.ckpt")
    rewrite(path / file, lambda saved: saved.update(extra=Evil(tmp_path / "ran")))
    with pytest.raises(pickle.UnpicklingError, match="more than plain data"):
        open_checkpoint(path)
    assert not (tmp_path / "ran").exists()
    open_checkpoint(path, weights_only=False)
    assert (tmp_path / "ran").exists()


def test_state_that_is_not_elementwise_is_refused_and_the_weights_still_load(tmp_path):
    path = copy_of("zero2", tmp_path / "a.ckpt")
    for file in path.glob("*/*optim_states.pt"):
        rewrite(file, lambda saved: base_state(saved).update(absmax=torch.ones(3)))
    for refused in (lambda: resume("stoke_single", None, FROZEN, path), lambda: folder_to_file(path, tmp_path / "b")):
        with pytest.raises(ValueError, match="cannot be mapped to the parameters: its entry 'absmax'"):
            refused()
    module, reference = Model(FROZEN, seed=5), KEPT["zero2"].reference()
    make_trainer("stoke_single", max_epochs=0, callbacks=[LoadCheckpointStates("model")]).fit(module, ckpt_path=path)
    assert between(reference.start, reference.weights[2]).error(module.net.state_dict()) < FP32


# Saving beside them


@pytest.mark.parametrize("name", ["zero2", "fsdp"])
def test_auto_resume_passes_over_a_damaged_folder_and_pruning_keeps_both(name, tmp_path):
    whole, damaged = (copy_of(name, tmp_path / f"checkpoint_{step}.ckpt") for step in (3, 4))
    flip_a_bias(damaged)
    before = contents(damaged)
    callbacks = [Checkpoint(tmp_path, every_n_steps=1), KeepNCheckpoints(1)]
    with pytest.warns(UserWarning, match="checkpoint_4.ckpt is not a whole checkpoint"):
        assert_resumes(KEPT[name], None, callbacks=callbacks, enable_checkpointing=True)
    assert sorted(os.listdir(tmp_path)) == [f"checkpoint_{step}.ckpt" for step in (3, 4, 6)]
    assert contents(whole) == contents(kept(name)) and contents(damaged) == before


@pytest.mark.parametrize("plugin", ["file", "folder"])
@pytest.mark.parametrize("name", ["zero2", "fsdp"])
def test_a_save_under_its_name_keeps_the_folder(name, plugin, tmp_path):
    path = copy_of(name, tmp_path / "last.ckpt")
    saver = ModelCheckpoint(tmp_path, save_last=True, enable_version_counter=False)
    with pytest.warns(UserWarning, match="kept as .*last.ckpt.original"):
        assert_resumes(KEPT[name], path, callbacks=[saver], enable_checkpointing=True, plugins=[PLUGINS[plugin]()])
    assert contents(tmp_path / "last.ckpt.original") == contents(kept(name))
    assert open_checkpoint(path).content["global_step"] == 6
