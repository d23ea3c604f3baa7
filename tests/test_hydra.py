"""Hydra's `instantiate` with our classes, and OmegaConf's containers in settings and hyperparameters."""

import enum
import json
import pickle
import sys
from argparse import Namespace
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import pytest
import torch
import yaml
from hydra.utils import instantiate
from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue

import stoke_lightning as stoke
from stoke_lightning import callbacks
from stoke_lightning.checkpoint.storage.reading import open_checkpoint
from tests.support.oracle import Recipe, snapshot, train
from tests.support.ranks import world_size
from tests.support.snippets import snippets
from tests.support.training import Model, assert_identical, assert_matches, make_trainer


def fit_from_the_page(_, folder):
    config = OmegaConf.create(snippets("docs/configuration.md", "yaml")[1])
    quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"), False)
    trainer = instantiate(
        config.trainer, accelerator="cpu", devices=world_size(), max_epochs=2, use_distributed_sampler=False, **quiet
    )
    trainer.fit(model := Model())
    trainer.save_checkpoint(folder / "a.ckpt")
    return snapshot(model.net), trainer.strategy.units, type(trainer.callbacks[0])


def test_the_trainer_of_the_page(run, tmp_path):
    states, units, kinds = zip(*run(fit_from_the_page, "stoke_fsdp", tmp_path), strict=True)
    assert_matches(train(Recipe()), states, "stoke_bf16")
    assert (units[0], kinds[0], (tmp_path / "a.ckpt").is_dir()) == (["Linear"], callbacks.ComputeNorm, True)


def state_of(value):
    if isinstance(value, (list, tuple)):
        return [state_of(item) for item in value]
    if isinstance(value, dict):
        return {key: state_of(item) for key, item in value.items()}
    if type(value).__module__.startswith("stoke_lightning.") and hasattr(value, "__dict__"):
        return state_of(vars(value))
    return value if isinstance(value, (str, int, float, set, torch.dtype)) else type(value)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("StokeFSDPStrategy", "{units: [Linear], device_mesh: [1, 2], mixed_precision: {param_dtype: bfloat16}}"),
        ("StokeDDPStrategy", "{ddp_kwargs: {init_sync: false}}"),
        ("StokeDeepSpeedStrategy", "{config: {optimizer: {type: Adam, params: {betas: [0.5, 0.6]}}}}"),
        ("StokePipeStrategy", "{balance: [1, 2]}"),
        ("StokeApexPrecision", "{opt_level: O2, loss_scale: 8}"),
        ("StokeCheckpointIO", "{format: folder}"),
        ("callbacks.SyncedLoss", "{names: [a, b], ranks: [0, 1]}"),
        ("callbacks.LoadCheckpointStates", "{states: [model, optimizer]}"),
        ("callbacks.CheckpointExtras", "{extras: {nested: {values: [1, 2]}}}"),
        ("callbacks.Sparsity", "{sparsity: 0.5, params: ['*.weight']}"),
    ],
)
def test_instantiate_makes_what_plain_values_make(name, settings):
    cls = getattr(callbacks if "." in name else stoke, name.rpartition(".")[2])
    made = instantiate(OmegaConf.create(settings), _target_=f"stoke_lightning.{name}")
    assert state_of(made) == state_of(cls(**yaml.safe_load(settings)))


def test_containers_anywhere_in_a_setting_are_resolved():
    config = OmegaConf.create({"stage": 2, "zero": {"stage": "${stage}"}, "units": ["???"], "plain": ["*.bias"]})
    assert stoke.StokeDeepSpeedStrategy(config={"zero_optimization": config.zero}).stage == 2
    assert [len(group["params"]) for group in stoke.group_optimizer_params(Model(), config.plain, 0.1)] == [5, 4]
    with pytest.raises(MissingMandatoryValue, match=r"units\[0\]"):
        stoke.StokeFSDPStrategy(units=config.units)
    extras = {"read": "at each save"}
    assert callbacks.CheckpointExtras(extras).extras is extras


def test_objects_that_hydra_makes_within_a_setting():
    text = """
    _target_: stoke_lightning.StokeFSDPStrategy
    cpu_offload: {_target_: torch.distributed.fsdp.CPUOffload, offload_params: true}
    auto_wrap_policy: [{_target_: hydra.utils.get_class, path: torch.nn.Linear}]
    """
    strategy, layers = instantiate(OmegaConf.create(text)), torch.nn.Sequential(torch.nn.Linear(1, 1))
    assert strategy.cpu_offload and strategy.units.select(layers, callable) == [layers[0]]


class HoldsConfigs(Model):
    def __init__(self, config, sizes=None, seed=0):
        super().__init__(seed=seed)
        self.save_hyperparameters(ignore="seed")


class IsConfigured(Model):
    def __init__(self, config, seed=0):
        super().__init__(seed=seed)
        self.save_hyperparameters(config)


@dataclass
class Structured:
    rate: float = 0.5
    sizes: list[int] = field(default_factory=lambda: [1, 2])
    folder: Path = Path("data")


def a_config():
    whole = {"width": 3, "model": {"inner": {"width": "${width}", "name": "w${.width}"}, "later": "???"}}
    return OmegaConf.create(whole | {"unrelated": "${oc.env:HOME}"})


def save(model, path, strategy="stoke_single", **arguments):
    trainer = make_trainer(strategy, max_epochs=1, **arguments)
    trainer.fit(model)
    trainer.save_checkpoint(path)
    return path


def resume(strategy, path, format):
    save(HoldsConfigs(a_config().model, ListConfig([1])), path, strategy, plugins=[stoke.StokeCheckpointIO(format)])
    model = HoldsConfigs(a_config().model, seed=1)
    make_trainer(strategy).fit(model, ckpt_path=path)
    return snapshot(model.net)


@pytest.mark.parametrize(("name", "format"), [("stoke_single", "file"), ("stoke_fsdp", "folder")])
def test_a_run_resumes_with_the_default_weights_only(run, tmp_path, name, format):
    assert_matches(train(Recipe()), run(resume, name, tmp_path / "a.ckpt", format))
    if format == "folder":
        stoke.folder_to_file(tmp_path / "a.ckpt", tmp_path / "b.ckpt")
        assert HoldsConfigs.load_from_checkpoint(tmp_path / "b.ckpt").hparams.config.inner.width == 3


def test_load_from_checkpoint_gives_the_containers_back(tmp_path):
    path = save(model := HoldsConfigs(a_config().model, [OmegaConf.structured(Structured)]), tmp_path / "a.ckpt")
    with path.open("rb") as stream:
        loaded = [HoldsConfigs.load_from_checkpoint(source, seed=1) for source in (path, stream)]
    for again in loaded:
        assert_identical(snapshot(model), snapshot(again))
        assert type(again.hparams.config) is type(again.hparams.sizes[0]) is DictConfig
        assert OmegaConf.to_container(again.hparams.config) == {"inner": {"width": 3, "name": "w3"}, "later": "???"}
        assert OmegaConf.to_container(again.hparams.sizes[0]) == vars(Structured())
    # The file is as Lightning writes it, for a process that does not import this package.
    assert OmegaConf.get_type(torch.load(path, weights_only=False)["hyper_parameters"]["sizes"][0]) is Structured
    with pytest.raises(pickle.UnpicklingError):
        torch.load(path)


def test_hyperparameters_that_are_one_config(tmp_path):
    path = save(IsConfigured(a_config().model.inner), tmp_path / "a.ckpt")
    loaded = IsConfigured.load_from_checkpoint(path, name="other")
    assert (type(loaded.hparams), loaded.hparams) == (DictConfig, {"width": 3, "name": "other"})


class Mode(enum.Enum):
    FAST = 1


def test_a_load_calls_no_resolver(tmp_path):
    calls = []
    OmegaConf.register_new_resolver("note", lambda *words: calls.append(words) or 7, use_cache=True)
    try:
        values = {"direct": "${note:a}", "through": "${direct}", "escaped": r"\${note:b}", "mode": Mode.FAST}
        config = OmegaConf.create(values | {"sign": "$", "joined": "${sign}{note:c}"})
        assert config.direct == 7
        path = save(HoldsConfigs(config), tmp_path / "a.ckpt")
        calls.clear()
        with pytest.warns(UserWarning, match="values direct, through, escaped, mode, joined call a resolver"):
            loaded = HoldsConfigs.load_from_checkpoint(path).hparams.config
        assert (OmegaConf.missing_keys(loaded), loaded.sign, calls) == ({*values, "joined"}, "$", [])
        assert HoldsConfigs.load_from_checkpoint(path, weights_only=False).hparams.config.through == 7
    finally:
        OmegaConf.clear_resolver("note")


@pytest.mark.parametrize("other", [Namespace(), (defaultdict(int),), Mode], ids=["object", "defaultdict", "class"])
def test_other_objects_are_still_refused(tmp_path, other):
    path = save(HoldsConfigs(a_config().model, other), tmp_path / "a.ckpt", limit_train_batches=1)
    with pytest.raises(
        pickle.UnpicklingError, match=r"pass weights_only=False. GLOBAL \S+(Namespace|defaultdict|Mode)"
    ):
        make_trainer("stoke_single").fit(Model(), ckpt_path=path)
    with pytest.raises(pickle.UnpicklingError):
        HoldsConfigs.load_from_checkpoint(path)


def test_lightnings_own_file_resumes_and_its_load_is_left_alone(tmp_path):
    path = save(HoldsConfigs(a_config().model), tmp_path / "a.ckpt", "auto")
    make_trainer("stoke_single").fit(model := Model(seed=1), ckpt_path=path)
    assert_matches(train(Recipe()), [snapshot(model.net)])
    with pytest.raises(pickle.UnpicklingError, match="DictConfig"):
        HoldsConfigs.load_from_checkpoint(path)


def test_without_omegaconf_the_values_are_plain(tmp_path, monkeypatch):
    path = save(IsConfigured(OmegaConf.create({"sizes": [1, 2]})), tmp_path / "a.ckpt", limit_train_batches=1)
    monkeypatch.setitem(sys.modules, "omegaconf", None)  # how Python marks a module as absent
    values = open_checkpoint(path).content["hyper_parameters"]
    assert (type(values), values) == (dict, {"sizes": [1, 2]})


def test_a_runs_folder_records_them_as_they_are_written(tmp_path):
    folder = callbacks.ArtifactDirCallback(tmp_path)
    make_trainer("stoke_single", max_steps=1, callbacks=[folder]).fit(HoldsConfigs(a_config(), ListConfig([1, 2])))
    hparams = json.loads((folder.path / "settings.json").read_text())["hparams"]
    assert (hparams["sizes"], hparams["config"]["unrelated"]) == ([1, 2], "${oc.env:HOME}")
