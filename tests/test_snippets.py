"""The snippets of the manual, each in a setting that makes it run. The pages for those who move here have their own."""

import json
import os
import re

import lightning as L
import pytest
import torch
import yaml
from jsonargparse import ArgumentParser
from safetensors.torch import load_file
from torch.utils.data import DataLoader

import stoke_lightning
from stoke_lightning import callbacks, data
from tests.support.oracle import Recipe, snapshot, train
from tests.support.scripts import ROOT
from tests.support.snippets import run_page, snippets
from tests.support.training import Model, assert_matches, make_trainer

MODULES = stoke_lightning, callbacks, data
PAGES = ["README.md", "CONTRIBUTING.md", *(f"docs/{path.name}" for path in sorted((ROOT / "docs").glob("*.md")))]


def run_blocks(page, *numbers, **given):
    """With all public names at hand, and a Trainer that stops soon and quietly."""

    def trainer(**arguments):
        return L.Trainer(**{"accelerator": "cpu", "max_epochs": 2, "enable_progress_bar": False, **arguments})

    names = {name: getattr(module, name) for module in MODULES for name in module.__all__}
    names |= {"L": type("L", (), {"Trainer": staticmethod(trainer)}), "Trainer": trainer, "torch": torch}
    names |= {"stoke_lightning": stoke_lightning, "DataLoader": DataLoader, **given}
    for number in numbers:
        exec(snippets(page)[number], names)
    return names


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def the_two_strings(folder):

    os.chdir(folder)
    model = Model(Recipe(batches=2))
    with stoke_lightning._lightning.overriding_class(Model, on_fit_start=settle_and_stop):
        run_page("README.md", model=model)
    os.chdir(ROOT)
    return snapshot(model.net)


def settle_and_stop(module):
    module.trainer.fit_loop.max_epochs = 2
    module.trainer.scaler.load_state_dict([{"scale": 1024.0, "clean_steps": 0}])
    module.trainer._accelerator_connector.use_distributed_sampler = False


def test_the_readme(ranks, tmp_path):
    assert_matches(train(Recipe(batches=2)), ranks(2)(the_two_strings, tmp_path), "stoke_apex")


def test_callbacks_and_checkpoints(tmp_path):
    page, model, average = "docs/callbacks.md", Model(), callbacks.WeightEMA()
    assert run_blocks(page, 0)["trainer"].strategy.strategy_name == "stoke_oss"
    plugins = [stoke_lightning.StokeCheckpointIO("folder")]
    trainer = make_trainer("stoke_single", callbacks=[average, callbacks.CheckpointExtras({"a": 1})], plugins=plugins)
    model.model = torch.nn.Identity()
    model.model.net = model.net
    trainer.fit(model)
    trainer.save_checkpoint("step_900.ckpt")
    run_blocks("docs/checkpoints.md", 0, 1)
    (tmp_path / "single.ckpt").rename("last.ckpt")
    assert run_blocks(page, 1, 2, 3, model=model, weight_ema=average)["extras"].loaded == {"a": 1}
    assert torch.equal(load_file("out/model.safetensors")["net.head.bias"], torch.load("averaged.pt")["net.head.bias"])
    assert [path.name for path in (tmp_path / "runs/a").iterdir()] == ["checkpoint_12.ckpt"]


def test_data():
    texts = [[1] * length for length in range(1, 257)]
    given = {"texts": texts, "dataset": texts, "samples": texts, "stream": range(64), "pad": len}
    assert list(run_blocks("docs/data.md", 0, 1, **given)["loader"]) == [32] * 8
    names = run_blocks("docs/data.md", 2, 3, **given)
    assert sorted(names["loader"].dataset) == list(range(64))
    groups = names["configure_optimizers"](Model()).param_groups
    assert [(len(group["params"]), group["weight_decay"]) for group in groups] == [(4, 0.1), (5, 0)]


def test_watching_sparsity_and_hooks():
    watching = run_blocks("docs/watching.md", 0)["trainer"].callbacks[:3]
    names = run_blocks("docs/hooks.md", 0, 1) | run_blocks("docs/sparsity.md", 1)
    assert isinstance(names["new_tokens"], callbacks.SelectiveGrad)
    sparsity, logger = run_blocks("docs/sparsity.md", 0)["trainer"].callbacks[:2]
    counter, model = names["CountsSkips"](), Model(Recipe(batches=7))
    make_trainer("stoke_single", callbacks=[*watching, sparsity, logger, counter], log_every_n_steps=7).fit(model)
    assert (counter.skips, logger.values["sparsity/target"]) == (0, pytest.approx(0.9))
    assert "net.hidden.0/mean" in watching[2].values
    assert int(names["new_tokens"].mask("", torch.zeros(32002, 1)).sum()) == 2


def test_profiling(tmp_path):
    for name, samples in (("first", 2), ("resumed", 6)):
        callbacks.PerfData(total_samples=samples, total_time=1).save(f"{name}.json")
    assert run_blocks("docs/profiling.md", 0, 1)["both"].samples_per_sec == 4
    assert (tmp_path / "both.json").exists()


def with_the_hooks_of_the_page(strategy, folder):
    os.chdir(folder)
    clips, exports = (run_blocks("docs/your-code.md", number) for number in range(2))
    hooks = {name: clips[name] for name in ("on_before_optimizer_step", "on_train_epoch_end")}
    model, saved = type("Hooked", (Model,), {**hooks, "on_train_end": exports["on_train_epoch_end"]})(), []
    model.model = type("Exports", (), {"save_pretrained": staticmethod(saved.append)})
    (trainer := make_trainer(strategy)).fit(model)
    os.chdir(ROOT)
    assert saved == ["out"] * trainer.is_global_zero and trainer.callback_metrics["grad_norm"] > 0
    return snapshot(model.net)


def test_hooks_of_a_module(ranks, tmp_path):
    assert_matches(train(Recipe(clip=0.5)), states := ranks(2)(with_the_hooks_of_the_page, "stoke_fsdp", tmp_path))
    assert torch.equal(torch.load("weights.pt")["net.head.weight"], states[0]["head.weight"])


def test_the_weight_of_a_language_models_loss():
    step = run_blocks("docs/promise.md", 0)["training_step"]
    module = type("Module", (), {"model": staticmethod(lambda labels: type("Output", (), {"loss": 2.0}))})
    assert step(module, {"labels": torch.tensor([[5, 6, -100], [7, 8, 9]])}) == {"loss": 2.0, "loss_weight": 3}


def test_a_deepspeed_config(tmp_path):
    (tmp_path / "ds_config.json").write_text(json.dumps({"zero_optimization": {"stage": 2}, "fp16": {"enabled": True}}))
    made = []
    run_blocks("docs/deepspeed.md", 0, Trainer=lambda **arguments: made.append(L.Trainer(**arguments)))
    assert made[0].strategy.strategy_name == "stoke_deepspeed_zero2"


@pytest.mark.parametrize(("page", "under"), [("sharding", None), ("profiling", "callbacks")])
def test_yaml_makes_a_trainer(page, under):
    content, parser = yaml.safe_load(snippets(f"docs/{page}.md", "yaml")[0]), ArgumentParser(exit_on_error=False)
    parser.add_class_arguments(L.Trainer, "trainer")
    trainer = parser.instantiate(parser.parse_object({"trainer": {under: content} if under else content})).trainer
    made = trainer.callbacks[0] if under else trainer.strategy
    assert type(made).__module__.startswith("stoke_lightning.")


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_a_file_and_a_heading(page):
    for target in re.findall(r"\]\((?!http)([^)]+)\)", (ROOT / page).read_text()):
        file, _, anchor = target.partition("#")
        path = (ROOT / page).parent / file if file else ROOT / page
        assert path.exists(), target
        headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings], target


def test_the_reference_has_every_public_name_and_the_readme_every_page():
    reference, readme = (ROOT / "docs/reference.md").read_text(), (ROOT / "README.md").read_text()
    assert [name for module in MODULES for name in module.__all__ if f"`{name}`" not in reference] == []
    assert [page for page in PAGES[1:] if f"({page})" not in readme] == []
