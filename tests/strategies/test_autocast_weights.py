"""Sharded weights under autocast: no half-precision copy outlives its block, and the numbers are plain autocast's."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.support.blocks import STEPS, Blocks, BlocksModel, train_plainly
from tests.support.oracle import Recipe, snapshot
from tests.support.traffic import RecordsTraffic
from tests.support.training import CUT_WEIGHTS, assert_matches, make_trainer

# What a block may also do with a weight that autocast casts. Rounding it would be 1e-3 off, and more where amplified.


def nothing(block, rows):
    return rows


def rounding_error(weight):
    return 1000 * (weight - weight.detach().bfloat16().float()).abs().mean()


def a_call_without_autocast(block, rows):
    with torch.autocast(rows.device.type, enabled=False):
        return rows + block.up(rows)[:, :-2]


def a_late_penalty(block, rows):
    return rows * (1 + rounding_error(block.up.weight[1:].T)) if block.step == 4 else rows


def a_late_product_on_one_rank(block, rows):
    return a_call_without_autocast(block, rows) if (block.step, block.part) == (2, 1) else rows


def values_read_past_the_dispatcher(block, rows):
    if block.step != 2:
        return rows
    weight = block.up.weight.detach()
    values = [torch.tensor(weight.tolist()), copy.deepcopy(weight).cpu()]
    return rows * (1 + float(sum(map(rounding_error, values))))


def a_cast_of_its_own_that_is_changed_and_kept(block, rows):
    earlier, block.kept = getattr(block, "kept", None), block.down.detach().bfloat16().mul_(2)
    assert earlier is None or earlier.isfinite().all()
    return rows + block.kept.float().mean()


def a_second_use(block, rows):
    return rows + checkpoint(block.up, rows, use_reentrant=False)[:, 2:]


def a_view_across_a_graph_break(block, rows):
    view = block.down[:, 2:].T
    torch._dynamo.graph_break()
    return rows @ view + rows.bfloat16() @ view.to(torch.bfloat16)


def fit_blocks(strategy, habit=None, settings=None, prepare=None, **arguments):
    model = BlocksModel(Blocks(habit=habit))
    if prepare:
        prepare(model.net)
    make_trainer(strategy, "stoke_bf16", Recipe(epochs=1), settings, **arguments).fit(model)
    return snapshot(model.net)


HABITS = [
    *(nothing, a_call_without_autocast, a_late_penalty, a_late_product_on_one_rank),
    *(values_read_past_the_dispatcher, a_cast_of_its_own_that_is_changed_and_kept, a_second_use),
]


@pytest.mark.parametrize("habit", HABITS)
@pytest.mark.parametrize(("size", "strategy"), [*((2, strategy) for strategy in CUT_WEIGHTS), (1, "stoke_fsdp")])
def test_the_weights_are_those_of_plain_autocast_to_fp32s_accuracy(ranks, size, strategy, habit):
    assert_matches(train_plainly(Blocks(habit=habit), parts=size), ranks(size)(fit_blocks, strategy, habit))


def checkpoint_all(net):
    forward = net.forward
    net.forward = lambda rows: checkpoint(forward, rows, use_reentrant=False)


def freeze_a_block(net):
    net.blocks[1].requires_grad_(False)


def call_a_block_twice(net):
    net.blocks.append(net.blocks[0])


def compile_blocks(net):
    torch.compiler.reset()
    for block in net.blocks:
        block.compile(backend="aot_eager")


def compile_whole_graphs(net):
    torch.compiler.reset()
    for block in net.blocks:
        block.forward = torch.compile(block.forward, backend="aot_eager", fullgraph=True)


@pytest.mark.parametrize(
    ("prepare", "habit", "settings"),
    [
        *((prepare, None, {}) for prepare in (checkpoint_all, freeze_a_block, call_a_block_twice, compile_blocks)),
        (compile_blocks, a_late_penalty, {}),
        (compile_blocks, a_view_across_a_graph_break, {"activation_checkpointing": True}),
        (compile_whole_graphs, a_call_without_autocast, {}),
        (None, a_late_penalty, {"activation_checkpointing": True}),
        (None, a_late_penalty, {"reshard_after_forward": False}),
        (None, a_late_penalty, {"cpu_offload": True}),
        (None, a_late_penalty, {"shard_group_size": 1}),
    ],
)
def test_other_ways_to_run_the_blocks(ranks, prepare, habit, settings):
    net = Blocks(habit=habit)
    if prepare is not None:
        prepare(net)
    assert_matches(train_plainly(net), ranks(2)(fit_blocks, "stoke_fsdp", habit, settings, prepare))


class CountsSaved(BlocksModel):
    """For each step, the bytes of the matrices that autograd holds between forward and backward."""

    def __init__(self):
        super().__init__(Blocks(width=63))
        self.held = []

    def training_step(self, rows):
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda t: t):
            loss = super().training_step(rows)
        self.held.append(sum(t.untyped_storage().nbytes() for t in saved if t.numel() >= 63 * 63))
        return loss


def held_for_backward(strategy, precision):
    make_trainer(strategy, precision, max_epochs=1).fit(model := CountsSaved())
    return model.held


@pytest.mark.parametrize("precision", ["stoke_bf16", "stoke_amp"])
@pytest.mark.parametrize("strategy", CUT_WEIGHTS)
def test_no_copy_of_a_blocks_weights_waits_for_backward(run, strategy, precision):
    assert run(held_for_backward, strategy, precision) == [[0] * STEPS] * 2


def held_when_compiled():
    compile_whole_graphs((model := CountsSaved()).net)
    make_trainer("stoke_fsdp", "stoke_bf16", max_epochs=1).fit(model)
    return model.held[1:]


def test_nor_from_the_second_step_in_compiled_blocks(ranks):
    assert ranks(2)(held_when_compiled) == [[0] * (STEPS - 1)] * 2


def gathered_bytes(habit):
    """FSDP gathers by broadcasts on CPU ranks."""
    model, traffic = BlocksModel(Blocks(width=63, habit=habit)), RecordsTraffic()
    make_trainer("stoke_fsdp", "stoke_bf16", max_epochs=1, callbacks=[traffic], limit_val_batches=0).fit(model)
    return [sum(batch["broadcast"]) for batch in traffic.batches]


def test_a_matrix_that_is_only_cast_travels_in_half_precision_from_the_second_step(ranks):
    def saving(*shapes):
        """Two bytes of each element and of the padding, in three blocks that are gathered twice."""
        return 2 * 3 * 2 * sum(rows * columns + rows * columns % 2 for rows, columns in shapes)

    attention, up, down = ((189, 63), (63, 63)), (65, 63), (63, 65)
    first, *later = ranks(2)(gathered_bytes, None)[0]
    assert [first - sent for sent in later] == [saving(*attention, up, down)] * 5
    first, *later = ranks(2)(gathered_bytes, a_late_product_on_one_rank)[0]
    assert [first - sent for sent in later] == [saving(*attention, up, down)] * 3 + [saving(*attention, down)] * 2


def a_late_change(block, rows):
    if block.step == 2:
        nn.init.zeros_(block.up.weight.data)
    return rows


def change_a_gathered_weight():
    with pytest.raises(RuntimeError, match=r"'net.blocks.0.up.weight' was changed while it was gathered"):
        fit_blocks("stoke_fsdp", a_late_change)


def test_a_change_to_a_half_precision_weight_is_an_error(ranks):
    ranks(2)(change_a_gathered_weight)
