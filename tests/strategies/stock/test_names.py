"""The names of Lightning's own strategies, with `stoke_` in front."""

import sys
from unittest.mock import patch

import pytest
import torch
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, FSDPStrategy, StrategyRegistry
from lightning.pytorch.trainer.connectors import accelerator_connector
from lightning.pytorch.utilities.exceptions import MisconfigurationException

import stoke_lightning as stoke
from stoke_lightning import registry
from tests.support import scripts
from tests.support.oracle import Recipe, train
from tests.support.runs.launch import SCRIPT
from tests.support.training import assert_matches, fit, make_trainer

STOCK = {
    name: entry
    for name, entry in StrategyRegistry.items()
    if getattr(entry["strategy"], "__module__", "").startswith("lightning.")
}
WITHOUT_MEANING = {
    "deepspeed_stage_3_offload_nvme": "Use 'stoke_deepspeed_stage_3_offload'",
    "single_xla": "Use 'stoke_xla' with devices=1",
    "single_tpu": "Use 'stoke_xla' with devices=1",
    "xla_debug": "Use 'stoke_xla', and set PT_XLA_DEBUG=1",
    "auto": "Use 'stoke_ddp'",
}


@pytest.mark.parametrize("name", sorted(STOCK.keys() - {*WITHOUT_MEANING, "xla"}))
def test_each_name_has_the_settings_that_lightning_registers(name):
    kind, settings = STOCK[name]["strategy"], STOCK[name]["init_params"]
    strategy = make_trainer(f"Stoke_{name}").strategy
    if kind is DDPStrategy:
        assert type(strategy) is stoke.StokeDDPStrategy
        assert strategy._start_method == settings["start_method"]
        assert strategy.find_unused_parameters is settings.get("find_unused_parameters")
    elif kind is DeepSpeedStrategy:
        zero = strategy.config["zero_optimization"]
        assert zero["stage"] == strategy.stage == settings.get("stage", 0)
        for setting, key in (("offload_optimizer", "offload_optimizer"), ("offload_parameters", "offload_param")):
            assert zero.get(key) == ({"device": "cpu"} if settings.get(setting) else None)
    elif kind is FSDPStrategy:
        assert (type(strategy), strategy.cpu_offload) == (stoke.StokeFSDPStrategy, settings.get("cpu_offload", False))
    else:
        assert (name, type(strategy)) == ("single_device", stoke.StokeSingleStrategy)


@pytest.mark.parametrize("name", WITHOUT_MEANING)
def test_a_name_without_meaning_says_what_to_use(name):
    assert name in (*STOCK, "auto")
    with pytest.raises(ValueError, match=f"'stoke_{name}' has no meaning here.*{WITHOUT_MEANING[name]}"):
        make_trainer(f"stoke_{name}")


def test_the_other_spellings_are_no_further_strategies():
    assert len(STOCK) > 20 and not registry.ALIASES.keys() & registry.STRATEGIES.keys()
    with pytest.raises(ValueError, match="Did you mean 'stoke_deepspeed_stage_2_offload'"):
        make_trainer("stoke_deepspeed_stage2_offload")
    with pytest.raises(ValueError, match="'stoke_deepspeed_zero2' cannot run with precision='64-true'"):
        make_trainer("stoke_deepspeed_stage_2", "64-true")


def test_the_page_accounts_for_every_name():
    page = (scripts.ROOT / "docs/from-lightning.md").read_text()
    stems = {name.partition("_find_unused")[0] for name in STOCK}
    assert {name for name in stems if f"`{name}`" not in page} == set()


@pytest.mark.parametrize(
    "name", ["stoke_ddp_find_unused_parameters_true", "stoke_fsdp_cpu_offload", "stoke_deepspeed_stage_3_offload"]
)
def test_they_train_as_one_process(run, name):
    assert_matches(train(Recipe()), run(fit, name))


def test_a_notebook_takes_the_names_that_fork():
    with patch.object(accelerator_connector, "_IS_INTERACTIVE", True):
        for name in ("stoke_ddp_notebook", "stoke_ddp_notebook_find_unused_parameters_true", "stoke_ddp_fork"):
            assert make_trainer(name, devices=2).strategy.launcher.is_interactive_compatible
        with pytest.raises(MisconfigurationException, match="not compatible with an interactive"):
            make_trainer("stoke_ddp_spawn", devices=2)


NOTEBOOK = """
import os, sys, torch
from lightning.pytorch.trainer.connectors.accelerator_connector import _IS_INTERACTIVE
from tests.support.oracle import snapshot
from tests.support.training import Model, make_trainer
assert _IS_INTERACTIVE
os.environ["TEST_RANKS"] = "2"
class InACell(Model):
    def setup(self, stage):
        os.environ["TEST_RANK"] = str(self.global_rank)
model = InACell()
make_trainer("stoke_ddp_notebook").fit(model)
make_trainer("stoke_ddp_notebook").validate(model)
torch.save(snapshot(model.net), sys.argv[1])
"""


@pytest.mark.all_variants_only
def test_an_interactive_session_trains_a_class_that_no_file_has(tmp_path):
    scripts.run(sys.executable, "-i", "-c", NOTEBOOK, tmp_path / "weights.pt")
    assert_matches(train(Recipe()), [torch.load(tmp_path / "weights.pt")])


@pytest.mark.all_variants_only
def test_the_name_that_spawns(tmp_path):
    scripts.run(sys.executable, SCRIPT, tmp_path, "stoke_ddp_spawn", "32-true", "{}")
    assert_matches(train(Recipe()), [torch.load(tmp_path / "weights.pt")])
