"""Loops that evaluate unevenly, or go on after an error."""

import pytest
import torch

from tests.support.oracle import global_batches, snapshot, train
from tests.support.ranks import rank
from tests.support.runs.own_loop import BACKENDS, Plan, make, my_rows, train_on
from tests.support.training import assert_matches

PLAN = Plan(batches=4, epochs=1)
SEVERAL = [name for name in BACKENDS if name != "single"]


def evaluate_unevenly(backend, gradients):
    with make(backend, plan=PLAN) as run:
        batches = my_rows(run, PLAN.batches)
        for batch in batches:
            train_on(run, [batch])
            run.model_access.eval()
            with torch.set_grad_enabled(gradients):
                for tokens, features, _ in global_batches(3)[: 2 * rank()]:
                    run.model(tokens, features).sum().item()
            run.model_access.train()
    return snapshot(run.model_access)


@pytest.mark.parametrize("gradients", [False, True])
@pytest.mark.parametrize("backend", SEVERAL)
def test_ranks_may_evaluate_different_numbers_of_batches(on, backend, gradients):
    assert_matches(train(PLAN), on(evaluate_unevenly, backend, gradients))


def train_in_eval_mode(backend):
    with make(backend, plan=PLAN) as run:
        run.model_access.eval()
        train_on(run, my_rows(run, PLAN.batches))
    return snapshot(run.model_access)


@pytest.mark.parametrize("backend", SEVERAL)
def test_a_backward_may_follow_a_forward_in_eval_mode(on, backend):
    assert_matches(train(PLAN), on(train_in_eval_mode, backend))


def fail(_):
    raise MemoryError("in the middle of backward")


def go_on_after_an_error(backend):
    with make(backend, plan=PLAN) as run:
        batches = my_rows(run, PLAN.batches)
        train_on(run, batches[:2])
        with run.model_access.norm.register_forward_hook(lambda *call: call[-1].register_hook(fail) and None):
            loss = run.loss(run.model(*batches[0][:2]), batches[0][2])
        with pytest.raises(MemoryError):
            run.backward(loss)
        run.zero_grads()
        train_on(run, batches[2:])
    return snapshot(run.model_access)


@pytest.mark.parametrize("backend", SEVERAL)
def test_training_goes_on_after_all_ranks_failed_in_backward(on, backend):
    assert_matches(train(PLAN), on(go_on_after_an_error, backend))
