"""What blocks may do with their weights under autocast."""

import copy

import torch
from torch.utils.checkpoint import checkpoint

from tests.support.models.blocks import Blocks, BlocksModel
from tests.support.oracle import Recipe, snapshot
from tests.support.training import make_trainer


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


def a_change_that_is_taken_back(block, rows):
    if block.step not in (0, 4):
        return rows
    weight = block.up.weight.data
    before = weight.clone()
    weight.copy_(before.sign() / 10)
    rows = rows + block.up(rows)[:, 2:]
    weight.copy_(before)
    return rows


def other_data_for_one_call(block, rows):
    before = block.up.weight.data
    block.up.weight.data = before.sign() / 10 if block.step > 1 else torch.ones(before.shape, device=rows.device) / 99
    rows = rows + block.up(rows)[:, 2:]
    block.up.weight.data = before
    return rows


def a_transpose_in_place(block, rows):
    return rows + rows @ block.attention.out_proj.weight.detach().t_()


def fit_blocks(strategy, habit=None, settings=None, prepare=None, **arguments):
    model = BlocksModel(Blocks(habit=habit))
    if prepare:
        prepare(model.net)
    make_trainer(strategy, "stoke_bf16", Recipe(epochs=1), settings, **arguments).fit(model)
    return snapshot(model.net)


HABITS = [
    *(nothing, a_call_without_autocast, a_late_penalty, a_late_product_on_one_rank),
    *(values_read_past_the_dispatcher, a_cast_of_its_own_that_is_changed_and_kept, a_second_use),
    *(a_change_that_is_taken_back, other_data_for_one_call, a_transpose_in_place),
]
