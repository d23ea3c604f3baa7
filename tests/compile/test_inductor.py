"""`torch.compile` with its default backend, on two ranks. It needs a C++ compiler."""

from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import lightning as L
import pytest
import torch
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

from stoke_lightning.engines.reduction import SendQueue
from stoke_lightning.modules.names import with_plain_keys
from stoke_lightning.utils.overrides import overriding_class, wrap
from tests.support.models.decoders import Case
from tests.support.oracle import Recipe, snapshot, train
from tests.support.runs.compiled import RECIPE, Graphs, Tower, fit_compiled, model_of
from tests.support.runs.mesh import Grid, LanguageModel, trainer_on
from tests.support.training import assert_matches, make_trainer

pytestmark = [pytest.mark.slow, pytest.mark.pairwise("strategy")]
THREE = ["stoke_ddp", "stoke_oss_sddp", "stoke_fsdp"]
PRECISIONS = [None, "stoke_bf16", "stoke_apex_o2"]


class Overlap(L.Callback):
    """For each step, whether a reduction has started when backward reaches the first block."""

    def __init__(self):
        self.overlapped, self._reducing, self._until = [], False, ExitStack()

    def noting(self, function, *args):
        self._reducing = True
        return function(*args)

    def ddp_settings(self):
        def hook(state, bucket):
            return self.noting(allreduce_hook, state, bucket)

        return {"ddp_comm_hook": hook, "bucket_cap_mb": 0.05}

    def on_train_start(self, trainer, module):
        def during(queue, run, params, send, *args, original=SendQueue.during):
            return original(queue, run, params, partial(self.noting, send), *args)

        self._until.enter_context(overriding_class(SendQueue, during=during))
        for unit in getattr(trainer.strategy.engine, "units", ()):
            for flat_param, _ in unit.flat_params:
                wrap(self._until, flat_param, after_backward=self.noting)
        self._until.enter_context(module.net.blocks[0].register_forward_hook(self._watch))

    def _watch(self, block, inputs, output):
        if output.requires_grad:
            self._reducing = False
            output.register_hook(lambda _: self.overlapped.append(self._reducing))

    def on_train_end(self, *_):
        self._until.close()

    on_exception = on_train_end


def fit_and_watch(strategy, precision, settings):
    overlap = Overlap()
    settings = settings | (overlap.ddp_settings() if strategy == "stoke_ddp" else {})
    return fit_compiled(strategy, precision, settings, callbacks=[overlap]), overlap.overlapped


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize(
    ("strategy", "settings"), [*((name, {}) for name in THREE), ("stoke_fsdp", {"activation_checkpointing": True})]
)
def test_twelve_blocks_share_a_whole_graph_and_reduction_overlaps_backward(run, strategy, precision, settings):
    results, overlaps = zip(*run(fit_and_watch, strategy, precision, settings), strict=True)
    assert_matches(train(RECIPE, net=Tower()), [result.weights for result in results], precision)
    # From its second step, FSDP gathers in half precision what autocast casts.
    in_training = [1, int((strategy, precision) == ("stoke_fsdp", "stoke_bf16"))]
    for result, overlapped in zip(results, overlaps, strict=True):
        assert result.breaks == []
        assert result.in_batches == in_training + [0] * 8
        assert result.total == sum(in_training) + 1, "and one for validation"
        assert overlapped[1:] == [True] * 9  # DDP has a single bucket in its first step


def test_no_overlap_is_seen_where_there_is_none(run):
    for _, overlapped in run(fit_and_watch, "stoke_oss_sddp", None, {"find_unused_parameters": True}):
        assert overlapped == [False] * 10


@pytest.mark.parametrize("strategy", THREE)
def test_accumulation_and_clipping(run, strategy):
    recipe = Recipe("AdamW", {"lr": 0.003}, batches=5, accumulate=2, clip=0.5)
    results = run(fit_compiled, strategy, recipe=recipe)
    assert_matches(train(recipe, net=Tower()), [result.weights for result in results])
    assert results[0].in_batches == [1] + [0] * 9


class Longer(Tower):
    """From the third batch on, its blocks get each row several times, which changes no result."""

    def __init__(self):
        super().__init__(3)
        self.calls = 0

    def forward(self, tokens, features):
        self.calls += self.training
        copies = 1 if self.calls < 3 else 2 + self.calls % 2
        return super().forward(tokens.repeat(copies), features.repeat(copies, 1))[: len(tokens)]


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize(
    ("strategy", "settings"), [*((name, {}) for name in THREE), ("stoke_fsdp", {"activation_checkpointing": True})]
)
def test_graphs_that_are_compiled_while_the_weights_have_gradients(run, strategy, precision, settings):
    recipe = replace(RECIPE, accumulate=3)
    results = run(fit_compiled, strategy, precision, settings, Longer, recipe, num_sanity_val_steps=0)
    assert_matches(train(recipe, net=Tower(3)), [result.weights for result in results], precision)
    in_half = int((strategy, precision) == ("stoke_fsdp", "stoke_bf16"))
    assert (results[0].in_batches, results[0].breaks) == ([1, 0, 1, in_half] + [0] * 6, [])


# The user's own calls


def the_module(model):
    return torch.compile(model)


def the_network(model):
    model.net = torch.compile(model.net)
    return model


def each_block(model):
    for block in model.net.blocks:
        block.compile()
    return model


def fit_as_the_user_compiles(strategy, precision, compile_it, settings=None):
    graphs, model = Graphs(), model_of(Tower(3))
    make_trainer(strategy, precision, RECIPE, settings, callbacks=[graphs], limit_val_batches=0).fit(compile_it(model))
    return dict(with_plain_keys(snapshot(model.net))), graphs.in_batches


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("compile_it", [the_module, the_network, each_block])
@pytest.mark.parametrize("strategy", THREE)
def test_the_users_own_call(run, strategy, compile_it, precision):
    states, graphs = zip(*run(fit_as_the_user_compiles, strategy, precision, compile_it), strict=True)
    assert_matches(train(RECIPE, net=Tower(3)), states, precision)
    assert graphs[0][0] and not any(graphs[0][2:])


@pytest.mark.parametrize("compile_it", [the_module, each_block])
@pytest.mark.parametrize("strategy", ["stoke_ddp", "stoke_fsdp"])
def test_the_users_own_call_beside_the_setting(run, strategy, compile_it):
    states, graphs = zip(*run(fit_as_the_user_compiles, strategy, None, compile_it, {"compile": True}), strict=True)
    assert_matches(train(RECIPE, net=Tower(3)), states)
    assert graphs[0][0] and not any(graphs[0][2:])


# transformers


def fit_llama(strategy, case, precision, settings):
    graphs, model = Graphs(), LanguageModel(case, grid := Grid(data=2))
    trainer_on(strategy, grid, case, precision, {"compile": True, **settings}, callbacks=[graphs]).fit(model)
    return snapshot(model.net), graphs.in_batches, graphs.breaks


@pytest.mark.parametrize(
    ("strategy", "net", "precision", "settings", "graphs"),
    [
        *((name, "packed", None, {}, 1) for name in THREE),
        ("stoke_fsdp", "packed", "stoke_amp", {}, 1),
        ("stoke_fsdp", "recomputing", "stoke_apex_o2", {}, 1),
        # With a cache of keys and values, each of the two layers passes its number to it.
        ("stoke_fsdp", "llama", None, {"activation_checkpointing": True}, 2),
    ],
)
def test_llama(run, strategy, net, precision, settings, graphs):
    case = Case(net, steps=4)
    states, compiled, breaks = zip(*run(fit_llama, strategy, case, precision, settings), strict=True)
    assert_matches(case.reference(), states, precision)
    assert (compiled[0], breaks[0]) == ([graphs, 0, 0, 0], [])
