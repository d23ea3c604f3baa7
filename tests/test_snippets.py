"""The snippets of the manual, each in a setting that makes it run. The migration pages have their own tests."""

import json
from pathlib import Path
from unittest.mock import patch

import lightning as L
import pytest
import torch
import yaml
from jsonargparse import ArgumentParser
from safetensors.torch import load_file
from torch.utils.data import DataLoader

import stoke_lightning
from stoke_lightning import callbacks, data
from tests.support.oracle import FP32, Recipe, snapshot, train
from tests.support.snippets import in_folder, run_page, snippets
from tests.support.training import Model, assert_matches, make_trainer

MODULES = stoke_lightning, callbacks, data
TUTORIAL = "docs/tutorial.md"


def run_blocks(page, *numbers, **given):
    """With all public names at hand, and a Trainer that stops soon and quietly."""

    def trainer(**arguments):
        return L.Trainer(**{"accelerator": "cpu", "max_epochs": 2, "enable_progress_bar": False, **arguments})

    names = {name: getattr(module, name) for module in MODULES for name in module.__all__}
    names |= {"L": type("L", (), {"Trainer": staticmethod(trainer)}), "torch": torch}
    names |= {"stoke_lightning": stoke_lightning, "DataLoader": DataLoader, **given}
    for number in numbers:
        exec(snippets(page)[number], names)
    return names


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def the_readme():
    model = Model(Recipe(batches=2))
    with patch.object(Model, "on_fit_start", settle_and_stop):
        run_page("README.md", model=model)
    return snapshot(model.net)


def settle_and_stop(module):
    module.trainer.fit_loop.max_epochs = 2
    module.trainer.scaler.load_state_dict([{"scale": 1024.0, "clean_steps": 0}])
    module.trainer._accelerator_connector.use_distributed_sampler = False


def test_the_readme_and_the_home_page(ranks, tmp_path):
    assert snippets("docs/index.md") == snippets("README.md")
    assert_matches(train(Recipe(batches=2)), ranks(2)(in_folder, tmp_path, the_readme), "stoke_apex")


def tutorial_step(number):
    """The tutorial's script, with that step as its last line."""
    script, *steps = snippets(TUTORIAL)
    exec(script + steps[number], names := {"__name__": "page"})
    trainer = names["model"].trainer
    return (trainer.strategy.strategy_name, trainer.global_step, trainer.ckpt_path), snapshot(names["model"].net)


def test_the_tutorial_reaches_the_same_weights_and_resumes(ranks, tmp_path):
    assert len(snippets(TUTORIAL)) == 5
    run, weights = tutorial_step(0)
    assert run == ("stoke_single", 2, None)
    for number, strategy in ((1, "stoke_ddp"), (2, "stoke_fsdp")):
        for run, reached in ranks(2)(in_folder, tmp_path, tutorial_step, number):
            assert run == (strategy, 2, None)
            torch.testing.assert_close(reached, weights, rtol=FP32, atol=1e-7)
    (strategy, steps, resumed_from), _ = tutorial_step(3)
    assert (strategy, steps, Path(resumed_from).name) == ("stoke_single", 4, "checkpoint_2.ckpt")


def test_settings_go_to_the_classes():
    assert run_blocks("docs/strategies.md", 0)["trainer"].strategy.strategy_name == "stoke_ddp"
    assert run_blocks("docs/sharding.md", 0)["trainer"].strategy.units == ["LlamaDecoderLayer", "vision.stages.*"]
    assert run_blocks("docs/precisions.md", 0)["trainer"].precision_plugin.name == "stoke_apex_o2"
    plugins = run_blocks("docs/configuration.md", 0)
    assert isinstance(plugins["max_norm"](), stoke_lightning.StokeOSSStrategy)
    assert isinstance(plugins["small_scale"](), stoke_lightning.StokeAMPPrecision)


def test_callbacks_and_checkpoints(tmp_path):
    page, model, average = "docs/callbacks.md", Model(Recipe(batches=1)), callbacks.WeightEMA()
    assert run_blocks(page, 0)["trainer"].strategy.strategy_name == "stoke_oss"
    plugins = [stoke_lightning.StokeCheckpointIO("folder")]
    trainer = make_trainer("stoke_single", callbacks=[average], plugins=plugins)
    model.model = torch.nn.Identity()
    model.model.net = model.net
    trainer.fit(model)
    trainer.save_checkpoint("step_900.ckpt")
    run_blocks(page, 1, model=model, weight_ema=average)
    run_blocks("docs/checkpoints.md", 0, 1, 2, model=model)
    assert torch.load("single.ckpt")["global_step"] == trainer.global_step
    assert torch.equal(load_file("out/model.safetensors")["net.head.bias"], torch.load("averaged.pt")["net.head.bias"])
    assert [path.name for path in (tmp_path / "runs/a").iterdir()] == ["checkpoint_2.ckpt"]


def test_data():
    texts = [[1] * length for length in range(1, 257)]
    given = {"texts": texts, "dataset": texts, "samples": texts, "stream": range(64), "pad": len}
    assert list(run_blocks("docs/data.md", 0, 1, **given)["loader"]) == [32] * 8
    names = run_blocks("docs/data.md", 2, **given)
    assert sorted(names["loader"].dataset) == list(range(64))


def test_weight_decay_groups():
    groups = run_blocks("docs/callbacks.md", 2)["configure_optimizers"](Model()).param_groups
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


def with_the_hooks_of_the_page(strategy):
    clips, exports = (run_blocks("docs/your-code.md", number) for number in range(2))
    hooks = {name: clips[name] for name in ("on_before_optimizer_step", "on_train_epoch_end")}
    hooked = type("Hooked", (Model,), {**hooks, "on_train_end": exports["on_train_epoch_end"]})
    model, saved = hooked(Recipe(batches=2)), []
    model.model = type("Exports", (), {"save_pretrained": staticmethod(saved.append)})
    (trainer := make_trainer(strategy)).fit(model)
    assert saved == ["out"] * trainer.is_global_zero and trainer.callback_metrics["grad_norm"] > 0
    return snapshot(model.net)


def test_hooks_of_a_module(ranks, tmp_path):
    states = ranks(2)(in_folder, tmp_path, with_the_hooks_of_the_page, "stoke_fsdp")
    assert_matches(train(Recipe(clip=0.5, batches=2)), states)
    assert torch.equal(torch.load("weights.pt")["net.head.weight"], states[0]["head.weight"])


def test_the_weight_of_a_language_models_loss():
    step = run_blocks("docs/uneven.md", 0)["training_step"]
    module = type("Module", (), {"model": staticmethod(lambda labels: type("Output", (), {"loss": 2.0}))})
    assert step(module, {"labels": torch.tensor([[5, 6, -100], [7, 8, 9]])}) == {"loss": 2.0, "loss_weight": 3}


def test_a_deepspeed_config(tmp_path):
    (tmp_path / "ds_config.json").write_text(json.dumps({"zero_optimization": {"stage": 2}, "fp16": {"enabled": True}}))
    assert run_blocks("docs/deepspeed.md", 0)["trainer"].strategy.strategy_name == "stoke_deepspeed_zero2"


@pytest.mark.parametrize(("page", "under"), [("configuration", None), ("profiling", "callbacks")])
def test_yaml_makes_a_trainer(page, under):
    content, parser = yaml.safe_load(snippets(f"docs/{page}.md", "yaml")[0]), ArgumentParser(exit_on_error=False)
    parser.add_class_arguments(L.Trainer, "trainer")
    trainer = parser.instantiate(parser.parse_object({"trainer": {under: content}} if under else content)).trainer
    made = trainer.callbacks[0] if under else trainer.strategy
    assert type(made).__module__.startswith("stoke_lightning.")


def with_the_engine_of_the_page(_, precision):
    model, recipe = Model(), Recipe(accumulate=2, clip=0.5)
    make_trainer(run_page("docs/architecture.md")["AllReduceStrategy"](), precision, recipe).fit(model)
    return snapshot(model.net)


def test_the_engine_of_the_architecture_page(run):
    states = run(with_the_engine_of_the_page, "stoke_all_reduce", "stoke_apex_o2")
    assert_matches(train(Recipe(accumulate=2, clip=0.5)), states, "stoke_apex_o2")
