"""The `compile` setting, on backends that need no C++ compiler."""

import copy
import pickle
import sys
from functools import partial

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.demos.boring_classes import BoringModel
from torch import nn

import stoke_lightning as stoke
from stoke_lightning.callbacks import FlopUtilization
from tests.support.oracle import Recipe, global_batches, loss_of, snapshot, train
from tests.support.runs.compiled import AOT_EAGER, RECIPE, WIDTH, Block, Graphs, Tower, fit_compiled, model_of
from tests.support.snippets import run_page
from tests.support.training import STRATEGIES, Model, assert_identical, assert_matches, make_trainer

SETTING = {"compile": AOT_EAGER}


@pytest.mark.parametrize(
    ("cls", "settings", "message"),
    [
        (stoke.StokeDDPStrategy, {"compile": "inductor"}, "True, False or a dict"),
        (stoke.StokeDDPStrategy, {"compile": {"fullgrap": True}}, "Did you mean 'fullgraph'"),
        (stoke.StokeDDPStrategy, {"compile": {"fullgraph": "no"}}, "fullgraph.*pass True or False"),
        (stoke.StokeDDPStrategy, {"compile": {"disable": True}}, "pass compile=False"),
        (stoke.StokeSingleStrategy, {"compile": {"backend": "inducter"}}, "is not valid.*'inducter'"),
        (stoke.StokeSingleStrategy, {"compile": {"mode": "fast"}}, "is not valid.*mode=fast"),
        (stoke.StokeSingleStrategy, {"compile": {"options": {"fusion": True}}}, "is not valid.*fusion"),
        (stoke.StokeFSDPStrategy, {"compile": True, "tensor_parallel": 2}, "cannot go with tensor_parallel"),
        (stoke.StokeDDPStrategy, {"compile": True, "context_parallel": 2}, "cannot go with .* context_parallel"),
        (stoke.StokePipeStrategy, {"compile": True}, "'stoke_pipe' cannot compile"),
    ],
)
def test_refusals(cls, settings, message):
    with pytest.raises(ValueError, match=message):
        cls(**settings)


@pytest.mark.parametrize("call", ["fit", "validate"])
def test_a_model_without_blocks_is_refused(call):
    with pytest.raises(ValueError, match="`compile` found no repeated modules"):
        getattr(make_trainer("stoke_single", settings=SETTING), call)(model_of(Tower(depth=0)))


@pytest.mark.parametrize(
    ("text", "arguments"),
    [("true", {}), ("false", None), ("{backend: eager, dynamic: false}", {"backend": "eager", "dynamic": False})],
)
def test_a_config_of_lightnings_cli_gives_it(text, arguments, tmp_path, monkeypatch):
    strategy = f"{{class_path: stoke_lightning.StokeFSDPStrategy, init_args: {{compile: {text}}}}}"
    (path := tmp_path / "config.yaml").write_text(f"trainer: {{accelerator: cpu, strategy: {strategy}}}")
    monkeypatch.setattr(sys, "argv", ["train.py", f"--config={path}"])
    trainer = LightningCLI(BoringModel, run=False, seed_everything_default=False).trainer
    assert trainer.strategy.compile_arguments == arguments


def test_units_name_the_blocks_at_any_stage_of_deepspeed():
    assert stoke.StokeDeepSpeedStrategy(stage=1, units="Block", compile=True).blocks(net := Tower(1)) == [*net.blocks]


def test_the_snippet_of_the_manual():
    trainers = type("L", (), {"Trainer": partial(L.Trainer, accelerator="cpu")})
    assert run_page("docs/compile.md", L=trainers)["trainer"].strategy.compile_arguments == {}


def attributes(net):
    return [(type(module), sorted(vars(module))) for module in net.modules()]


def fit_and_copy(strategy, precision=None, settings=None):
    """The copies are made after the first step, and called after the run."""

    def take_copies(trainer, module, *_):
        if trainer.global_step == 1:
            assert list(module.net.state_dict()) == list(Tower(3).state_dict())
            with stoke.full_weights(module):
                copies.extend([copy.deepcopy(module.net), pickle.loads(pickle.dumps(module.net))])

    model, graphs, copies = model_of(Tower(3)), Graphs(), []
    callbacks = [graphs, LambdaCallback(on_train_batch_end=take_copies)]
    make_trainer(strategy, precision, RECIPE, SETTING | (settings or {}), callbacks=callbacks).fit(model)
    assert attributes(model.net) == attributes(Tower(3))
    total, batch = graphs.total, global_batches(1)[0]
    losses = [loss_of(net, batch).item() for net in (*copies, model.net)]
    assert graphs.total == total, "nothing is compiled after the run"
    return snapshot(model.net), losses, graphs.in_batches


def slow(*values):
    return pytest.param(*values, marks=(pytest.mark.slow, pytest.mark.always))


@pytest.mark.parametrize("strategy", ["stoke_fsdp", *(slow(name) for name in STRATEGIES if name != "stoke_fsdp")])
def test_blocks_share_a_graph_and_the_module_and_its_copies_are_plain(run, strategy):
    states, losses, graphs = zip(*run(fit_and_copy, strategy), strict=True)
    assert_matches(reference := train(RECIPE, net=Tower(3)), states)
    assert graphs[0] == [1] + [0] * 9
    (net := Tower(3)).load_state_dict(reference.weights[0])
    assert losses[0][:2] == pytest.approx([loss_of(net, global_batches(1)[0]).item()] * 2)


@pytest.mark.slow
def test_copies_of_cast_and_checkpointed_blocks(ranks):
    results = ranks(2)(fit_and_copy, "stoke_fsdp", "stoke_apex_o2", {"activation_checkpointing": True})
    assert_matches(train(RECIPE, net=Tower(3)), [state for state, *_ in results], "stoke_apex_o2")


class Saved(Model):
    def __init__(self, net):
        super().__init__(RECIPE)
        self.save_hyperparameters(logger=False)
        self.net = net


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Attribute 'net' is an instance of `nn.Module`")
@pytest.mark.parametrize("precision", [None, "stoke_apex_o2"])
def test_a_checkpoint_holds_the_plain_module(precision, tmp_path):
    save = LambdaCallback(on_train_epoch_end=lambda trainer, _: trainer.save_checkpoint(tmp_path / "a.ckpt"))
    make_trainer("stoke_single", precision, RECIPE, SETTING, callbacks=[save]).fit(model := Saved(Tower(3)))
    loaded = Saved.load_from_checkpoint(tmp_path / "a.ckpt", weights_only=False)
    assert_identical(snapshot(model), snapshot(loaded))
    assert b"stoke_lightning" not in pickle.dumps(loaded.net)
    assert_identical(*(loss_of(each.net, global_batches(1)[0]) for each in (model, loaded)))


def graphs_under_ddp():
    """Each block has more weights than a bucket holds."""
    seen = []
    settings = {"compile": {"backend": lambda graph, _: seen.append(graph) or graph}, "bucket_cap_mb": 0.001}
    fit_compiled("stoke_ddp", None, settings, limit_val_batches=0)
    return len(seen)


@pytest.mark.slow
def test_ddp_does_not_split_a_blocks_graph_at_its_buckets(ranks):
    assert ranks(2)(graphs_under_ddp) == [1, 1]


@pytest.mark.slow
def test_under_dp():
    result = fit_compiled(stoke.StokeDPStrategy(**SETTING), devices=2)
    assert_matches(train(RECIPE, net=Tower()), [result.weights])
    assert result.in_batches == [1] + [0] * 9


def evaluate(strategy, precision, setting):
    graphs, model = Graphs(), model_of(Tower(3))
    trainer = make_trainer(strategy, precision, settings={"compile": setting})
    results = trainer.validate(model, verbose=False), trainer.test(model, verbose=False), trainer.predict(model)
    assert attributes(model.net) == attributes(Tower(3))
    return results, graphs.total


@pytest.mark.slow
@pytest.mark.parametrize("precision", [None, "stoke_apex_o2"])
@pytest.mark.parametrize("strategy", ["stoke_ddp", "stoke_fsdp"])
def test_evaluation_is_compiled_too(run, strategy, precision):
    (plain, none), (compiled, graphs) = (run(evaluate, strategy, precision, each)[0] for each in (False, AOT_EAGER))
    torch.testing.assert_close(compiled, plain)
    assert (none, graphs) == (0, 3)


# Models whose blocks cannot all share a graph, or cannot have a whole one.


def of_many_sizes():
    return Tower(block=lambda number: Block(hidden=3 + number))


def of_torchs_own_layers():
    return Tower(block=lambda number: nn.Linear(WIDTH, WIDTH) if number % 2 else nn.LayerNorm(WIDTH))


def with_a_hook_in_one_block():
    net = Tower(3)
    net.blocks[2].up.register_forward_hook(lambda _, __, output: -output)
    return net


def with_a_weight_that_blocks_share():
    net = Tower(3)
    net.blocks[2].up.weight = net.blocks[1].up.weight
    return net


@pytest.mark.slow
@pytest.mark.parametrize(
    ("net", "graphs"), [(of_many_sizes, 12), (of_torchs_own_layers, 2), (with_a_hook_in_one_block, 2)]
)
@pytest.mark.parametrize("strategy", ["stoke_ddp", "stoke_fsdp"])
def test_every_kind_of_block_gets_its_graph(run, strategy, net, graphs):
    settings = {"compile": AOT_EAGER | {"dynamic": False, "fullgraph": True}}
    results = run(fit_compiled, strategy, None, settings, net, limit_val_batches=0)
    assert_matches(train(RECIPE, net=net()), [result.weights for result in results])
    assert results[0].in_batches == [graphs] + [0] * 9


@pytest.mark.slow
@pytest.mark.parametrize(
    ("net", "settings"),
    [(with_a_weight_that_blocks_share, {}), (partial(Tower, 3), {"units": ["Block", "net.blocks.*.up"]})],
    ids=["shared weight", "nested units"],
)
def test_a_gather_within_a_block(ranks, net, settings):
    results = ranks(2)(fit_compiled, "stoke_fsdp", None, SETTING | settings, net)
    assert_matches(train(RECIPE, net=net()), [result.weights for result in results])
    assert results[0].in_batches[0] and not any(results[0].in_batches[2:])


@pytest.mark.slow
@pytest.mark.parametrize("precision", [None, "stoke_bf16", "stoke_apex_o2"])
def test_checkpointed_layers_within_a_block_stay_in_its_graph(ranks, precision):
    settings, net = SETTING | {"activation_checkpointing_policy": {Normed}}, partial(Tower, 3, with_a_norm)
    results = ranks(2)(fit_compiled, "stoke_fsdp", precision, settings, net)
    assert_matches(train(RECIPE, net=net()), [result.weights for result in results], precision)
    assert (results[0].in_batches[0], results[0].in_batches[2:], results[0].breaks) == (1, [0] * 8, [])


class Normed(nn.Sequential):
    pass


def with_a_norm(_, norm=nn.LayerNorm):
    block = Block()
    block.norm = Normed(norm(WIDTH), nn.Tanh())
    return block


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["stoke_ddp", "stoke_fsdp"])
def test_synchronised_batchnorm(run, strategy):
    recipe, net = (
        Recipe(options={"lr": 0.03}, batchnorm=True),
        partial(Tower, 3, partial(with_a_norm, norm=nn.BatchNorm1d)),
    )
    results = run(fit_compiled, strategy, None, {"compile": True}, net, recipe)
    assert_matches(train(recipe, net=net()), [result.weights for result in results])
    assert (results[0].in_batches, results[0].breaks) == ([1] + [0] * 11, [])


class Counting(Block):
    calls = 0

    def forward(self, rows):
        self.calls += 1
        return super().forward(rows) if str(self.calls) else rows


@pytest.mark.slow
def test_a_block_never_falls_back_at_the_limit_of_recompilations():
    with torch._dynamo.config.patch(recompile_limit=2), pytest.raises(RuntimeError, match="limit of recompilations"):
        fit_compiled("stoke_single", None, SETTING, partial(Tower, 1, lambda _: Counting()))


@pytest.mark.slow
def test_a_callback_that_runs_a_batch_uncompiled():
    flops = FlopUtilization(peak_flops=1e12)
    result = fit_compiled("stoke_single", None, SETTING, partial(Tower, 3), callbacks=[flops])
    assert_matches(train(RECIPE, net=Tower(3)), [result.weights])
    assert sum(result.in_batches) == 1 and flops.flops_per_sample > 3 * 6 * 2 * WIDTH * WIDTH
