"""Sharded weights under autocast: no half-precision copy outlives its block, and the numbers are plain autocast's."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.support.models.autocast_habits import (
    HABITS,
    a_call_without_autocast,
    a_late_penalty,
    a_late_product_on_one_rank,
    fit_blocks,
)
from tests.support.models.blocks import STEPS, Blocks, BlocksModel, train_plainly
from tests.support.oracle import snapshot
from tests.support.ranks import world_size
from tests.support.traffic import RecordsTraffic
from tests.support.training import SHARDED_WEIGHTS, assert_matches, make_trainer

# What a block may also do with a weight that autocast casts. Rounding it would be 1e-3 off, and more where amplified.


def a_view_across_a_graph_break(block, rows):
    view = block.down[:, 2:].T
    torch._dynamo.graph_break()
    return rows @ view + rows.bfloat16() @ view.to(torch.bfloat16)


@pytest.mark.parametrize("habit", HABITS)
@pytest.mark.parametrize("strategy", SHARDED_WEIGHTS)
def test_the_weights_are_those_of_plain_autocast_to_fp32s_accuracy(run, strategy, habit):
    assert_matches(train_plainly(Blocks(habit=habit)), run(fit_blocks, strategy, habit))


def test_on_one_rank(ranks):
    reference = train_plainly(Blocks(habit=a_late_penalty), parts=1)
    assert_matches(reference, ranks(1)(fit_blocks, "stoke_fsdp", a_late_penalty))


def checkpoint_all(net):
    forward = net.forward
    net.forward = lambda rows: checkpoint(forward, rows, use_reentrant=False)


def freeze_a_block(net):
    net.blocks[1].requires_grad_(False)


def call_a_block_twice(net):
    net.blocks.append(net.blocks[0])


def a_pass_in_inference_mode_first(net):
    def forward(rows, plain=net.forward):
        with torch.inference_mode():
            plain(rows)
        return plain(rows)

    net.forward = forward


def a_loss_on_the_last_blocks_insides(net):
    def forward(rows, plain=net.forward):
        plain(rows)
        return seen.pop().float().square().mean()

    seen = []
    net.blocks[2].requires_grad_(False).up.register_forward_hook(lambda _, __, output: seen.append(output))
    net.forward = forward


def compile_blocks(net):
    torch.compiler.reset()
    for block in net.blocks:
        block.compile(backend="aot_eager")


def compile_whole_graphs(net):
    torch.compiler.reset()
    for block in net.blocks:
        block.forward = torch.compile(block.forward, backend="aot_eager", fullgraph=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("prepare", "habit", "settings"),
    [
        *((prepare, None, {}) for prepare in (checkpoint_all, freeze_a_block, call_a_block_twice)),
        *((prepare, None, {}) for prepare in (a_pass_in_inference_mode_first, a_loss_on_the_last_blocks_insides)),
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
    """For each step, the bytes of the matrices that autograd holds between forward and backward.

    It leaves out the last block's, which `stoke_fsdp` keeps gathered.
    """

    def __init__(self):
        super().__init__(Blocks())
        self.held = []

    def training_step(self, rows):
        saved, earlier = [], []
        with (
            torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda t: t),
            self.net.blocks[-1].register_forward_pre_hook(lambda *_: earlier.extend(saved), prepend=True),
        ):
            loss = super().training_step(rows)
        matrices = [tensor for tensor in earlier if tensor.numel() >= 65 * 65]
        assert matrices
        self.held.append(sum(matrix.untyped_storage().nbytes() for matrix in matrices))
        return loss


def held_for_backward(strategy, precision):
    make_trainer(strategy, precision, max_epochs=1).fit(model := CountsSaved())
    return model.held


@pytest.mark.parametrize("precision", ["stoke_bf16", "stoke_amp"])
@pytest.mark.parametrize("strategy", SHARDED_WEIGHTS)
def test_no_copy_of_a_blocks_weights_waits_for_backward(run, strategy, precision):
    assert run(held_for_backward, strategy, precision) == [[0] * STEPS] * 2


def held_when_compiled():
    compile_whole_graphs((model := CountsSaved()).net)
    make_trainer("stoke_fsdp", "stoke_bf16", max_epochs=1).fit(model)
    return model.held[1:]


def test_nor_from_the_second_step_in_compiled_blocks(ranks):
    assert ranks(2)(held_when_compiled) == [[0] * (STEPS - 1)] * 2


def gathered_bytes(habit):
    model, traffic = BlocksModel(Blocks(habit=habit)), RecordsTraffic()
    make_trainer("stoke_fsdp", "stoke_bf16", max_epochs=1, callbacks=[traffic], limit_val_batches=0).fit(model)
    return [sum(batch["allgather"]) for batch in traffic.batches]


def test_a_matrix_that_is_only_cast_is_gathered_in_half_precision_from_the_second_step(ranks):
    def saving(*shapes):
        """Two bytes of each element and of the padding, in three blocks, two of which are gathered twice."""
        return 2 * 5 * sum(rows * columns + rows * columns % 2 for rows, columns in shapes)

    attention, up, down = ((195, 65), (65, 65)), (67, 65), (65, 67)
    first, *later = ranks(2)(gathered_bytes, None)[0]
    assert [first - sent for sent in later] == [saving(*attention, up, down)] * 5
    first, *later = ranks(2)(gathered_bytes, a_late_product_on_one_rank)[0]
    assert [first - sent for sent in later] == [saving(*attention, up, down)] * 3 + [saving(*attention, down)] * 2


class Adversaries(BlocksModel):
    """The first block's graph outlives the optimizer step of the others."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, rows):
        (maker, *judges), (of_maker, of_judges) = self.net.blocks, self.optimizers()
        made = maker(rows.repeat(1, 22)[:, :65])
        for optimizer, given in ((of_judges, made.detach()), (of_maker, made)):
            optimizer.zero_grad()
            self.manual_backward(judges[1](judges[0](given)).square().mean())
            optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.SGD(part.parameters(), 0.05) for part in (self.net.blocks[0], self.net.blocks[1:])]


def fit_adversaries(strategy):
    make_trainer(strategy, "stoke_bf16", max_epochs=1).fit(model := Adversaries())
    return snapshot(model.net)


def test_a_graph_that_outlives_an_optimizer_step(ranks):
    sharded, whole = (ranks(2)(fit_adversaries, strategy)[0] for strategy in ("stoke_fsdp", "stoke_ddp"))
    torch.testing.assert_close(sharded, whole)


def ends_its_batch(block):
    """The plain loop runs the ranks' parts one after the other."""
    return block.training and (block.part == 1 or world_size() > 1)


def a_late_change(block, rows):
    if block.step > 1 and ends_its_batch(block):
        nn.init.zeros_(block.up.weight.data)
    return rows


def an_assignment(block, rows):
    if ends_its_batch(block):
        block.up.weight.data = block.up.weight.data.renorm(2, 0, 0.25)
    return rows


@pytest.mark.parametrize("habit", [a_late_change, an_assignment])
def test_a_change_to_a_gathered_weight_lasts(ranks, habit):
    assert_matches(train_plainly(Blocks(habit=habit)), ranks(2)(fit_blocks, "stoke_fsdp", habit))
