"""What scripts do besides forward, backward and step."""

import pytest
import torch
from torch import nn

import stoke_lightning as stoke
from tests.support.oracle import Net, global_batches, loss_of, snapshot, train
from tests.support.ranks import rank
from tests.support.runs.own_loop import OPTIONS, SGD, Plan, evaluate, make, my_rows, train_on
from tests.support.training import assert_matches


def players():
    torch.manual_seed(0)
    return [nn.Sequential(nn.Linear(7, 9), nn.Tanh(), nn.Linear(9, size)) for size in (7, 1)]


def fooled(scores):
    return nn.functional.softplus(scores).mean()


def gan(backend):
    first, second = players()
    settings = {"loss": fooled, "grad_accum_steps": 1, "configs": [stoke.FairscaleFSDPConfig(units="Linear")]}
    with make(backend, net=first, **settings) as maker, make(backend, net=second, **settings) as judge:
        for _, real, _ in my_rows(maker, 2):
            fake = maker.model(real)
            judge.zero_grads()
            judge.backward(judge.loss(judge.model(real) - judge.model(fake.detach())))
            judge.step()
            maker.backward(maker.loss(judge.model(fake)))
            maker.step()
    return snapshot(first), snapshot(second)


@pytest.mark.parametrize("backend", ["ddp", "fsdp"])
def test_a_loss_that_leads_through_another_objects_model(on, backend):
    maker, judge = players()
    optimizers = {net: torch.optim.SGD(net.parameters(), **OPTIONS["SGD"]) for net in (maker, judge)}
    for _, real, _ in global_batches(2):
        for net, optimizer in reversed(optimizers.items()):
            optimizer.zero_grad()
            fooled(judge(real) - judge(maker(real)) if net is judge else judge(maker(real))).backward()
            optimizer.step()
    torch.testing.assert_close(on(gan, backend), [(snapshot(maker), snapshot(judge))] * 2)


def evaluate_at_odd_moments(backend, folder):
    with make(backend) as run:
        batches = my_rows(run, 8)
        train_on(run, batches[:3])
        run.model(*batches[0][:2])
        evaluate(run, batches[: 1 + rank()])
        with torch.inference_mode():
            run.load(*run.save(folder))
        train_on(run, batches[3:])
    return snapshot(run.model_access)


def test_uneven_evaluation_after_a_forward_alone_and_a_load_in_inference_mode(on, tmp_path):
    assert_matches(train(SGD), on(evaluate_at_odd_moments, "fsdp", tmp_path))


def evaluate_other_weights(backend):
    with make(backend) as run, torch.no_grad():
        batch = global_batches(1)[0]
        if rank() == 0:
            torch.testing.assert_close(run.model_access.eval() and run.model(*batch[:2]), Net()(*batch[:2]))
        run.barrier()
        evaluate(run, [batch])
        run.model_access.eval().load_state_dict(Net(seed=5).state_dict())
        torch.testing.assert_close(run.model(*batch[:2]), Net(seed=5)(*batch[:2]))


def test_one_rank_may_evaluate_alone_and_evaluation_follows_load_state_dict(on):
    on(evaluate_other_weights, "fsdp")


def drop_the_only_use(backend):
    net = Net()
    net.extra = nn.Linear(11, 11)
    with make(backend, net=net, configs=[stoke.DDPConfig(find_unused_parameters=True)]) as run:
        batches = my_rows(run, 8)
        hook = net.register_forward_hook(lambda _, __, scores: net.extra(scores))
        train_on(run, batches[:1])
        hook.remove()
        run.reset()
        train_on(run, batches)
    del net.extra
    return snapshot(net)


def test_dropping_the_gradient_of_a_parameter_that_then_goes_unused(on):
    assert_matches(train(SGD), on(drop_the_only_use, "ddp"))


def test_the_loader_takes_the_originals_positional_arguments():
    with make("single", batch_size_per_device=2) as run:
        assert list(run.DataLoader(range(5), False, None, None, 0, sum, False, True)) == [1, 5]
        with pytest.raises(TypeError, match=r"multiple values.*shuffle"):
            run.DataLoader(range(5), False, shuffle=True)


def clip_and_average(net, batches, backward, step):
    average = {name: value.clone() for name, value in net.state_dict().items()}
    for batch in batches:
        backward(batch)
        torch.nn.utils.clip_grad_norm_(net.parameters(), 0.3)
        norm = net.hidden[2].weight.grad.norm() if rank() == 0 else None
        step()
        net.hidden[2].weight.data[0] = 0
        for name, value in net.state_dict().items():
            average[name].lerp_(value, 0.2)
    return average, norm


def touch_parameters(backend):
    with make(backend, plan=Plan(batches=4, epochs=1)) as run:

        def backward(batch):
            run.backward(run.loss(run.model(*batch[:2]), batch[2]))

        found = clip_and_average(run.model_access, my_rows(run, 4), backward, run.step)
    return snapshot(run.model_access), *found


@pytest.mark.parametrize("backend", ["sddp", "fsdp", "zero2"])
def test_the_loops_own_code_on_parameters_and_gradients(on, backend):
    optimizer = Plan().make_optimizer(net := Net())
    found = clip_and_average(
        net,
        global_batches(4),
        lambda batch: loss_of(net, batch).backward(),
        lambda: (optimizer.step(), net.zero_grad()),
    )
    torch.testing.assert_close(on(touch_parameters, backend)[0], (snapshot(net), *found))
