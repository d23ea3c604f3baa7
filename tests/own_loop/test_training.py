"""An own loop reaches the oracle's weights and reports its numbers."""

import copy
import math
import sys
from dataclasses import replace

import pytest
import torch

import stoke_lightning as stoke
from tests.support import scripts
from tests.support.examples import EXAMPLES, as_a_clone, commands, execute
from tests.support.logs import printed
from tests.support.oracle import Net, between, global_batches, loss_of, snapshot, train
from tests.support.ranks import free_port, rank
from tests.support.runs.own_loop import ADAM, BACKENDS, SGD, cross_entropy, evaluate, loop, make, my_rows, train_on
from tests.support.snippets import run_page
from tests.support.training import assert_matches

FP16 = [None, "amp", "apex_O1", "apex_O2", "deepspeed", "bf16"]


@pytest.mark.parametrize("fp16", FP16)
@pytest.mark.parametrize("backend", BACKENDS)
def test_every_choice_of_flags(on, backend, fp16):
    """Adam and clipping would both hide a wrong scale of the gradients, so every other choice has neither."""
    plan = (SGD, ADAM)[(FP16.index(fp16) + list(BACKENDS).index(backend)) % 2]
    assert_matches(train(plan), on(loop, backend, fp16, plan), fp16)


@pytest.mark.parametrize(
    ("backend", "plan", "configs"),
    [
        ("oss", replace(SGD, clip=0.02, clip_by="value"), []),
        ("fsdp", replace(SGD, clip=0.05, clip_by=math.inf), []),
        ("sddp", replace(SGD, batchnorm=True), []),
        ("ddp", SGD, [stoke.DDPConfig(static_graph=True, gradient_as_bucket_view=True)]),
        ("ddp", SGD, [stoke.DDPConfig(no_sync=False, find_unused_parameters=True)]),
    ],
)
def test_clipping_batchnorm_and_ddps_settings(on, backend, plan, configs):
    assert_matches(train(plan), on(loop, backend, None, plan, configs=configs))


def out_of_order(backend):
    """Both forward passes of a window come first, and one without gradients lies between them and backward."""
    with make(backend, plan=SGD) as run:
        scheduler = torch.optim.lr_scheduler.OneCycleLR(run.optimizer, 0.1, total_steps=4, div_factor=3)
        batches = my_rows(run, 8)
        for window in zip(batches[::2], batches[1::2], strict=True):
            with torch.no_grad():
                run.model(*window[0][:2])
            losses = [run.loss(run.model(*batch[:2]), batch[2]) for batch in window]
            evaluate(run, window)
            for loss in losses:
                run.backward(loss)
                run.step()
            scheduler.step()
    return snapshot(run.model_access)


class OneCycle(type(SGD)):
    def make_scheduler(self, optimizer, steps):
        return torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=steps, div_factor=3)


@pytest.mark.parametrize("backend", ["ddp", "sddp", "fsdp", "horovod", "zero2", "zero3"])
def test_calls_in_another_order_and_a_scheduler(on, backend):
    assert_matches(train(OneCycle(**vars(SGD) | {"one_cycle": True})), on(out_of_order, backend))


PARTS = (lambda *args: cross_entropy(*args) / 4, lambda *args: cross_entropy(*args) * 3 / 4)


def several_losses(backend, fp16, per_loss):
    with make(
        backend, fp16, loss=PARTS, configs=[stoke.ApexConfig(max_loss_scale=1024, scaler_per_loss=per_loss)]
    ) as run:
        for index, (tokens, features, labels) in enumerate(my_rows(run, 8)):
            first, second = run.loss(run.model(tokens, features), labels)
            run.backward((first, second * (math.inf if index == 2 and rank() == 0 else 1)))
            run.step()
        scales = [entry["loss_scale"] for entry in run.fp16_state_dict.values()]
        reported = scales, run.step_loss
    return snapshot(run.model_access), *reported


@pytest.mark.parametrize(
    ("backend", "fp16", "per_loss"),
    [
        ("ddp", "apex_O1", False),
        *((name, "apex_O2", True) for name in BACKENDS if name not in ("oss", "zero0", "zero1")),
    ],
)
def test_several_losses_and_an_overflow_in_one(on, backend, fp16, per_loss):
    reference, (states, scales, losses) = (
        train(SGD, skip=[1]),
        zip(*on(several_losses, backend, fp16, per_loss), strict=True),
    )
    assert_matches(reference, states, fp16)
    assert scales == ([1024, 512] if per_loss else [512],) * len(scales)
    assert losses[-1] == pytest.approx((reference.losses[-1] / 4, reference.losses[-1] * 3 / 4), rel=1e-2)


def report(backend):
    with printed() as lines, make(backend, ema_weight=0.25, info_rank=[1]) as run:
        batches, alone = my_rows(run, 4), []
        for tokens, features, labels in batches:
            loss = run.loss(run.model(tokens, features), labels)
            if rank() == 0:
                alone.append((run.step_loss, run.ema_loss))
            run.print_mean_accumulated_synced_loss("before")
            run.backward(loss)
            run.print_mean_accumulated_synced_loss("after", pre_backwards=False)
            run.step()
            evaluate(run, batches[:1])
        evaluated = run.step_loss
        run.print_synced_loss([loss, 2 * loss], "synced", single_line=True)
        run.print_ema_loss("average")
        run.reset_ema()
        run.print_ema_loss("reset")
        run.print_num_model_parameters(stoke.ParamNormalize.THOUSAND)
        run.print_on_devices("first", rank=0)
        run.dump_model_parameter_info()
    return lines, alone, evaluated


@pytest.mark.parametrize("backend", ["ddp", "fsdp"])
def test_reports_describe_all_ranks_and_one_rank_may_read_them(on, backend):
    net = Net()
    losses, averages = train(replace(SGD, batches=4), net=net).losses, []
    for loss in losses:
        averages.append(0.25 * loss + 0.75 * averages[-1] if averages else loss)
    (first, alone, evaluated), (lines, _, _) = on(report, backend)
    assert alone == [pytest.approx(pair) for pair in zip(losses, averages, strict=True)]
    assert evaluated == pytest.approx(loss_of(net, global_batches(4)[0]).item())
    expected = [f"{when}: {(losses[i] + losses[i + 1]) / 2:.3f}" for i in (0, 2) for when in ("before", "after")]
    expected += [f"synced 0: {losses[3]:.3f}, synced 1: {2 * losses[3]:.3f}", f"average: {averages[3]:.3f}"]
    expected += ["reset: 0.000", "Total Trainable Model Parameters: 0.739 THOUSAND"]
    expected += ["Name: embedding.weight, Shape: torch.Size([11, 13]), Device: cpu, dtype: torch.float32"]
    assert (first, lines[:9]) == (["Stoke -- first"], [f"Stoke -- {line}" for line in expected])


def costs(backend):
    from tests.support.operations import _HostReads
    from tests.support.traffic import _Collectives

    calls = []
    with make(backend, "amp", ADAM, verbose=True) as run:
        batches = my_rows(run, 8)
        train_on(run, batches[:4])
        with printed() as lines, _HostReads() as reads:
            for tokens, features, labels in batches[4:]:
                scores = run.model(tokens, features)
                with _Collectives(lambda *call: calls.append(call)):
                    loss = run.loss(scores, labels)
                run.backward(loss)
                run.step()
    return calls, reads.count, lines


def test_loss_has_no_collective_and_a_step_neither_reads_nor_prints(on):
    assert on(costs, "ddp") == [([], 0, [])] * 2


def drop_a_window(backend):
    with make(backend, "apex_O2") as run:
        batches = my_rows(run, 8)
        train_on(run, batches[:1])
        run.reset()
        train_on(run, batches)
        with stoke.full_weights(run.model_access):
            whole = copy.deepcopy(run.model_access)
    return snapshot(whole)


@pytest.mark.parametrize("backend", ["ddp", "sddp", "fsdp", "zero2"])
def test_reset_drops_a_window_and_full_weights_gives_the_masters(on, backend):
    assert_matches(train(SGD), on(drop_a_window, backend), "apex_O2")


def assert_learnt_to_add(lines, folder):
    averages = [float(line.rpartition(" ")[2]) for line in lines if "EMA Loss" in line]
    assert len(averages) == 3 and averages[2] < averages[0] / 4
    (saved,) = folder.iterdir()
    assert torch.load(saved, weights_only=True)["state_dict"]["weight"].mean() == pytest.approx(1, abs=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["torchrun", "horovodrun"])
def test_the_example_under_each_launcher(launcher, tmp_path):
    if launcher == "torchrun":
        start = ["-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={free_port()}"]
        flags = ["--distributed=ddp", "--oss", "--sddp"]
    else:
        start = ["-m", "horovod.runner.launch", "-np", "2", "-H", "localhost:2", "--gloo", "--network-interfaces", "lo"]
        start.append(sys.executable)
        flags = ["--distributed=horovod"]
    command = (sys.executable, *start, EXAMPLES / "own_loop.py", *flags, "--fp16=amp")
    output = scripts.run(*command, cwd=tmp_path, timeout=90).stdout
    assert_learnt_to_add(output.splitlines(), tmp_path / "runs/own_loop")


def test_the_example_resumes_under_other_flags(ranks, tmp_path):
    """The commands of its README, in fp32, on ranks that are there already."""
    (_, _, _, *stop), resume = commands("A loop of your own")
    ranks(2)(execute, as_a_clone(tmp_path), "python", *stop[: stop.index("--fp16")], "--epochs=1")
    assert sum("EMA Loss" in line for line in execute(tmp_path, *resume)) == 2
    ranks(2)(execute, tmp_path, "python", stop[0], "--distributed=ddp", "--fsdp", "--out=straight")
    last = "stoke-sums-backward-step-96.pt"
    paths = (resume[-1], f"straight/{last}", f"runs/own_loop/{last}")
    start, straight, resumed = (torch.load(tmp_path / path)["state_dict"] for path in paths)
    assert_matches(between(start, straight), [resumed])


def run_the_script_of_the_docs(folder):
    with pytest.MonkeyPatch.context() as patch, printed() as lines:
        patch.chdir(folder)
        run_page("docs/from-stoke.md")["stoke"].close()
    return lines


def test_the_script_of_the_docs(ranks, tmp_path):
    assert_learnt_to_add(ranks(2)(run_the_script_of_the_docs, tmp_path)[0], tmp_path / "checkpoints")
