"""`stoke_fp8`, emulated, against a plain loop on torchao's own float8 layers."""

import copy
import sys
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import pytest
import torch
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.demos.boring_classes import BoringModel
from torch import nn
from torchao.float8 import Float8LinearConfig, convert_to_float8_training

import stoke_lightning as stoke
from stoke_lightning import StokeFP8Precision
from tests.support.models import decoders
from tests.support.models.matrices import Model, Net, batches, train_plainly
from tests.support.oracle import HALF, snapshot
from tests.support.runs import mesh
from tests.support.runs.one_process import BOTH, on_two
from tests.support.snippets import snippets
from tests.support.training import SHARDED_WEIGHTS, STRATEGIES, assert_identical, assert_matches, make_trainer

AUTOCAST = partial(torch.autocast, "cpu", torch.bfloat16, cache_enabled=False)
# Block 2 is too thin, block 3 has a side that is no multiple of 16, and so has the head.
CONVERTED = ("blocks.0.up", "blocks.0.down", "blocks.1.up", "blocks.1.down")


def new_net(seed=0):
    return Net(64, (80, 64, 16, 72), seed)


def fp8(recipe="rowwise", **settings):
    return StokeFP8Precision(recipe, **{"min_features": 32, "emulate": True} | settings)


def converted(recipe="rowwise", autocast=True, names=CONVERTED):
    config = replace(Float8LinearConfig.from_recipe_name(recipe), emulate=True)
    net = convert_to_float8_training(new_net(), config=config, module_filter_fn=lambda _, name: name in names)
    for layer in map(net.get_submodule, names):
        layer.register_forward_hook(lambda _, __, output: output.clone())  # for the activation, which is in place
        if autocast:  # torchao follows only CUDA's
            layer.register_forward_pre_hook(lambda _, args: args[0].bfloat16())
    return net


def reference(parts=1, epochs=1, autocast=True, **arguments):
    net = converted(autocast=autocast, **arguments)
    return train_plainly(net, parts=parts, epochs=epochs, context=AUTOCAST if autocast else nullcontext)


def assert_plain(net):
    for module, fresh in zip(net.modules(), new_net().modules(), strict=True):
        assert (type(module), vars(module).keys()) == (type(fresh), vars(fresh).keys())


def fit(strategy, precision, settings=None, **arguments):
    model = Model(new_net())
    make_trainer(strategy, precision, settings=settings, **{"max_epochs": 1} | arguments).fit(model)
    assert_plain(model.net)
    return snapshot(model.net)


@pytest.mark.parametrize("strategy", [*STRATEGIES, "auto", "ddp"])
def test_ranks_match_a_plain_loop_that_rounds_the_same_parts(run, strategy):
    states = run(fit, strategy, fp8())
    assert_matches(reference(parts=len(states)), states)


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("strategy", ["stoke_ddp", "stoke_oss_sddp", "stoke_fsdp"])
def test_row_wise_scales_do_not_depend_on_a_split_by_a_power_of_two(ranks, strategy, size):
    states, whole = ranks(size)(fit, strategy, fp8(autocast=False)), reference(autocast=False)
    print(f"{strategy} on {size} ranks: {whole.overall_error(states[0]):.1e}")
    assert_matches(whole, states)


@pytest.mark.parametrize("strategy", ["stoke_ddp", "stoke_oss_sddp", "stoke_fsdp"])
def test_three_ranks_match_a_plain_loop_of_three_parts(ranks, strategy):
    """A rank's gradients are three times as large as within the whole batch, and so round to other float8 values."""
    assert_matches(reference(parts=3, autocast=False), ranks(3)(fit, strategy, fp8(autocast=False)))


def test_tensor_wise_scales_depend_most_on_the_split():
    """The figures of docs/measurements.md."""
    errors = []
    for recipe, autocast, parts in [("rowwise", True, 2), ("rowwise", False, 3), ("tensorwise", False, 2)]:
        whole = reference(recipe=recipe, autocast=autocast)
        errors.append(whole.overall_error(reference(parts, recipe=recipe, autocast=autocast).end))
        itself = whole.overall_error(reference(names=(), autocast=autocast).end)
        print(f"{recipe}, autocast={autocast}: {errors[-1]:.1e} for {parts} parts, {itself:.1e} without float8")
    assert errors[0] < HALF and max(errors) == errors[2]


def test_the_reference_is_far_from_bf16_and_from_the_other_recipes():
    others = {"bf16": {"names": ()}, **{recipe: {"recipe": recipe} for recipe in ("tensorwise", "rowwise_with_gw_hp")}}
    for name, arguments in others.items():
        print(f"{name}: {(error := reference().error(reference(**arguments).end)):.1e}")
        assert error > HALF


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise_with_gw_hp"])
def test_other_recipes(run, recipe):
    assert_matches(reference(parts=2, recipe=recipe), run(fit, "stoke_fsdp", fp8(recipe)))


@pytest.mark.parametrize("strategy", BOTH)
def test_two_devices_of_one_process(strategy):
    model = Model(new_net())
    on_two(strategy, fp8(autocast=False)).fit(model)
    assert_plain(model.net)
    assert_matches(reference(autocast=False), [snapshot(model.net)])


def test_a_pipelines_threads_follow_autocast():
    model = Model(new_net())
    on_two("stoke_pipe", fp8(), settings={"chunks": 1, "checkpoint": "always"}).fit(model)
    assert_matches(reference(), [snapshot(model.net)])


@pytest.mark.parametrize("units", ["Block", "Linear"])
@pytest.mark.parametrize("strategy", SHARDED_WEIGHTS)
def test_activation_checkpointing_computes_in_float8_again(run, strategy, units):
    settings = {"activation_checkpointing": True, "units": "net.blocks.*.down" if units == "Linear" else units}
    assert_matches(reference(parts=2), run(fit, strategy, fp8(), settings))


def fit_compiled(strategy):
    model = Model(new_net())
    for block in model.net.blocks:
        block.compile(backend="aot_eager")
    make_trainer(strategy, fp8(autocast=False), max_epochs=1).fit(model)
    return snapshot(model.net)


@pytest.mark.parametrize("strategy", ["stoke_single", "stoke_fsdp"])
def test_compiled_blocks(run, strategy):
    assert_matches(reference(autocast=False), run(fit_compiled, strategy))


@pytest.mark.parametrize(
    ("settings", "names"),
    [
        ({"exclude": "*.up"}, ("blocks.0.down", "blocks.1.down")),
        ({"min_features": 16}, (*CONVERTED, "blocks.2.up", "blocks.2.down")),
    ],
)
def test_settings_choose_the_layers(settings, names):
    assert_matches(reference(names=names), [fit("stoke_single", fp8(**settings))])


def save_then_resume(first, second, path):
    trainer = make_trainer(first, fp8(), max_epochs=1)
    trainer.fit(Model(new_net()))
    trainer.save_checkpoint(path)
    model = Model(new_net(seed=1))
    make_trainer(second, fp8()).fit(model, ckpt_path=path)
    return snapshot(model.net), make_trainer(first, fp8()).test(model, verbose=False)[0]["loss"]


def test_the_checkpoint_is_plain_and_resumes_and_evaluation_is_in_float8(run, tmp_path):
    states, losses = zip(*run(save_then_resume, "stoke_fsdp", "stoke_oss_sddp", tmp_path / "a.ckpt"), strict=True)
    assert_matches(reference(parts=2, epochs=2), states)
    (plain := Model(new_net(seed=1))).load_state_dict(torch.load(tmp_path / "a.ckpt", weights_only=True)["state_dict"])
    assert_matches(reference(parts=2), [snapshot(plain.net)])
    (net := converted()).load_state_dict(states[0])
    with AUTOCAST():
        expected = torch.stack([net(words) for words in batches()]).mean().item()
    assert losses == pytest.approx([expected] * 2, rel=1e-6)


class Doubles(nn.Linear):
    def forward(self, rows):
        return 2 * super().forward(rows)


class Probes(Model):
    def training_step(self, words):
        layer, rows = self.net.blocks[0].down, torch.randn(2, 5, 80)
        plain = nn.functional.linear(rows, layer.weight, layer.bias)
        assert layer(rows).dtype == plain.dtype and not torch.equal(layer(rows), plain)
        assert torch.equal(layer(rows[0, 0]), layer(rows)[0, 0])
        assert torch.equal(copy.deepcopy(layer)(rows), plain)
        assert torch.equal(self.other(rows), 2 * nn.functional.linear(rows, self.other.weight, self.other.bias))
        with torch.autocast("cpu", enabled=False):
            assert torch.equal(layer(rows), nn.functional.linear(rows, layer.weight, layer.bias))
        return self.net(words) + layer(rows[:0]).sum()


def test_copies_other_forwards_fp32_regions_and_empty_batches_are_left_alone():
    model = Probes(new_net())
    model.other = Doubles(80, 80)
    make_trainer("stoke_single", fp8(), max_epochs=1).fit(model)
    assert_identical(reference().end, snapshot(model.net))


@pytest.mark.parametrize(
    ("precision", "message"),
    [
        ("stoke_fp8", r"needs a GPU with float8.*cpu is not.*emulate=True"),
        (fp8(min_features=81), "would change nothing.*min_features=81"),
        (fp8(exclude="*.lm_head"), r"'\*.lm_head' in `exclude` matches nothing"),
    ],
)
@pytest.mark.parametrize("strategy", ["auto", "stoke_single"])
def test_refusals(strategy, precision, message):
    with pytest.raises(ValueError, match=message):
        fit(strategy, precision)


def test_a_missing_torchao_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "torchao", None)
    with pytest.raises(ValueError, match=r"needs torchao.*stoke-lightning\[fp8\]"):
        fit("stoke_single", fp8())


def test_the_manuals_config(tmp_path, monkeypatch):
    (config := tmp_path / "a.yaml").write_text(snippets("docs/precisions.md", "yaml")[0])
    flags = ["--trainer.accelerator=cpu", "--trainer.precision.emulate=true"]
    monkeypatch.setattr(sys, "argv", ["train.py", f"--config={config}", *flags])
    plugin = LightningCLI(BoringModel, run=False, seed_everything_default=False).trainer.precision_plugin
    assert (type(plugin), plugin.exclude.patterns, plugin.emulate) == (stoke.StokeFP8Precision, ["*.lm_head"], True)


class WideBlock(decoders.Block):
    """Each of two slices of its hidden layer has a side of 32."""

    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(decoders.WIDTH, 64), nn.Linear(64, decoders.WIDTH)


class InFloat8(decoders.Case):
    def make_net(self):
        torch.manual_seed(0)
        net = decoders.Decoder(WideBlock)
        if self.net == "converted":
            config = replace(Float8LinearConfig.from_recipe_name("rowwise"), emulate=True)
            convert_to_float8_training(net.blocks, config=config)
        return net


class WithoutLossWeight(mesh.LanguageModel):
    """A weight would scale the gradients, which then round to other float8 values."""

    def training_step(self, batch):
        return decoders.mean_loss(self.net, batch)


@pytest.mark.parametrize("grid", [mesh.TENSOR, mesh.CONTEXT], ids=str)
@pytest.mark.parametrize("strategy", mesh.MESHED)
def test_on_a_mesh(ranks, strategy, grid):
    states = ranks(2)(mesh.fit_on, strategy, grid, InFloat8(), fp8(autocast=False), model=WithoutLossWeight)
    assert_matches(InFloat8("converted").reference(), states)
    assert InFloat8().reference().overall_error(states[0]) > HALF
