"""Between calls the module is plain: whole, fp32, and free of the engine."""

import gc

import pytest
import torch
from torch import nn

from stoke_lightning.distributed.ranks import TorchRanks
from tests.support.models.variations import ChannelsLast, Sparse, differs_by_rank, plain_sparse_loop
from tests.support.oracle import Net, Recipe, global_batches, loss_of, snapshot, train
from tests.support.ranks import rank
from tests.support.training import (
    DISTRIBUTED,
    SHARDED_WEIGHTS,
    STRATEGIES,
    Model,
    assert_identical,
    assert_matches,
    assert_plain,
    fit,
    make_trainer,
    pairs,
    tolerance,
)


def every_call(strategy, precision):
    model, trainer = Model(), make_trainer(strategy, precision)
    trainer.fit(model)
    assert_plain(model)
    fitted, results = snapshot(model.net), []
    for call in (trainer.validate, trainer.test):
        results += call(model, verbose=False)[0].values()
        assert_plain(model)
    predictions = trainer.predict(model)[0]
    assert_plain(model)
    assert_identical(fitted, snapshot(model.net))
    trainer.fit_loop.max_epochs = 4
    trainer.fit(model)
    assert_plain(model)
    return fitted, results, predictions, snapshot(model.net)


@pytest.mark.parametrize(("strategy", "precision"), pairs(STRATEGIES, [None, "stoke_apex_o2"], also=["stoke_apex"]))
def test_fit_validate_test_predict_and_fit_again(run, strategy, precision):
    fitted, losses, predictions, refitted = zip(*run(every_call, strategy, precision), strict=True)
    net, batch = Net(), global_batches(1)[0]
    assert_matches(train(Recipe(), net=net), fitted, precision)
    assert losses[0] == pytest.approx([loss_of(net, batch).item()] * 2, rel=tolerance(precision))
    for index, found in enumerate(predictions):
        expected = net(*batch[:2])[index :: len(predictions)].detach()
        assert (found - expected).norm() / expected.norm() < tolerance(precision)
    assert_matches(train(Recipe(), net=net), refitted, precision)


@pytest.mark.parametrize("strategy", ["auto", "ddp", *STRATEGIES])
def test_frozen_weights_and_buffers_come_back_unrounded(run, strategy):
    for state in run(fit, strategy, "stoke_apex_o2"):
        for key in ("hidden.0.bias", "shift"):
            assert torch.equal(state[key], Net().state_dict()[key])


def parts_left_alive(strategy):
    def held_bytes():
        gc.collect()
        gc.collect()  # what finalizers let go of
        tensors = [value for value in gc.get_objects() if type(value) in (torch.Tensor, nn.Parameter)]
        return sum(tensor.untyped_storage().nbytes() for tensor in tensors if tensor.layout == torch.strided)

    sizes = []
    for _ in range(2):
        fit(strategy, max_steps=4)
        sizes.append(held_bytes())
    return sizes[1] - sizes[0]


@pytest.mark.parametrize("strategy", SHARDED_WEIGHTS)
def test_a_run_leaves_no_shards_in_its_library(run, strategy):
    assert max(run(parts_left_alive, strategy)) <= 0


def evaluate_at_o3(strategy):
    model = Model()
    make_trainer(strategy, "stoke_apex_o3").validate(model, verbose=False)
    return snapshot(model.net)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_evaluating_at_o3_does_not_round_the_weights(run, strategy):
    assert_identical(snapshot(Net()), *run(evaluate_at_o3, strategy))


@pytest.mark.parametrize(
    ("precision", "dtype"),
    [("stoke_apex_o3", torch.float32), ("bf16-true", torch.bfloat16), ("16-true", torch.half), (64, torch.double)],
)
def test_only_true_precisions_change_the_type_for_good(run, precision, dtype):
    for state in run(fit, "stoke_oss_sddp", precision):
        assert {value.dtype for value in state.values()} == {dtype}


def arrives_in_bf16(recipe):
    """With nothing frozen in that type, which tests/precision/test_arrival.py covers."""
    model = Model(recipe).to(torch.bfloat16)
    model.net.hidden[0].bias.data = model.net.hidden[0].bias.data.float()
    return model


@pytest.mark.parametrize(
    ("strategy", "precision"), pairs(STRATEGIES, [None, "stoke_apex_o2"], also=["stoke_bf16", "stoke_apex"])
)
def test_a_model_that_arrives_in_bf16_gets_fp32_masters(run, strategy, precision):
    recipe = Recipe("AdamW", {"lr": 2e-5})
    reference = train(recipe, net=Net().bfloat16().float())
    states = run(fit, strategy, precision, recipe, model=arrives_in_bf16)
    assert_matches(reference, states, precision)
    for key, value in states[0].items():
        assert value.dtype == torch.float32
        assert key in ("hidden.0.bias", "shift") or (value != reference.start[key]).all()


@pytest.mark.parametrize("precision", [None, "stoke_apex_o2"])
@pytest.mark.parametrize("strategy", ["ddp", *DISTRIBUTED])
def test_all_ranks_start_from_rank_zeros_weights(run, strategy, precision):
    assert_matches(train(Recipe()), run(fit, strategy, precision, model=differs_by_rank), precision)


@pytest.mark.parametrize("precision", [None, "stoke_apex_o2"])
@pytest.mark.parametrize("strategy", DISTRIBUTED)
def test_ranks_end_with_the_same_batchnorm_statistics(run, strategy, precision):
    recipe = Recipe(batchnorm=True, accumulate=2)
    states = run(fit, strategy, precision, recipe, sync_batchnorm=False, limit_val_batches=0)
    assert_identical(*states)


class Fails(Model):
    def on_train_batch_end(self, *_):
        if self.global_step == 3:
            raise ZeroDivisionError


def fail_then_fit(strategy):
    model = Fails()
    with pytest.raises(ZeroDivisionError):
        make_trainer(strategy, "stoke_apex_o2").fit(model)
    assert_plain(model)
    return snapshot(model.net)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_after_an_exception_the_module_is_plain_and_keeps_its_progress(run, strategy):
    for state in run(fail_then_fit, strategy):
        assert_matches(train(Recipe(batches=6, epochs=1), skip={3, 4, 5}), [state], "stoke_apex_o2")


@pytest.mark.parametrize("settings", [{}, {"reduce_buffer_size": 1000}, None])
def test_sharding_keeps_a_channels_last_layout(run, settings):
    model = ChannelsLast()
    optimizer = model.configure_optimizers()
    for images in [*model.train_dataloader()] * 2:
        optimizer.zero_grad()
        model.training_step(images).backward()
        optimizer.step()
    strategy = "stoke_oss" if settings is None else "stoke_oss_sddp"
    for state in run(fit, strategy, model=ChannelsLast, settings=settings, limit_val_batches=0):
        torch.testing.assert_close(state, snapshot(model.net))


@pytest.mark.parametrize("precision", [None, "stoke_amp", "stoke_apex_o2"])
@pytest.mark.parametrize("strategy", ["stoke_single", "stoke_ddp", "stoke_oss"])
def test_sparse_gradients(run, strategy, precision):
    assert_matches(plain_sparse_loop(), run(fit, strategy, precision, model=Sparse), precision)


def sum_of_uneven_rows():
    rows = torch.tensor([[[1.0, 2.0], [0, 0], [3, 4]], [[0, 0]] * 3, [[0, 0], [0, 0], [5, 6]]])[rank()]
    return TorchRanks(torch.device("cpu")).all_reduce(rows.to_sparse(1)).to_dense().tolist()


def test_a_sparse_sum_where_a_rank_has_no_rows(ranks):
    assert ranks(3)(sum_of_uneven_rows) == [[[1, 2], [0, 0], [8, 10]]] * 3
